"""The results format, and the statistics, figures and reports computed from it. Imports neither torch nor Ray."""

from analysis.metrics.attack_performance import cases, effort
from analysis.metrics.comparison import compare
from analysis.metrics.curves import Curve, curves
from analysis.metrics.diagnostics import findings
from analysis.metrics.ensembles import by_ensemble_size, contributions, overlap
from analysis.metrics.model_curves import compute_model_curves
from analysis.metrics.published import beside_published
from analysis.metrics.ranking import Ranking, rank_cells
from analysis.metrics.robust_accuracy import robust_accuracy
from analysis.metrics.robustness_table import compute_accuracy_matrix, compute_robustness_table
from analysis.metrics.run_comparison import compare_runs
from analysis.metrics.sources import sources
from analysis.metrics.transfer import compute_transfer_table, least_kappa, pareto_front, transfer_matrix, transfer_rates
from analysis.results.results import Results, load
from analysis.storage.errors import ResultsError
from analysis.tables import to_csv, to_latex

__all__ = [
    "Curve",
    "Ranking",
    "Results",
    "ResultsError",
    "beside_published",
    "by_ensemble_size",
    "cases",
    "compare",
    "compare_runs",
    "compute_accuracy_matrix",
    "compute_model_curves",
    "compute_robustness_table",
    "compute_transfer_table",
    "contributions",
    "curves",
    "effort",
    "findings",
    "least_kappa",
    "load",
    "overlap",
    "pareto_front",
    "rank_cells",
    "robust_accuracy",
    "sources",
    "to_csv",
    "to_latex",
    "transfer_matrix",
    "transfer_rates",
]
