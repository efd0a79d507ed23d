"""The command that reports the progress of a sweep."""

from typing import Annotated

import typer

from sweep.cli.arguments import OutputArgument
from sweep.cli.errors import handle_command_errors


def print_sweep_status(
    output: OutputArgument,
    show_all_cells: Annotated[bool, typer.Option("--all", help="List every cell, instead of at most 50.")] = False,
) -> None:
    """Print the rows per cell, throughput, time left, failures and devices of a running or finished sweep."""
    with handle_command_errors("sweep.status.output"):
        from sweep.status.output import print_status
        from sweep.status.snapshot import get_status

        print_status(get_status(output), show_all_cells)
