"""The tables and figures at the end of a run."""

import io
from collections.abc import Iterator
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

import analysis
from analysis.metrics.advice import suggest_actions
from analysis.metrics.short_names import ShortNames, find_model_names
from analysis.metrics.titles import has_reduced_epsilon
from analysis.notation import format_number
from analysis.storage.output_directory import OutputDirectory
from sweep.console.output import create_console, is_output_enabled
from sweep.console.robustness_summary import print_findings, print_robustness_table
from sweep.identity import compute_digest
from sweep.version import __version__

_MAX_CURVE_COUNT = 48
_CURVES_PER_FIGURE = 6
_MODEL_CURVES_FILE_NAME = "curve-models.png"
_DISTANCE_COLUMNS_BY_NORM = {"l0": ["l0", "l2"], "l1": ["l1", "l2"], "elastic": ["l1", "l2"], "linf": ["l2", "linf"]}
_NOTES_BY_COLUMN = {
    "misclassified": "Rows excluded from n because the victim misclassifies the clean image",
    "skipped": "Rows excluded from n because the target is the label",
    "errors": "ERRORS, rows excluded from n because of non-finite values",
    "vanished": "VANISHED GRADIENTS stopped the attack, which is no evidence of robustness. Rows",
}


def print_summary(results: analysis.Results, *, show_robustness_table: bool, show_curve_tables: bool) -> None:
    """Print the tables of `results`, and write its curves to the output directory as PNG files.

    Args:
        results: The rows to show.
        show_robustness_table: Print the result of `compute_robustness_table`, if it has rows, and the findings.
        show_curve_tables: Print a table for each curve. They are always printed if there is no robustness table.
    """
    console = create_console()
    console.quiet = not is_output_enabled()
    rates = results.rates()
    curves = analysis.curves(rates)
    names = ShortNames(find_model_names(rates))
    robustness_table = analysis.compute_robustness_table(results) if show_robustness_table else pd.DataFrame()
    if show_curve_tables or robustness_table.empty:
        _print_curve_tables(console, [curve.shorten_names(names) for curve in curves])
        if results.unfiltered:
            console.print("n includes the clean images that a victim misclassifies, because `unfiltered` is true.")
        if rates["white_box"].any():
            console.print("* white-box. Brackets are 95% confidence intervals. Distances are means over the successes.")
    if not robustness_table.empty:
        print_robustness_table(console, names.shorten_frame(robustness_table))
        print_findings(console, analysis.findings(results))
    if len(curves) > _MAX_CURVE_COUNT:
        console.print(f"Showing {_MAX_CURVE_COUNT} of {len(curves):,} curves; `analysis.load` reads all results.")
    figure_paths = write_curve_figures(curves[:_MAX_CURVE_COUNT], results.output_directory)
    figure_paths += _write_model_curves(results)
    console.print(f"Curve: {', '.join(figure_paths)}", soft_wrap=True)
    console.print(f"Tables: {results.output_directory.format_path()}", soft_wrap=True)


def _print_curve_tables(console: Console, curves: list[analysis.Curve]) -> None:
    for curve in curves[:_MAX_CURVE_COUNT]:
        console.print(f"\n{curve.title}", style="bold", soft_wrap=True)
        console.print(_create_curve_table(curve))
        for note in _iterate_curve_notes(curve):
            console.print(note, soft_wrap=True)
    console.print()


