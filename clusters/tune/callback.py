"""Deliver the messages and failures of trials to the driver."""

import time
from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.progress_reporter import TrialProgressCallback

from clusters.errors import wrap_driver_errors
from clusters.tune.serialization import DriverOnlyMixin
from clusters.tune.stall_monitor import StallMonitor
from clusters.tune.supervisor import TrialSupervisor
from clusters.tune.trainable import MESSAGE_KEY

_POLL_INTERVAL_SECONDS = 1.0


class ResultCallback(DriverOnlyMixin, TrialProgressCallback):
    """Forwards Tune's events in the driver.

    It subclasses `TrialProgressCallback` so that Tune does not add its own, which prints a line for each trial.

    Args:
        supervisor: Receives the messages and the outcome of each trial.
        stall_monitor: Is notified of each result, and checked once per poll interval.
        poll_callback: Called once per poll interval.
    """

    def __init__(
        self, supervisor: TrialSupervisor, stall_monitor: StallMonitor, poll_callback: Callable[[], None]
    ) -> None:
        super().__init__()
        self._supervisor = supervisor
        self._stall_monitor = stall_monitor
        self._poll_callback = poll_callback
        self._last_poll_time = 0.0

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Release held trials, and run the periodic work if the poll interval has elapsed."""
        with wrap_driver_errors():
            self._supervisor.release_held_trials()
        if time.monotonic() - self._last_poll_time < _POLL_INTERVAL_SECONDS:
            return
        self._last_poll_time = time.monotonic()
        self._supervisor.refresh_nodes()
        with wrap_driver_errors():
            self._poll_callback()
            self._stall_monitor.check_timeout(self._supervisor.count_running_trials(), self._supervisor.trial_capacity)

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Any, **info: Any) -> None:
        """Deliver the message in `result`, and remove it so that Tune does not retain it."""
        self._stall_monitor.record_activity()
        payload = result.pop(MESSAGE_KEY, None)
        if payload is not None and payload.content:
            with wrap_driver_errors():
                self._supervisor.handle_message(trial.trial_id, payload.pop_value())

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Report that the trial's function has returned."""
        with wrap_driver_errors():
            self._supervisor.finish_trial(trial.trial_id)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Report a worker crash. Exceptions of a task arrive as messages instead."""
        error = trial.get_pickled_error() or trial.get_error() or RuntimeError("the worker process terminated")
        with wrap_driver_errors():
            self._supervisor.finish_trial(trial.trial_id, error)
