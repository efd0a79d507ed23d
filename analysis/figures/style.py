"""The labels, line styles, layout and file encoding that all figures share."""

import io
import math
import textwrap
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, MaxNLocator

from analysis.notation import MAX_PIXEL_LEVEL, format_number

AXIS_LABELS = {
    "hit_target": "Classified as the target",
    "fooled": "Classified as any wrong class",
    "success": "Success rate on the victim",
    "relative_kappa": "kappa / the source's median clean margin",
    "l0": "L0",
    "l1": "L1",
    "l2": "L2",
    "linf": "Linf",
}
_MARKERS = "osD^vP*X<>h"
_LINE_STYLES = ("-", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_COLOR_COUNT = 10
_BAND_ID = "band"
_MAX_LEGEND_LINE_COUNT = 18
_LEGEND_WIDTH_INCHES = 2.2
_PANELS_WIDTH_INCHES = 7
_RENDERING_PARAMETERS: dict[Any, Any] = {
    "pdf.fonttype": 42,
    "text.parse_math": False,
    # Hinting is slow, and has no visible effect at 200 dpi.
    "text.hinting": "no_hinting",
    # Otherwise, a user's matplotlibrc could restore a layout engine.
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}


def disable_math_text[**P](plot_function: Callable[P, Figure]) -> Callable[P, Figure]:
    """Decorate `plot_function` so that `$` in a user-defined name is not parsed as TeX."""

    @wraps(plot_function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with rc_context({"text.parse_math": False}):
            return plot_function(*args, **kwargs)

    return wrapper


def create_figure(width_inches: float, height_inches: float) -> Figure:
    """Return an empty figure with constrained layout."""
    return Figure(figsize=(width_inches, height_inches), dpi=130, layout="constrained")


def create_single_panel(title: str) -> tuple[Figure, Axes]:
    """Return a figure of the default size with `title`, and its only axes."""
    figure = create_figure(7.6, 3.8)
    figure.suptitle(textwrap.fill(title, 80))
    return figure, figure.subplots()


def get_marker(series_index: int) -> str:
    """Return the marker of a series. The markers repeat."""
    return _MARKERS[series_index % len(_MARKERS)]


def wrap_legend_label(label: str) -> str:
    """Return `label` wrapped to the width of the legend."""
    return textwrap.fill(label, 32, break_on_hyphens=False)


def plot_rate(
    axes: Axes, series_index: int, label: str, x_values: pd.Series, rows: pd.DataFrame, outcome: str, **style: Any
) -> None:
    """Draw a rate with its confidence interval: a band around a line, or error bars on unconnected points.

    Args:
        axes: The axes to draw on.
        series_index: Selects the color, marker and line style.
        label: The legend entry, or an empty string for none.
        x_values: One value for each of `rows`.
        rows: Has the columns `OUTCOME_rate`, `OUTCOME_low` and `OUTCOME_high`.
        outcome: The prefix of those columns.
        **style: Overrides the line properties.
    """
    color = f"C{series_index % _COLOR_COUNT}"
    interval = (x_values, rows[f"{outcome}_low"], rows[f"{outcome}_high"])
    if len(rows) > 1 and style.get("linestyle") != "none":
        is_stepped = "drawstyle" in style
        axes.fill_between(
            *interval, color=color, alpha=0.12, linewidth=0, gid=_BAND_ID, step="post" if is_stepped else None
        )
    else:
        axes.vlines(*interval, color=color, alpha=0.5, linewidth=1)
    style.setdefault("linestyle", _LINE_STYLES[series_index % len(_LINE_STYLES)])
    style.setdefault("marker", get_marker(series_index))
    axes.plot(x_values, rows[f"{outcome}_rate"], color=color, markersize=5, gid=wrap_legend_label(label), **style)


def format_axes(axes: Axes, x_label: str, y_label: str, has_legend: bool = True, is_rate: bool = True) -> None:
    """Add labels, a grid and a legend to `axes`, after all series are drawn.

    Args:
        axes: Each line's `gid` is its legend entry, because matplotlib omits a `label` that starts with an underscore.
        x_label, y_label: A key of `AXIS_LABELS`, or the label itself.
        has_legend: Add the legend.
        is_rate: Fix the y-axis to the range 0 to 1.
    """
    axes.set(xlabel=AXIS_LABELS.get(x_label, x_label), ylabel=AXIS_LABELS.get(y_label, y_label))
    if is_rate:
        axes.set_ylim(-0.03, 1.03)
    # Many overlapping bands would hide the lines.
    bands = [collection for collection in axes.collections if collection.get_gid() == _BAND_ID]
    for band in bands:
        band.set_alpha(min(0.15, 0.5 / len(bands)))
    if axes.get_xscale() == "linear" and isinstance(axes.xaxis.get_major_locator(), AutoLocator):
        # Budgets such as 0.0045 have long tick labels, which would overlap at the default density.
        axes.locator_params("x", nbins=6)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if has_legend:
        _add_legend(axes)


def _add_legend(axes: Axes) -> None:
    """Add a legend to the right of `axes`, and widen the figure if the legend needs several columns."""
    lines = [line for line in axes.lines if line.get_gid()]
    labels = [str(line.get_gid()) for line in lines]
    column_count = max(1, math.ceil(sum(label.count("\n") + 1 for label in labels) / _MAX_LEGEND_LINE_COUNT))
    axes.legend(
        lines,
        labels,
        loc="center left",
        bbox_to_anchor=(1.02, 0.5),
        frameon=False,
        handlelength=3,
        fontsize="medium" if len(lines) < 8 else "x-small",
        ncols=column_count,
    )
    figure = axes.get_figure(root=True)
    if figure and column_count > 1:
        figure.set_figwidth(max(figure.get_figwidth(), _PANELS_WIDTH_INCHES + _LEGEND_WIDTH_INCHES * column_count))


def use_budget_ticks(axes: Axes, budgets: Iterable[float]) -> None:
    """Label the x-axis in multiples of 1/255 if most of the `budgets` are written in that form."""
    is_fraction = ["/" in format_number(budget) for budget in set(budgets) if budget]
    if sum(is_fraction) > len(is_fraction) / 2:
        min_level, max_level = (MAX_PIXEL_LEVEL * limit for limit in axes.get_xlim())
        levels = MaxNLocator(6, integer=True, steps=[1, 2, 4, 8, 10]).tick_values(min_level, max_level)
        axes.set_xticks([level / MAX_PIXEL_LEVEL for level in levels if min_level <= level <= max_level])
        axes.xaxis.set_major_formatter(lambda x, _: f"{x * MAX_PIXEL_LEVEL:g}/{MAX_PIXEL_LEVEL}" if x else "0")


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as a `png` file, or as a `pdf` file with the TrueType fonts that publishers require.

    The first call fixes the layout of `figure`.
    """
    stream = io.BytesIO()
    with rc_context(_RENDERING_PARAMETERS):
        # With any layout engine, even "none", `savefig` draws the figure twice.
        if layout_engine := figure.get_layout_engine():
            layout_engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(stream, format=file_format, dpi=200)
    return stream.getvalue()
