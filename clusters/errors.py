"""The exceptions of this package."""

from collections.abc import Iterator
from contextlib import contextmanager


class ClusterError(ValueError):
    """A resource request, connection or job submission is invalid or was rejected."""


class SchedulingTimeoutError(RuntimeError):
    """No trial was running for longer than the scheduling timeout."""


class UnusableWorkersError(RuntimeError):
    """Every worker failed its start-up check."""


class DriverAbort(BaseException):
    """Propagates an exception of the driver through code that would attribute an `Exception` to the running task."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


@contextmanager
def wrap_driver_errors() -> Iterator[None]:
    """Wrap each exception of the block in a `DriverAbort`."""
    try:
        yield
    except Exception as error:
        raise DriverAbort(error) from None
