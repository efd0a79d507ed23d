"""Figures for publication. Markers and line styles distinguish the series in grayscale."""

from analysis.figures.robustness import plot_effort, plot_model_curves, plot_robust_accuracy, plot_training
from analysis.figures.transfer import plot_curves, plot_ensemble_size, plot_matrix, plot_pareto, plot_published

__all__ = [
    "plot_curves",
    "plot_effort",
    "plot_ensemble_size",
    "plot_matrix",
    "plot_model_curves",
    "plot_pareto",
    "plot_published",
    "plot_robust_accuracy",
    "plot_training",
]
