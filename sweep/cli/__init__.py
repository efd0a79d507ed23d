"""The `advsweep` command line. Each command imports its dependencies when it runs, to keep `--help` fast."""

from typing import Annotated

import typer

from sweep.cli import result_commands, search_commands, status_command, sweep_commands
from sweep.version import __version__

main = typer.Typer(
    help="Find the smallest perturbation that fools an image classifier, and measure its transfer to other models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"advsweep {__version__}")
        raise typer.Exit


@main.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


main.command("run")(sweep_commands.run_sweep)
main.command("train")(sweep_commands.train_models)
main.command("submit")(sweep_commands.submit_sweep)
main.command("status")(status_command.print_sweep_status)
main.command("add-victims")(search_commands.add_victims)
main.command("rank")(search_commands.rank_cells)
main.command("report")(result_commands.write_report)
main.command("compare")(result_commands.compare_outputs)
main.command("export")(result_commands.export_examples)
main.command("list")(sweep_commands.list_available_names)
