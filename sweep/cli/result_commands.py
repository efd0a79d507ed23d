"""The commands that turn stored results into reports, tables and files."""

from enum import StrEnum
from typing import Annotated

import typer

from sweep.cli.arguments import KeyValueArguments, OutputArgument, load_filtered_results
from sweep.cli.errors import handle_command_errors


class ExportFormat(StrEnum):
    """The values of `advsweep export --format`."""

    PNG = "png"
    NPY = "npy"


class TableFormat(StrEnum):
    """The values of `advsweep compare --format`."""

    TEXT = "text"
    CSV = "csv"
    LATEX = "latex"


def write_report(output: OutputArgument, filters: KeyValueArguments = None) -> None:
    """Write OUTPUT/report.html, with its figures and tables in OUTPUT/report. Filter cells as in attack=ead."""
    with handle_command_errors("analysis.report"):
        from analysis.report import generate_report

        report = generate_report(load_filtered_results(output, filters))
        for kind, cell_count in report.findings["kind"].value_counts(sort=False).items():
            typer.echo(f"Finding: {kind}, in {cell_count:,} {'cell' if cell_count == 1 else 'cells'}")
        progress = report.progress
        if not progress.is_complete:
            typer.echo(
                f"Unfinished: {progress.missing_row_count:,} rows and {progress.missing_verdict_count:,} verdicts"
                " are missing"
            )
        typer.echo(f"Report: {report.page_path}")


def compare_outputs(
    first_output: Annotated[str, typer.Argument(metavar="A")],
    second_output: Annotated[str, typer.Argument(metavar="B")],
    filters: KeyValueArguments = None,
    first_filters: Annotated[
        list[str] | None, typer.Option("--first", metavar="key=value", help="A filter for A only.")
    ] = None,
    second_filters: Annotated[
        list[str] | None, typer.Option("--second", metavar="key=value", help="A filter for B only.")
    ] = None,
    outcome: Annotated[str, typer.Option(help="success, hit_target or fooled.")] = "success",
    table_format: Annotated[TableFormat, typer.Option("--format", help="The format of the table.")] = TableFormat.TEXT,
) -> None:
    """Print the paired difference between the success rates of two runs. Filter cells as in epsilon=8/255."""
    with handle_command_errors("analysis"):
        import analysis
        from analysis.metrics.short_names import ShortNames
        from sweep.console.comparison_summary import format_comparison_latex, print_comparison

        first = load_filtered_results(first_output, [*(filters or []), *(first_filters or [])])
        second = load_filtered_results(second_output, [*(filters or []), *(second_filters or [])])
        comparison = analysis.compare_runs(first, second, outcome)
        if table_format == TableFormat.CSV:
            typer.echo(analysis.to_csv(comparison), nl=False)
            for note in comparison.attrs["notes"]:
                typer.echo(note, err=True)
            return
        comparison = ShortNames([*first.model_names, *second.model_names]).shorten_frame(comparison)
        if table_format == TableFormat.LATEX:
            typer.echo(format_comparison_latex(comparison), nl=False)
        else:
            print_comparison(comparison)


def export_examples(
    output: OutputArgument,
    destination: Annotated[str, typer.Argument(metavar="DEST")],
    filters: KeyValueArguments = None,
    export_format: Annotated[
        ExportFormat, typer.Option("--format", help="PNG files (.npy for float images), or Madry's attack.npy.")
    ] = ExportFormat.PNG,
) -> None:
    """Write the adversarial examples and an index to a new directory. Filter cells as in kappa=20."""
    with handle_command_errors("analysis.export"):
        from analysis.export import export

        results = load_filtered_results(output, filters)
        image_count = export(results, destination, "npy" if export_format == ExportFormat.NPY else "png")
        typer.echo(f"Wrote {image_count:,} images and index.csv to {destination}")
        if omitted_count := int(results.examples["image_omitted"].isin([True]).sum()):
            typer.echo(f"{omitted_count:,} more images were not stored, because of `store_images`")
