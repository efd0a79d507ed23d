"""Assign idle actors to trials, and decide which trials continue."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from clusters.ray_compatibility import kill_trial_actors, remove_finished_trials
from clusters.tune.serialization import DriverOnlyMixin
from clusters.tune.supervisor import TrialSupervisor
from clusters.tune.trainable import WORKER_KEY


class NewestFirstScheduler(DriverOnlyMixin, FIFOScheduler):
    """Assigns an idle actor to the newest pending trial.

    Assigning it to an older trial would cancel the actor that is starting for that trial. With short trials, a
    second worker would then never finish starting.
    """

    def __init__(self, supervisor: TrialSupervisor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._supervisor = supervisor

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        """Retain the controller. Tune calls this before it starts the trial's actor."""
        self._supervisor.controller_wrapper = tune_controller

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        """Continue the trial, unless `result` identifies a worker that is blocked."""
        if WORKER_KEY in result and not self._supervisor.admit_worker(trial, result[WORKER_KEY]):
            return self.NOOP
        return self.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Return the newest pending trial, or None if no trial is pending."""
        remove_finished_trials(tune_controller)
        pending_trials = (trial for trial in reversed(tune_controller.get_trials()) if trial.status == Trial.PENDING)
        return next(pending_trials, None)

    def release_actors(self) -> None:
        """Kill the actors that remain after Tune has returned or raised an exception."""
        if self._supervisor.controller_wrapper is not None:
            kill_trial_actors(self._supervisor.controller_wrapper)
            self._supervisor.controller_wrapper = None
