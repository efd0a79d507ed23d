"""Collect the log messages of `attacks` in a worker, whose output the user does not see."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGER = logging.getLogger("attacks")


class _CollectingHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.levels_by_message: dict[str, int] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.levels_by_message[record.getMessage()] = record.levelno


@contextmanager
def capture_attack_logs() -> Iterator[dict[str, int]]:
    """Yield a dictionary that receives the level of each distinct message from INFO upwards, by its text."""
    handler = _CollectingHandler()
    previous_level = _LOGGER.level
    _LOGGER.setLevel(previous_level or logging.INFO)
    _LOGGER.addHandler(handler)
    try:
        yield handler.levels_by_message
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(previous_level)
