"""Changes to the environment variables and the SIGTERM handling of this process."""

import math
import os
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# Applies to every Ray client: a local instance, a connection to a cluster, and a job submission.
RAY_CLIENT_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Inside a Ray job, workers use the working directory that is passed to `ray.init`, not that of the job.
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
}
_REPEATED_SIGNAL_SECONDS = 10


def interrupt_on_termination() -> None:
    """Make SIGTERM raise KeyboardInterrupt.

    `timeout` and Slurm deliver the signal more than once. Immediate repeats are ignored, so that clean-up completes.
    """
    interrupt_time = -math.inf

    def raise_interrupt(signal_number: int, frame: object) -> None:
        nonlocal interrupt_time
        if time.monotonic() - interrupt_time > _REPEATED_SIGNAL_SECONDS:
            interrupt_time = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, raise_interrupt)


@contextmanager
def block_termination_signal() -> Iterator[None]:
    """Block SIGTERM in this thread. Processes that start inside the block inherit that for their lifetime."""
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set `variables` inside the block. A value of None removes the variable.

    On exit the whole environment is restored, which also reverts the variables that Ray sets.
    """
    original_environment = dict(os.environ)
    try:
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)