def write_curve_figures(curves: list[analysis.Curve], output_directory: OutputDirectory) -> list[str]:
    """Write curve.png, curve-2.png and so on, and delete the additional figures of an earlier run.

    Args:
        curves: The curves to plot, six per figure.
        output_directory: Receives the files.

    Returns:
        The path of each figure, formatted for messages.
    """
    file_names = []
    for page_number, start in enumerate(range(0, len(curves), _CURVES_PER_FIGURE), 1):
        file_name = "curve.png" if page_number == 1 else f"curve-{page_number}.png"
        _write_figure_if_changed(curves[start : start + _CURVES_PER_FIGURE], output_directory, file_name)
        file_names.append(file_name)
    for page_number in range(len(file_names) + 1, _MAX_CURVE_COUNT // _CURVES_PER_FIGURE + 1):
        output_directory.delete_file(f"curve-{page_number}.png")
    return [output_directory.format_path(file_name) for file_name in file_names]


def _write_model_curves(results: analysis.Results) -> list[str]:
    """Write the figure of `compute_model_curves`, if it has rows, and return the formatted paths."""
    table = analysis.compute_model_curves(results)
    if table.empty:
        return []
    from analysis.figures import plot_model_curves
    from analysis.figures.style import render_figure

    results.output_directory.write_file(_MODEL_CURVES_FILE_NAME, render_figure(plot_model_curves(table), "png"))
    return [results.output_directory.format_path(_MODEL_CURVES_FILE_NAME)]


def _write_figure_if_changed(curves: list[analysis.Curve], output_directory: OutputDirectory, file_name: str) -> None:
    # The PNG metadata holds a digest of the plotted data, so a run that adds no rows does not import matplotlib.
    data_digest = compute_digest(__version__, [(curve.title, curve.rows.to_json()) for curve in curves])
    if output_directory.exists(file_name) and data_digest.encode() in output_directory.read_file(file_name):
        return
    from analysis.figures import plot_curves

    buffer = io.BytesIO()
    plot_curves(curves).savefig(buffer, format="png", metadata={"Comment": data_digest})
    output_directory.write_file(file_name, buffer.getvalue())


def _create_curve_table(curve: analysis.Curve) -> Table:
    axis_headings = {"x": curve.axis}
    if has_reduced_epsilon(curve.rows).any():
        axis_headings["effective_epsilon"] = "effective epsilon"
    outcome_headings = {"hit_target": "hit target %"} if curve.targeted else {}
    outcome_headings["fooled"] = "fooled %"
    distance_columns = _DISTANCE_COLUMNS_BY_NORM.get(curve.rows["norm"].iloc[0], ["l2"])

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("victim", overflow="fold")
    for heading in (*axis_headings.values(), "n", *outcome_headings.values(), *map(str.capitalize, distance_columns)):
        table.add_column(heading, justify="right", overflow="fold")
    for victim_name, victim_rows in curve.rows.groupby("victim", sort=False):
        for row in victim_rows.to_dict("records"):
            table.add_row(
                f"{victim_name}*" if row["white_box"] else str(victim_name),
                *(format_number(row[column], 6) for column in axis_headings),
                f"{row['counted']:,}",
                *(_format_rate(row, outcome) for outcome in outcome_headings),
                *(_format_distance(row[f"mean_{column}"]) for column in distance_columns),
            )
    return table


def _format_rate(row: dict[Any, Any], outcome: str) -> str:
    if not row["counted"]:
        return "-"
    rate, lower_bound, upper_bound = (100 * row[f"{outcome}_{suffix}"] for suffix in ("rate", "low", "high"))
    return f"{rate:.1f} [{lower_bound:4.1f}, {upper_bound:5.1f}]"


def _format_distance(distance: float) -> str:
    return "-" if pd.isna(distance) else f"{distance:#.4g}".rstrip(".")


def _iterate_curve_notes(curve: analysis.Curve) -> Iterator[str]:
    """Describe the rows that the rates exclude, and the conditions under which they understate the attack."""
    rows_by_victim = curve.rows.groupby("victim", sort=False)
    for column, note in _NOTES_BY_COLUMN.items():
        max_counts = rows_by_victim[column].max()
        victim_counts = [f"{victim_name} {count:,}" for victim_name, count in max_counts.items() if count]
        if victim_counts:
            varies_along_curve = (rows_by_victim[column].nunique() > 1).any()
            qualifier = ", at most" if varies_along_curve else ""
            yield f"{note}{qualifier}: {', '.join(victim_counts)}"
    if curve.rows["vanished"].any():
        yield suggest_actions("vanished gradients", curve.rows.to_dict("records")[0])
    if curve.axis == "kappa":
        rows_with_failures = curve.rows[curve.rows["source_success"] < curve.rows["counted"]]
        if len(rows_with_failures):
            kappas = ", ".join(f"{kappa:.6g}" for kappa in sorted(rows_with_failures["x"].unique()))
            yield f"Some rows did not reach kappa on the source model and count as failures, at kappa {kappas}"
