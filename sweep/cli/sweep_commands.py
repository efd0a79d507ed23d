"""The commands that take a config, and the list of the names that a config can use."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

import sweep
from sweep.cli.arguments import ConfigArgument, KeyValueArguments
from sweep.cli.errors import handle_sweep_errors
from sweep.estimation.records import DEFAULT_CALIBRATION_SECONDS

CalibrationOption = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        help=f"The time for the samples of a dry run (default: {DEFAULT_CALIBRATION_SECONDS:g}). 0 omits the estimate.",
    ),
]


def run_sweep(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[CONFIG or PRESET] [key=value ...]")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Validate the sweep, estimate its cost, and exit.")
    ] = False,
    calibration_seconds: CalibrationOption = None,
) -> None:
    """Run or resume a sweep. Without a config, run the preset transfer-kappa."""
    arguments = arguments or []
    with handle_sweep_errors():
        seconds = _resolve_calibration_seconds(calibration_seconds, dry_run)
        sweep_function: Callable[..., object] = sweep.run
        if dry_run:
            sweep_function = partial(sweep.dry_run, calibration_seconds=seconds)
        if arguments and _is_config_argument(arguments[0]):
            sweep_function(arguments[0], arguments[1:])
        else:
            sweep_function(overrides=arguments)


def train_models(config: ConfigArgument, overrides: KeyValueArguments = None) -> None:
    """Train the models that have a recipe, or resume from their checkpoints."""
    with handle_sweep_errors():
        sweep.train(config, overrides or [])


def submit_sweep(
    config: ConfigArgument,
    cluster: Annotated[str, typer.Option(metavar="FILE", help="The cluster file, for Slurm, Ray Jobs or KubeRay.")],
    overrides: KeyValueArguments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the job and its estimated cost, and exit.")] = False,
    calibration_seconds: CalibrationOption = None,
) -> None:
    """Submit a sweep to a cluster."""
    with handle_sweep_errors():
        seconds = _resolve_calibration_seconds(calibration_seconds, dry_run)
        typer.echo(sweep.submit(config, overrides or [], cluster=cluster, dry_run=dry_run, calibration_seconds=seconds))


def list_available_names() -> None:
    """List the presets, bundled models, datasets and attacks, with every setting."""
    from sweep.reference.listing import print_available_names

    print_available_names()


def _resolve_calibration_seconds(seconds: float | None, is_dry_run: bool) -> float:
    if seconds is not None and not is_dry_run:
        raise sweep.InputError("--calibration-seconds applies only with --dry-run")
    return DEFAULT_CALIBRATION_SECONDS if seconds is None else seconds


def _is_config_argument(argument: str) -> bool:
    """Distinguish a config path or preset name from a `key=value` override."""
    return "=" not in argument or argument.endswith((".yaml", ".yml"))
