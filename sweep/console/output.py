"""Print log messages to standard output. The level of the `sweep` logger controls all output of a run."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

_LOGGERS = (logging.getLogger("sweep"), logging.getLogger("clusters"))
_REDIRECTED_OUTPUT_WIDTH = 400


class _ConsoleHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._console = create_console()

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(self.format(record), soft_wrap=True)


def create_console() -> Console:
    """Return a console that prints strings without interpreting markup, and does not wrap tables in a file or pipe."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_OUTPUT_WIDTH
    return console


def is_output_enabled() -> bool:
    """Return whether to show tables and progress bars, which count as INFO messages of the `sweep` logger."""
    return logging.getLogger("sweep").isEnabledFor(logging.INFO)


@contextmanager
def print_log_messages() -> Iterator[None]:
    """Print the messages of the `sweep` and `clusters` loggers inside the block, and restore both loggers on exit.

    A logger without a level uses INFO. Propagation is disabled, so that a root handler does not repeat each message.
    """
    handler = _ConsoleHandler()
    with ExitStack() as stack:
        for logger in _LOGGERS:
            if any(isinstance(attached_handler, _ConsoleHandler) for attached_handler in logger.handlers):
                continue
            stack.enter_context(_use_level(logger, logger.level or logging.INFO))
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.propagate = False
            stack.callback(logger.removeHandler, handler)
            logger.addHandler(handler)
        yield


@contextmanager
def suppress_output() -> Iterator[None]:
    """Hide tables, progress bars and all messages below ERROR inside the block."""
    with ExitStack() as stack:
        for logger in _LOGGERS:
            stack.enter_context(_use_level(logger, logging.ERROR))
        yield


@contextmanager
def _use_level(logger: logging.Logger, level: int) -> Iterator[None]:
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
