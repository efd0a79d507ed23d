"""Convert the expected exceptions of a command to one message and an exit code."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

import sweep
from clusters.environment import interrupt_on_termination

_EXIT_CODE_FAILURE = 1
_EXIT_CODE_INVALID_INPUT = 2
_EXIT_CODE_INTERRUPTED = 130


@contextmanager
def handle_sweep_errors() -> Iterator[None]:
    """Like `handle_command_errors`, for the commands that import `sweep.api`."""
    interruption_message = "Stopped. The completed rows are stored; rerun the command to resume."
    with handle_command_errors("sweep.api", interruption_message):
        try:
            yield
        except sweep.InputError as error:
            _exit_with_error(_EXIT_CODE_INVALID_INPUT, error)
        except sweep.IncompleteError as error:
            _exit_with_error(_EXIT_CODE_FAILURE, error)


@contextmanager
def handle_command_errors(module_name: str, interruption_message: str = "Stopped.") -> Iterator[None]:
    """Import the command's module, and convert each expected exception to one message and an exit code."""
    interrupt_on_termination()
    try:
        # The imports create a million long-lived objects. Scanning them for garbage, now and at exit, takes a second.
        gc.disable()
        importlib.import_module(module_name)
        gc.freeze()
        gc.enable()
        from analysis import ResultsError

        try:
            yield
        except ResultsError as error:
            _exit_with_error(_EXIT_CODE_INVALID_INPUT, error)
    except OSError as error:
        _exit_with_error(_EXIT_CODE_FAILURE, error)
    except KeyboardInterrupt:
        typer.echo(interruption_message, err=True)
        raise typer.Exit(_EXIT_CODE_INTERRUPTED) from None


def _exit_with_error(exit_code: int, error: Exception) -> NoReturn:
    typer.echo(f"error: {error}", err=True)
    raise typer.Exit(exit_code) from None
