"""The arguments that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from analysis import Results

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG or PRESET")]
KeyValueArguments = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]")]
OutputArgument = Annotated[str, typer.Argument(metavar="OUTPUT")]


def load_filtered_results(output: str, filters: list[str] | None) -> "Results":
    """Return the results in `output`, restricted to the cells that match the `key=value` strings `filters`."""
    import analysis
    from analysis.results.filters import parse_filter_arguments

    results = analysis.load(output)
    return results.where(**parse_filter_arguments(filters)) if filters else results
