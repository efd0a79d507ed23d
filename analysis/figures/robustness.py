"""Figures of robust accuracy, and of attack performance on the source."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.figures.style import (
    AXIS_LABELS,
    create_figure,
    create_single_panel,
    disable_math_text,
    format_axes,
    get_marker,
    plot_rate,
    use_budget_ticks,
    wrap_legend_label,
)
from analysis.metrics.model_curves import ACCURACY, SUCCESS_RATE
from analysis.metrics.robust_accuracy import OVERESTIMATE_WARNING
from analysis.metrics.short_names import shorten_model_names
from analysis.metrics.titles import create_attack_titles

_MIN_CURVE_POINT_COUNT = 20


@disable_math_text
def plot_robust_accuracy(table: pd.DataFrame, title: str = "") -> Figure:
    """Plot each victim's robust accuracy against the budget.

    Args:
        table: The result of `robust_accuracy`.
        title: The figure's title.
    """
    figure, axes = create_single_panel(title)
    for series_index, (victim, rows) in enumerate(shorten_model_names(table).groupby("victim", sort=False)):
        rows = rows.dropna(subset="robust_rate")
        has_warning = rows["note"].str.contains(OVERESTIMATE_WARNING, regex=False).any()
        label = f"{victim} (weak attacks only)" if has_warning else str(victim)
        # A line between a few tested budgets would show values that no attack measured.
        is_curve = len(rows) >= _MIN_CURVE_POINT_COUNT
        style = {"drawstyle": "steps-post", "markevery": 0.15} if is_curve else {"linestyle": "none"}
        plot_rate(axes, series_index, label, rows["budget"], rows, "robust", **style)
    use_budget_ticks(axes, table["budget"])
    format_axes(axes, f"Budget in {AXIS_LABELS[table['norm'].iloc[0]]}", "Robust accuracy (upper bound)")
    return figure


@disable_math_text
def plot_training(table: pd.DataFrame, setting: str, title: str = "") -> Figure:
    """Plot attack performance against a training setting of the sources.

    The y-axis is the success rate if all attacks have a fixed budget, and otherwise the mean distance.

    Args:
        table: The result of `effort`, merged with the result of `sources`.
        setting: The name of a training setting, without the prefix `train_`.
        title: The figure's title.
    """
    figure, axes = create_single_panel(title)
    x_column = f"train_{setting}"
    table = table.assign(attack=create_attack_titles(table)).sort_values(x_column)
    has_fixed_budgets = bool(table["epsilon"].notna().all())
    for series_index, (attack_title, rows) in enumerate(table.groupby("attack")):
        if has_fixed_budgets:
            plot_rate(axes, series_index, str(attack_title), rows[x_column], rows, "source_success")
        else:
            axes.plot(rows[x_column], rows["mean_distance"], marker=get_marker(series_index), gid=str(attack_title))
    if has_fixed_budgets:
        y_label = "Success rate on the source"
    else:
        y_label = f"Mean {AXIS_LABELS[table['distance_norm'].iloc[0]]} of the successes"
    format_axes(axes, f"{setting} in training", y_label, is_rate=has_fixed_budgets)
    return figure


@disable_math_text
def plot_model_curves(table: pd.DataFrame) -> Figure:
    """Plot one panel for each axis and quantity, such as the accuracy against the epoch.

    Args:
        table: The result of `compute_model_curves`, which must not be empty.
    """
    panels = table.groupby(["axis", "quantity"], sort=False)
    figure = create_figure(7.6, 3.4 * len(panels))
    all_axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, ((axis, quantity), panel_rows) in zip(all_axes, panels, strict=True):
        is_rate = quantity in (ACCURACY, SUCCESS_RATE)
        for index, ((series, condition), rows) in enumerate(panel_rows.groupby(["series", "condition"], sort=False)):
            label = f"{series!s}: {condition!s}"
            if is_rate:
                rates = rows.rename(columns={"value": "value_rate", "low": "value_low", "high": "value_high"})
                plot_rate(axes, index, label, rows["x"], rates, "value")
            else:
                axes.plot(rows["x"], rows["value"], marker=get_marker(index), gid=wrap_legend_label(label))
        format_axes(axes, str(axis), str(quantity), is_rate=is_rate)
    return figure


@disable_math_text
def plot_effort(table: pd.DataFrame, title: str = "") -> Figure:
    """Plot the mean distance against the mean number of model passes. Success rates below 100% are annotated.

    Args:
        table: Rows of the result of `effort` that have the same `distance_norm`.
        title: The figure's title.
    """
    figure, axes = create_single_panel(title)
    table = table.dropna(subset="mean_distance")
    for series_index, (attack_name, rows) in enumerate(table.groupby("attack")):
        pass_counts = rows["mean_forward_passes"] + rows["mean_backward_passes"]
        distances = rows["mean_distance"]
        axes.plot(pass_counts, distances, linestyle="none", marker=get_marker(series_index), gid=str(attack_name))
        for pass_count, distance, rate in zip(pass_counts, distances, rows["source_success_rate"], strict=True):
            if rate < 1:
                point = (pass_count, distance)
                axes.annotate(f"{rate:.1%}", point, xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    min_exponent, max_exponent = np.log10(axes.get_xlim())
    axes.set_xlim(10 ** np.floor(min_exponent), 10 ** np.ceil(max_exponent))
    norm_labels = " or ".join(AXIS_LABELS[norm] for norm in table["distance_norm"].unique())
    format_axes(axes, "Forward and backward passes per row", f"Mean {norm_labels} of the successes", is_rate=False)
    return figure
