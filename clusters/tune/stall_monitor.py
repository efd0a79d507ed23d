"""Detect and report trials that send no messages or cannot be scheduled."""

import logging
import time

from clusters.errors import SchedulingTimeoutError
from clusters.resources import TrialResources

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_SECONDS = 60


class StallMonitor:
    """Logs a warning for each minute without a message, and enforces the scheduling timeout.

    Args:
        resources: The request of each trial, for the messages.
        timeout_seconds: The maximum time during which no trial is running.
    """

    def __init__(self, resources: TrialResources, timeout_seconds: float) -> None:
        self._resources = resources
        self._timeout_seconds = timeout_seconds
        self.record_activity()

    def record_activity(self) -> None:
        """Restart all timers, because a trial has sent a message."""
        now = time.monotonic()
        self._last_message_time = now
        self._last_running_time = now
        self._next_warning_time = now + _WARNING_INTERVAL_SECONDS

    def check_timeout(self, running_trial_count: int, trial_capacity: int) -> None:
        """Log a warning if one is due.

        Args:
            running_trial_count: The number of trials that have a worker.
            trial_capacity: The number of trials that the live nodes could run at the same time.

        Raises:
            SchedulingTimeoutError: No trial has been running for `timeout_seconds`.
        """
        now = time.monotonic()
        if running_trial_count:
            self._last_running_time = now
        if now - self._last_running_time > self._timeout_seconds:
            raise SchedulingTimeoutError(
                f"Timed out after {self._timeout_seconds:g} s (cluster.wait) while scheduling a trial:"
                f" {self._describe_cause(trial_capacity)}. Reduce the request or add nodes, then rerun the command"
                " to resume."
            )
        if now > self._next_warning_time:
            state = f"{running_trial_count} running" if running_trial_count else self._describe_cause(trial_capacity)
            logger.warning("No trial has reported for %.0f s: %s", now - self._last_message_time, state)
            self._next_warning_time = now + _WARNING_INTERVAL_SECONDS

    def _describe_cause(self, trial_capacity: int) -> str:
        request = f"resources.cpus={self._resources.cpus:g} and resources.gpus={self._resources.gpus:g}"
        if trial_capacity:
            return f"the nodes that provide {request} are busy or starting"
        return f"no node provides {request}"
