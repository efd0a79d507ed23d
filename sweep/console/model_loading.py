"""Name each model while it loads. A progress bar would overwrite the download bars of the model libraries."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from sweep.console.output import is_output_enabled

_REDIRECTED_OUTPUT_DELAY_SECONDS = 3.0


@contextmanager
def show_model_loading(model_count: int) -> Iterator[Callable[[str], None]]:
    """Print a line on standard error for each of `model_count` models. In a file or pipe, only if loading is slow.

    Yields:
        A function to call with the name of each model, before it is loaded.
    """
    console = Console(stderr=True, quiet=not is_output_enabled(), markup=False, highlight=False, emoji=False)
    is_visible = console.is_terminal
    lines: list[str] = []
    lock = threading.Lock()

    def start_model(name: str) -> None:
        with lock:
            lines.append(f"Loading model {len(lines) + 1} of {model_count}: {name}")
            if is_visible:
                console.print(lines[-1], soft_wrap=True)

    def start_printing() -> None:
        nonlocal is_visible
        with lock:
            if lines and not is_visible:
                console.print(lines[-1], soft_wrap=True)
            is_visible = True

    timer = threading.Timer(_REDIRECTED_OUTPUT_DELAY_SECONDS, start_printing)
    timer.start()
    try:
        yield start_model
    finally:
        timer.cancel()
        timer.join()
