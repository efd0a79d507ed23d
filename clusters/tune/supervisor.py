"""Track the trials of a task batch, and hold those whose worker is blocked.

Tune cannot exclude a worker. A blocked worker therefore keeps a trial that the driver does not continue, so that its
resources stay occupied and no other trial is scheduled on them.
"""

import time
from dataclasses import dataclass
from typing import Any

from ray.tune.experiment import Trial

from clusters.connection.session import get_live_nodes_by_id
from clusters.errors import UnusableWorkersError
from clusters.messages import ProgressMessage, TaskBatch, TaskFailure
from clusters.ray_compatibility import continue_trial, stop_trial
from clusters.tune.dispatcher import QueuedTask, TaskDispatcher, Worker
from clusters.tune.serialization import SerializedPayload
from clusters.tune.trainable import FailureReport

# How long to wait for another worker to start while all running workers are blocked.
_WORKER_START_TIMEOUT_SECONDS = 60


@dataclass
class _ActiveTask:
    """A task whose trial is pending or running, and what the trial has reported."""

    queued_task: QueuedTask
    payload: SerializedPayload
    worker: Worker | None = None
    has_sent_result: bool = False
    failure_report: FailureReport | None = None


class TrialSupervisor:
    """Connects Tune's events to a `TaskDispatcher`. Only the tasks of pending and running trials are in memory.

    Args:
        task_batch: The batch to run.
        is_elastic: Whether the number of concurrent trials changes as nodes join and leave.

    Attributes:
        controller_wrapper: Tune's controller, or None before the first trial.
        is_complete: Whether every task has succeeded or has been reported as failed.
        trial_capacity: The number of trials that the live nodes can run at the same time.
    """

    def __init__(self, task_batch: TaskBatch, is_elastic: bool) -> None:
        self.controller_wrapper: Any = None
        self.is_complete = False
        self.trial_capacity = 0
        self._task_batch = task_batch
        self._is_elastic = is_elastic
        self._dispatcher = TaskDispatcher(task_batch)
        self._active_tasks: dict[str, _ActiveTask] = {}
        self._held_trials: dict[Trial, Worker] = {}
        self._has_cached_actor = False
        self._last_running_time = time.monotonic()
        self._min_trial_count = self._max_trial_count = task_batch.resources.concurrent_trial_count
        self.refresh_nodes()
        # A request above the current capacity is maintained, because pending trials make an autoscaler add nodes.
        if self._min_trial_count <= self.trial_capacity:
            self._min_trial_count = 1

    def count_running_trials(self) -> int:
        """Return the number of trials that are running a task."""
        return sum(active_task.worker is not None for active_task in self._active_tasks.values())

    def refresh_nodes(self) -> None:
        """Adapt to the nodes that have joined or left."""
        nodes_by_id = get_live_nodes_by_id()
        resources = self._task_batch.resources
        nodes = [node for node in nodes_by_id.values() if resources.compute_trial_capacity([node])]
        self.trial_capacity = resources.compute_trial_capacity(nodes)
        self._dispatcher.device_count = sum(node.gpu_count for node in nodes) if resources.gpus else len(nodes)
        if self._is_elastic:
            self._max_trial_count = max(self.trial_capacity, self._min_trial_count)
        for trial, worker in list(self._held_trials.items()):
            if worker.node_id not in nodes_by_id:
                # Tune detects a terminated actor only when it calls it.
                del self._held_trials[trial]
                continue_trial(self.controller_wrapper, trial)

    def assign_task(self, trial_id: str) -> SerializedPayload | None:
        """Return the task of a new trial, or None if no trial can start now."""
        if len(self._active_tasks) + len(self._held_trials) >= self._max_trial_count:
            return None
        queued_task = self._dispatcher.take_task()
        if queued_task is None:
            self.is_complete = not self._active_tasks
            return None
        payload = SerializedPayload(queued_task.task)
        self._active_tasks[trial_id] = _ActiveTask(queued_task, payload)
        return payload

    def admit_worker(self, trial: Trial, worker: Worker) -> bool:
        """Return whether `worker` may run the task of `trial`. If not, hold the trial and requeue the task."""
        active_task = self._active_tasks[trial.trial_id]
        # Tune retains the payload in the trial's config.
        active_task.payload.release_content()
        if not self._dispatcher.is_blocked(worker):
            active_task.worker = worker
            return True
        del self._active_tasks[trial.trial_id]
        self._dispatcher.return_task(active_task.queued_task)
        self._held_trials[trial] = worker
        return False

    def handle_message(self, trial_id: str, message: Any) -> None:
        """Deliver a task's `message` to the driver, or record the failure that it reports."""
        active_task = self._active_tasks.get(trial_id)
        # A held trial whose node was declared dead can still respond, but its task has been requeued.
        if active_task is None:
            return
        if isinstance(message, FailureReport):
            active_task.failure_report = active_task.failure_report or message
            return
        active_task.has_sent_result |= not isinstance(message, ProgressMessage)
        self._task_batch.message_callback(active_task.queued_task.task, message)

    def finish_trial(self, trial_id: str, crash_error: BaseException | None = None) -> None:
        """Record the outcome of a trial. `crash_error` is given if its worker process has terminated."""
        active_task = self._active_tasks.pop(trial_id, None)
        if active_task is None:
            return
        active_task.payload.release_content()
        self._has_cached_actor = True
        self._last_running_time = time.monotonic()
        queued_task, worker, report = active_task.queued_task, active_task.worker, active_task.failure_report
        if worker and report and report.is_device_error:
            self._dispatcher.record_device_error(queued_task, worker, report.failure)
        elif worker and not (report or crash_error):
            self._dispatcher.record_success(queued_task, worker)
        else:
            crash_reason = str(getattr(crash_error, "cause", None) or crash_error)
            self._dispatcher.record_failure(
                queued_task,
                worker,
                report.failure if report else TaskFailure(crash_reason, worker_crashed=True),
                has_exited=crash_error is not None,
                can_retry=not active_task.has_sent_result,
            )

    def abort_trials(self, error: BaseException) -> bool:
        """Report all active tasks as crashed because `error` ended the experiment, and return whether any existed."""
        trial_ids = list(self._active_tasks)
        for trial_id in trial_ids:
            self.finish_trial(trial_id, error)
        self._dispatcher.cancel_retries()
        return bool(trial_ids)

    def release_held_trials(self) -> None:
        """Stop the held trials whose workers may run tasks again, and all of them at the end of the batch.

        Raises:
            UnusableWorkersError: Every worker has failed its start-up check.
        """
        has_cached_actor, self._has_cached_actor = self._has_cached_actor, False
        if not self._held_trials or self.count_running_trials():
            self._last_running_time = time.monotonic()
        if not self._held_trials:
            return
        if self.is_complete:
            released_trials = list(self._held_trials)
        else:
            trials = [trial for trial, worker in self._held_trials.items() if not self._dispatcher.is_blocked(worker)]
            if not (trials or self.count_running_trials()):
                self._resolve_deadlock()
            # Tune caches one idle actor until its next step, and would terminate any other.
            released_trials = [] if has_cached_actor else trials[:1]
        for trial in released_trials:
            del self._held_trials[trial]
            stop_trial(self.controller_wrapper, trial)

    def _resolve_deadlock(self) -> None:
        """Cancel the retries if no unblocked worker can start."""
        workers = list(self._held_trials.values())
        device_errors = self._dispatcher.device_errors
        if len(workers) >= self._max_trial_count and all(worker in device_errors for worker in workers):
            raise UnusableWorkersError(
                "No worker passed its start-up check. Repair or replace the nodes, then rerun the command to resume."
                f" On {workers[0]}:\n{device_errors[workers[0]].reason}"
            )
        has_timed_out = time.monotonic() - self._last_running_time > _WORKER_START_TIMEOUT_SECONDS
        if has_timed_out or len(workers) >= min(self._max_trial_count, self.trial_capacity):
            self._dispatcher.cancel_retries()
