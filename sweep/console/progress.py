"""A progress bar with the remaining time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from sweep.console.output import is_output_enabled

AdvanceProgress = Callable[[float], None]

_LOG_INTERVAL_SECONDS = 30
_SPEED_ESTIMATE_SECONDS = 3600
# A sum of fractional increments can end slightly below the total.
_MIN_COMPLETE_PERCENTAGE = 99.999


@contextmanager
def show_progress(
    label: str, total: float, completed: int = 0, *, is_animated: bool = True
) -> Iterator[AdvanceProgress]:
    """Show a progress bar on standard error. If that is not a terminal or notebook, print a line every 30 seconds.

    Args:
        label: The text before the bar.
        total: The amount of work, in any unit.
        completed: The amount that is already complete.
        is_animated: If False, print lines even to a terminal.

    Yields:
        A function that advances the bar by an amount, which may be negative.
    """
    console = Console(stderr=True, quiet=not is_output_enabled(), force_terminal=None if is_animated else False)
    columns = (
        TextColumn(label, markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        "elapsed,",
        TimeRemainingColumn(),
        "remaining",
    )
    with Progress(*columns, console=console, speed_estimate_period=_SPEED_ESTIMATE_SECONDS) as progress:
        task_id = progress.add_task(label, total=total, completed=completed)
        task = progress.tasks[0]
        last_log_time = time.monotonic()

        def advance_progress(amount: float) -> None:
            nonlocal last_log_time
            progress.advance(task_id, amount)
            is_interactive = console.is_terminal or console.is_jupyter
            if not is_interactive and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                line = f"{label} {task.percentage:.0f}%"
                if task.time_remaining is not None:
                    line += f", {timedelta(seconds=task.time_remaining)} remaining"
                console.print(line, markup=False, highlight=False)
                last_log_time = time.monotonic()

        yield advance_progress
        if task.percentage > _MIN_COMPLETE_PERCENTAGE:
            progress.update(task_id, completed=total)
