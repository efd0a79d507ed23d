"""Decide which task runs next, and which workers may run it. This module does not depend on Ray.

A failure is caused by either the task or its worker. A failed task therefore runs again on another worker, while the
first worker is blocked so that it cannot fail the rest of the queue. If the task then succeeds, the failure counts as
a fault of the first worker.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from clusters.messages import TaskBatch, TaskFailure

logger = logging.getLogger(__name__)

_MAX_ATTEMPT_COUNT = 3
_MAX_CONSECUTIVE_FAULT_COUNT = 2
_MAX_CONSECUTIVE_TIMEOUT_COUNT = 3
_EXCLUSION_SECONDS = 600


@dataclass(frozen=True)
class Worker:
    """The identity of a worker process. `gpu_ids` is empty if its trials use no GPU."""

    node_id: str
    host_name: str
    gpu_ids: tuple[str, ...]
    process_id: int

    def __str__(self) -> str:
        device_name = f"GPU {','.join(self.gpu_ids)}" if self.gpu_ids else f"process {self.process_id}"
        return f"node {self.host_name} ({device_name})"

    @property
    def device_key(self) -> Hashable:
        """Identifies the GPU, or the node of a CPU worker. The replacement of a terminated process has the same key."""
        return self.node_id, self.gpu_ids


@dataclass(frozen=True)
class _FailedAttempt:
    """`key` is the blocked `Worker` or device key, and `fault_count` its number of faults before this attempt."""

    worker: Worker | None
    key: Hashable
    fault_count: int
    failure: TaskFailure


@dataclass(eq=False)
class QueuedTask:
    """A task and its failed attempts."""

    task: object
    failed_attempts: list[_FailedAttempt] = field(default_factory=list)


class TaskDispatcher:
    """The task queue of a batch, and the health of its workers. It delivers the `TaskFailure` of a task's last attempt.

    Attributes:
        device_count: The number of GPUs, or for CPU trials of nodes, that can run trials.
        device_errors: The failure of each worker whose device check failed. These workers receive no task.
    """

    def __init__(self, task_batch: TaskBatch) -> None:
        self.device_count = 1
        self.device_errors: dict[Worker, TaskFailure] = {}
        self._task_batch = task_batch
        self._new_tasks = map(QueuedTask, task_batch.tasks)
        self._returned_tasks: deque[QueuedTask] = deque()
        self._retried_tasks: set[QueuedTask] = set()
        # The workers whose most recent task succeeded.
        self._healthy_workers: set[Worker] = set()
        self._fault_counts: Counter[Hashable] = Counter()
        self._exclusion_end_times: dict[Hashable, float] = {}
        self._timeouts_by_group: dict[Hashable, list[TaskFailure]] = {}

    def take_task(self) -> QueuedTask | None:
        """Remove and return the next task, or return None if the queue is empty."""
        while queued_task := (self._returned_tasks.popleft() if self._returned_tasks else next(self._new_tasks, None)):
            timeouts = self._timeouts_by_group.get(self._task_batch.get_task_group(queued_task.task), [])
            if len(timeouts) < _MAX_CONSECUTIVE_TIMEOUT_COUNT:
                return queued_task
            self._report_failure(queued_task, timeouts[-1])
        return None

    def return_task(self, queued_task: QueuedTask) -> None:
        """Put a task that did not run at the front of the queue."""
        self._returned_tasks.appendleft(queued_task)

    def is_blocked(self, worker: Worker) -> bool:
        """Return whether `worker` must not start a task now."""
        keys = (worker, worker.device_key)
        is_excluded = any(self._exclusion_end_times.get(key, 0) > time.monotonic() for key in keys)
        is_suspected = any(attempt.key in keys for task in self._retried_tasks for attempt in task.failed_attempts)
        return is_excluded or is_suspected or worker in self.device_errors

    def record_success(self, queued_task: QueuedTask, worker: Worker) -> None:
        """Mark `worker` as healthy, and attribute the task's earlier failures to their workers."""
        self._healthy_workers.add(worker)
        del self._fault_counts[worker], self._fault_counts[worker.device_key]
        self._timeouts_by_group.pop(self._task_batch.get_task_group(queued_task.task), None)
        self._retried_tasks.discard(queued_task)
        for attempt in queued_task.failed_attempts:
            self._record_fault(attempt)

    def record_failure(
        self, queued_task: QueuedTask, worker: Worker | None, failure: TaskFailure, *, has_exited: bool, can_retry: bool
    ) -> None:
        """Queue the task for another worker, or report its failure.

        Args:
            queued_task: The task that failed.
            worker: None if the process terminated before it identified itself.
            failure: The cause.
            has_exited: Whether the worker process has terminated.
            can_retry: False if running the task again would duplicate its results.
        """
        key = worker.device_key if worker and has_exited else worker
        is_confirmed = bool(queued_task.failed_attempts) and worker in self._healthy_workers
        has_other_device = not has_exited or self.device_count > 1
        self._healthy_workers -= {worker}
        queued_task.failed_attempts.append(_FailedAttempt(worker, key, self._fault_counts[key], failure))
        if (
            can_retry
            and has_other_device
            and not is_confirmed
            and len(queued_task.failed_attempts) < _MAX_ATTEMPT_COUNT
        ):
            self._retried_tasks.add(queued_task)
            self.return_task(queued_task)
        else:
            self._report_failure(queued_task, failure)

    def record_device_error(self, queued_task: QueuedTask, worker: Worker, failure: TaskFailure) -> None:
        """Exclude `worker` from the rest of the batch, and return its task to the queue."""
        logger.warning("Excluding %s, which failed its start-up check: %s", worker, failure.summary)
        self.device_errors[worker] = failure
        self.return_task(queued_task)

    def cancel_retries(self) -> None:
        """Report the queued retries as failed and end all exclusions, because no other worker is available."""
        self._exclusion_end_times.clear()
        # A retry that is assigned to a pending trial still runs, but no longer blocks a worker.
        self._retried_tasks.clear()
        for queued_task in [task for task in self._returned_tasks if task.failed_attempts]:
            self._returned_tasks.remove(queued_task)
            self._report_failure(queued_task, queued_task.failed_attempts[-1].failure)

    def _record_fault(self, attempt: _FailedAttempt) -> None:
        # Concurrent failures on one device count as one fault.
        if attempt.worker is None or self._fault_counts[attempt.key] > attempt.fault_count:
            return
        self._fault_counts[attempt.key] += 1
        summary = attempt.failure.summary
        if self._fault_counts[attempt.key] < _MAX_CONSECUTIVE_FAULT_COUNT:
            logger.warning("A task failed on %s and succeeded on another worker: %s", attempt.worker, summary)
            return
        self._exclusion_end_times[attempt.key] = time.monotonic() + _EXCLUSION_SECONDS
        logger.warning(
            "Excluding %s for %d s, because its tasks succeed only on other workers: %s",
            attempt.worker,
            _EXCLUSION_SECONDS,
            summary,
        )

    def _report_failure(self, queued_task: QueuedTask, failure: TaskFailure) -> None:
        self._retried_tasks.discard(queued_task)
        if failure.timed_out and queued_task.failed_attempts:
            self._timeouts_by_group.setdefault(self._task_batch.get_task_group(queued_task.task), []).append(failure)
        self._task_batch.message_callback(queued_task.task, failure)
