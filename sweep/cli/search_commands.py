"""The commands that extend a finished sweep with victims, and rank its cells."""

from typing import Annotated

import typer

import sweep
from sweep.cli.arguments import KeyValueArguments, OutputArgument, load_filtered_results
from sweep.cli.errors import handle_command_errors, handle_sweep_errors


def add_victims(
    output: OutputArgument, arguments: Annotated[list[str], typer.Argument(metavar="MODEL ... [key=value ...]")]
) -> None:
    """Score the stored examples on more models. The config, the data and the sources are not needed."""
    victims = [argument for argument in arguments if "=" not in argument]
    overrides = [argument for argument in arguments if "=" in argument]
    with handle_sweep_errors():
        sweep.add_victims(output, victims, overrides)


def rank_cells(
    output: OutputArgument,
    filters: KeyValueArguments = None,
    metric: Annotated[str, typer.Option(help="success, hit_target, fooled, l0, l1, l2 or linf.")] = "success",
    victim: Annotated[list[str] | None, typer.Option(help="A victim to rank on. It may be repeated.")] = None,
    confirmation_fraction: Annotated[float, typer.Option(help="The fraction of images for confirmation.")] = 0.5,
    seed: Annotated[int, typer.Option(help="The seed of the split.")] = 0,
    top: Annotated[int, typer.Option(min=1, help="The number of cells to print.")] = 20,
) -> None:
    """Rank cells on some images, and confirm the winner on the others. Filter cells as in epsilon=8/255."""
    with handle_command_errors("sweep.console.ranking"):
        from analysis.metrics import ranking
        from sweep.console.ranking import print_ranking

        results = load_filtered_results(output, filters)
        cell_ranking = ranking.rank_cells(
            results, metric, victims=victim or None, confirmation_fraction=confirmation_fraction, seed=seed
        )
        print_ranking(cell_ranking, top)
