"""Drive Ray Tune's logger callbacks with trials that Tune does not run."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class LoggedTrial:
    """The attributes of `ray.tune.experiment.Trial` that logger callbacks read.

    Attributes:
        name: The result of `str(trial)`, and the name of the trial's directory.
        trial_id: Unique among all experiments.
        config: The parameters to display.
        experiment_dir_name: The name of the experiment, by which some services group trials.
        local_experiment_path: The parent of the trial's directory.
    """

    name: str
    trial_id: str
    config: dict[str, Any]
    experiment_dir_name: str
    local_experiment_path: str
    status: str = "PENDING"
    last_result: dict[str, Any] = field(default_factory=dict)
    checkpoint: None = None

    def __str__(self) -> str:
        return self.name

    @property
    def evaluated_params(self) -> dict[str, Any]:
        """The parameters in TensorBoard's table of hyperparameters."""
        return self.config

    @property
    def local_path(self) -> str:
        """The directory for the callbacks' files."""
        return str(Path(self.local_experiment_path, self.name))

    @property
    def path(self) -> str:
        """The same as `local_path`."""
        return self.local_path

    def init_local_path(self) -> None:
        """Create `local_path`."""
        Path(self.local_path).mkdir(parents=True, exist_ok=True)


class CallbackDispatcher:
    """Calls the trial hooks of `callbacks`, whose `setup` has been called. A callback that raises is dropped."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self.callbacks = list(callbacks)
        self._trials: list[LoggedTrial] = []
        self._iteration = 0

    def report_result(self, trial: LoggedTrial, result: dict[str, Any]) -> None:
        """Start `trial` unless it is running, and deliver `result`."""
        if trial.status != "RUNNING":
            trial.init_local_path()
            trial.status = "RUNNING"
            self._trials.append(trial)
            self._call_hooks(lambda callback: callback.on_trial_start(**self._get_arguments(trial)))
        self._iteration += 1
        trial.last_result = result
        self._call_hooks(
            lambda callback: callback.on_trial_result(**self._get_arguments(trial), result=copy.deepcopy(result))
        )

    def end_trial(self, trial: LoggedTrial, is_complete: bool) -> None:
        """Report the running `trial` as terminated if `is_complete`, and otherwise as failed."""
        trial.status = "TERMINATED" if is_complete else "ERROR"
        hook_name = "on_trial_complete" if is_complete else "on_trial_error"
        self._call_hooks(lambda callback: getattr(callback, hook_name)(**self._get_arguments(trial)))

    def end_experiment(self) -> None:
        """Let the callbacks finish their uploads."""
        self._call_hooks(lambda callback: callback.on_experiment_end(trials=self._trials))

    def _get_arguments(self, trial: LoggedTrial) -> dict[str, Any]:
        return {"iteration": self._iteration, "trials": self._trials, "trial": trial}

    def _call_hooks(self, call_hook: Callable[[Any], object]) -> None:
        failed_ids = set()
        for callback in self.callbacks:
            try:
                call_hook(callback)
            except (Exception, SystemExit) as error:
                failed_ids.add(id(callback))
                logger.warning(
                    "The callback %s failed and is disabled for this run: %s: %s. No row is lost, and a rerun logs"
                    " every cell again.",
                    type(callback).__name__,
                    type(error).__name__,
                    error,
                )
        self.callbacks = [callback for callback in self.callbacks if id(callback) not in failed_ids]
