"""Figures of success rates across victims."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analysis.figures.style import (
    AXIS_LABELS,
    create_figure,
    create_single_panel,
    disable_math_text,
    format_axes,
    plot_rate,
    use_budget_ticks,
    wrap_legend_label,
)
from analysis.metrics.curves import Curve
from analysis.metrics.short_names import ShortNames, find_model_names, shorten_model_names
from analysis.metrics.titles import create_attack_titles
from analysis.notation import format_number
from analysis.results.rates import OUTCOME_NAMES

_LOGARITHMIC_SETTINGS = ("beta", "initial_c")
_PUBLISHED_MARKERS = "x+1*"


@disable_math_text
def plot_curves(curves: Sequence[Curve]) -> Figure:
    """Plot one row of panels for each of `curves`, with a line and a 95% confidence band for each victim.

    A targeted curve has a panel for `hit_target` and one for `fooled`. White-box victims have dashed lines. A curve
    with one point is drawn as one bar for each victim.

    Args:
        curves: The result of `analysis.curves`.
    """
    column_count = 2 if any(curve.targeted for curve in curves) else 1
    names = ShortNames(name for curve in curves for name in find_model_names(curve.rows))
    curves = [curve.shorten_names(names) for curve in curves]
    victims = list(dict.fromkeys(victim for curve in curves for victim in curve.rows["victim"]))
    heights = [3.8 if curve.has_several_points else 1.3 + 0.32 * len(curve.rows) for curve in curves]
    figure = create_figure(3.2 + 4.2 * column_count, sum(heights))
    subfigures = figure.subfigures(len(curves), squeeze=False, height_ratios=heights)[:, 0]
    for curve, subfigure in zip(curves, subfigures, strict=True):
        outcomes = ["hit_target", "fooled"] if curve.targeted else ["fooled"]
        title = curve.title
        if not curve.has_several_points:
            title += f", at {curve.axis} {format_number(curve.rows['x'].iloc[0], 4)}"
        subfigure.suptitle(textwrap.fill(title, 60 * column_count))
        all_axes = subfigure.subplots(1, len(outcomes), squeeze=False, sharey=not curve.has_several_points)[0]
        for outcome, axes in zip(outcomes, all_axes, strict=True):
            if curve.has_several_points:
                _plot_curve_panel(axes, curve, outcome, victims)
            else:
                _plot_bar_panel(axes, curve.rows, outcome)
    return figure


def _plot_bar_panel(axes: Axes, rows: pd.DataFrame, outcome: str) -> None:
    positions = np.arange(len(rows))
    colors = np.where(rows["white_box"], "white", "0.75")
    axes.barh(positions, rows[f"{outcome}_rate"], height=0.65, color=colors, edgecolor="0.3", linewidth=0.8)
    axes.hlines(positions, rows[f"{outcome}_low"], rows[f"{outcome}_high"], color="black", linewidth=1)
    axes.set_yticks(positions, rows["victim"] + np.where(rows["white_box"], " (white-box)", ""), fontsize=9)
    axes.set(xlim=(0, 1.02), ylim=(len(rows) - 0.5, -0.5), xlabel=AXIS_LABELS[outcome])
    axes.spines[["top", "right"]].set_visible(False)


def _plot_curve_panel(axes: Axes, curve: Curve, outcome: str, victims: list[str]) -> None:
    for victim, rows in curve.rows.groupby("victim", sort=False):
        series_index = victims.index(str(victim))
        if rows["white_box"].any():
            label = f"{victim} (white-box)"
            plot_rate(axes, series_index, label, rows["x"], rows, outcome, linestyle="--", fillstyle="none")
        else:
            plot_rate(axes, series_index, str(victim), rows["x"], rows, outcome)
    x_values = curve.rows["x"]
    if curve.axis in _LOGARITHMIC_SETTINGS and x_values.min() > 0:
        axes.set_xscale("log")
        axes.set_xticks(x_values.unique(), [f"{value:g}" for value in x_values.unique()])
        axes.minorticks_off()
    elif (x_values % 1 == 0).all():
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    else:
        use_budget_ticks(axes, x_values)
    format_axes(axes, curve.axis, outcome, has_legend=outcome == "fooled")


@disable_math_text
def plot_matrix(matrix: pd.DataFrame, title: str = "") -> Figure:
    """Plot a heat map of rates and confidence intervals in percent. An asterisk marks white-box entries.

    Args:
        matrix: The result of `transfer_matrix` or `compute_transfer_table`.
        title: The prefix of the figure's title. By default, the attack and the goal.
    """
    matrix = shorten_model_names(matrix)
    rates = pd.DataFrame(matrix["rate"]).astype(float)
    row_count, victim_count = rates.shape
    row_labels = [textwrap.fill(", ".join(row), 38) for row in rates.index.to_frame().to_numpy()]
    row_height = max(0.45, 0.1 + 0.14 * max(label.count("\n") + 1 for label in row_labels))
    figure = create_figure(3.6 + 0.95 * victim_count, 2.2 + row_height * row_count)
    title = title or matrix.attrs.get("title", "")
    title_prefix = f"{title}: " if title else ""
    quantity = OUTCOME_NAMES[matrix.attrs.get("outcome", "success")].lower()
    figure.suptitle(textwrap.fill(f"{title_prefix}{quantity} in %, * white-box", 36 + 9 * victim_count))
    axes = figure.subplots()
    # Unlike an image, a mesh is not resampled to the resolution of the file.
    column_edges, row_edges = (np.arange(count + 1) - 0.5 for count in (victim_count, row_count))
    axes.pcolormesh(column_edges, row_edges, rates, cmap="Greys", vmin=0, vmax=1.15, edgecolors="face")
    axes.invert_yaxis()
    matrices = [matrix[name].to_numpy() for name in ("rate", "low", "high", "white_box")]
    for row, column in zip(*np.nonzero(rates.notna().to_numpy()), strict=True):
        rate, lower_bound, upper_bound, is_white_box = (values[row, column] for values in matrices)
        marker = "*" if is_white_box else ""
        text = f"{100 * rate:.0f}{marker}\n[{100 * lower_bound:.0f}, {100 * upper_bound:.0f}]"
        axes.text(column, row, text, ha="center", va="center", fontsize=8, color="white" if rate > 0.6 else "black")
    victim_labels = [textwrap.fill(name, 32) for name in rates.columns]
    axes.set_xticks(range(victim_count), victim_labels, rotation=35, ha="right", fontsize=8)
    axes.set_yticks(range(row_count), row_labels, fontsize=8)
    axes.set(xlabel="Victim", ylabel=", ".join(map(str, rates.index.names)).capitalize())
    return figure


@disable_math_text
def plot_pareto(table: pd.DataFrame, norm: str = "l2", outcome: str = "success", title: str = "") -> Figure:
    """Plot the transfer rate against the mean distance. The Pareto front has filled markers joined by a line.

    Args:
        table: The result of `pareto_front`.
        norm: The value passed to `pareto_front`.
        outcome: The value passed to `pareto_front`.
        title: The figure's title.
    """
    figure, axes = create_single_panel(title)
    has_several_goals = table["goal"].nunique() > 1
    for series_index, ((victim, goal), rows) in enumerate(shorten_model_names(table).groupby(["victim", "goal"])):
        label = f"{victim}, goal {goal}" if has_several_goals else str(victim)
        front = rows[rows["on_front"]]
        plot_rate(axes, series_index, label, front[f"mean_{norm}"], front, outcome)
        dominated = rows[~rows["on_front"]]
        plot_rate(
            axes, series_index, "", dominated[f"mean_{norm}"], dominated, outcome, linestyle="none", fillstyle="none"
        )
    format_axes(axes, _get_mean_distance_label(norm), outcome)
    return figure


@disable_math_text
def plot_ensemble_size(table: pd.DataFrame, outcome: str = "success", title: str = "") -> Figure:
    """Plot the transfer rate against the ensemble size, with a line for each victim and attack configuration.

    Args:
        table: The result of `by_ensemble_size`.
        outcome: The value passed to `by_ensemble_size`.
        title: The figure's title.
    """
    figure, axes = create_single_panel(title)
    table = shorten_model_names(table).assign(attack=create_attack_titles(table), goal="goal " + table["goal"])
    series_keys = ["victim", *(name for name in ("attack", "goal", "fusion") if table[name].nunique() > 1)]
    for series_index, (key_values, rows) in enumerate(table.groupby(series_keys, sort=False)):
        plot_rate(axes, series_index, ", ".join(map(str, key_values)), rows["size"], rows, outcome)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    format_axes(axes, "Number of models in the source", outcome)
    return figure


@disable_math_text
def plot_published(curves: Sequence[Curve], published: pd.DataFrame, x: str, title: str = "") -> Figure:
    """Plot measured success rates, and a paper's values in black.

    Args:
        curves: The measured curves.
        published: Has the columns `label`, `success` (in percent) and the one named by `x`.
        x: `kappa`, or the norm whose mean distance is on the x-axis.
        title: The figure's title.
    """
    figure, axes = create_single_panel(title)
    series = [(curve, victim, rows) for curve in curves for victim, rows in curve.rows.groupby("victim")]
    has_several_victims = len({victim for _, victim, _ in series}) > 1
    x_column = x if x == "kappa" else f"mean_{x}"
    for series_index, (curve, victim, rows) in enumerate(series):
        label = curve.title.partition(" from ")[0]
        if has_several_victims:
            label += f" to {victim}"
        plot_rate(axes, series_index, label, rows[x_column], rows, "success")
    for series_index, (published_label, rows) in enumerate(published.groupby("label", sort=False)):
        axes.plot(
            rows[x].astype(float),
            rows["success"] / 100,
            color="black",
            linestyle=":",
            linewidth=1,
            fillstyle="none",
            marker=_PUBLISHED_MARKERS[series_index % len(_PUBLISHED_MARKERS)],
            markersize=7,
            gid=wrap_legend_label(f"published: {published_label}"),
        )
    format_axes(axes, x if x == "kappa" else _get_mean_distance_label(x), "success")
    return figure


def _get_mean_distance_label(norm: str) -> str:
    return f"Mean {AXIS_LABELS[norm]} of the examples that transfer"
