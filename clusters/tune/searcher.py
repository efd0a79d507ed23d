"""Supply tasks to Tune as trial configs."""

from typing import Any

from ray.tune.search import Searcher

from clusters.errors import wrap_driver_errors
from clusters.tune.serialization import DriverOnlyMixin
from clusters.tune.supervisor import TrialSupervisor
from clusters.tune.trainable import TASK_KEY


class TaskSearcher(DriverOnlyMixin, Searcher):
    """Requests a task from `supervisor` each time that Tune can add a trial."""

    def __init__(self, supervisor: TrialSupervisor) -> None:
        super().__init__(metric="training_iteration", mode="max")
        self._supervisor = supervisor

    def suggest(self, trial_id: str) -> Any:
        """Return the config of the next trial, None if no trial can start now, or FINISHED after the last task."""
        with wrap_driver_errors():
            payload = self._supervisor.assign_task(trial_id)
        if payload is not None:
            return {TASK_KEY: payload}
        return Searcher.FINISHED if self._supervisor.is_complete else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `ResultCallback` reports the end of a trial."""

    def save(self, checkpoint_path: str) -> None:
        """Save nothing: the caller determines the remaining tasks from its stored results."""
