"""The interface between the driver and its tasks. It does not depend on Ray."""

import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from clusters.resources import TrialResources

FetchSharedValue = Callable[[str], Any]
SendMessage = Callable[[Any], None]
TaskFunction = Callable[[Any, FetchSharedValue, SendMessage], None]

_REPORTED_FRAME_COUNT = 4


def _do_nothing() -> None:
    pass


def _return_unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class TaskBatch:
    """Tasks that run with the same function and resources, one trial per task.

    Attributes:
        task_function: Called in a worker as `task_function(task, fetch_shared_value, send_message)`.
        tasks: Consumed lazily, one item each time a trial can start.
        shared_values: The values for `fetch_shared_value(key)`. Ray transfers them, so workers need no shared disk.
        resources: The resources of each trial.
        message_callback: Called in the driver as `message_callback(task, message)` for each sent message and each
            `TaskFailure`. A message can be delivered twice if its worker crashes.
        worker_setup: Called in a worker before it deserializes a task.
        poll_callback: Called in the driver periodically while tasks run.
        deserializer: Applied to a shared value when it is first fetched, once per worker and batch.
        get_task_group: Returns a key that is equal for tasks that run the same code. After several consecutive
            timeouts in a group, its remaining tasks fail without running.
    """

    task_function: TaskFunction
    tasks: Iterable[Any]
    shared_values: Mapping[str, Any]
    resources: TrialResources
    message_callback: Callable[[Any, Any], None]
    worker_setup: Callable[[], object] = _do_nothing
    poll_callback: Callable[[], None] = _do_nothing
    deserializer: Callable[[Any], Any] = _return_unchanged
    get_task_group: Callable[[Any], Hashable] = type


@dataclass(frozen=True)
class WorkerChecks:
    """How a worker process detects that it is faulty, or that its task hangs.

    Attributes:
        check_device: Raises an exception if the worker's device is unusable. It is called before the worker's first
            task, and after each failed task.
        timeout_error_type: The exception that a task raises after it has interrupted code that hangs.
        set_abort_callback: Receives a function to call from another thread if that code cannot be interrupted. The
            function reports its argument as a timeout, and terminates the worker process.
    """

    check_device: Callable[[], None]
    timeout_error_type: type[Exception]
    set_abort_callback: Callable[[Callable[[str], object]], None]


class ProgressMessage:
    """The base class of messages that contain no result. A task that has sent only these can run again."""


@dataclass(frozen=True)
class TaskFailure:
    """The message for a task that did not complete.

    Attributes:
        reason: The traceback, or Ray's description of the crash.
        worker_crashed: True if the worker process or its node terminated, False if the task raised an exception.
        timed_out: Whether the task was stopped because it hung.
    """

    reason: str
    worker_crashed: bool = False
    timed_out: bool = False

    @classmethod
    def from_current_exception(cls, *, timed_out: bool = False) -> Self:
        """Return the message for the exception that is being handled, with its innermost stack frames."""
        return cls(traceback.format_exc(limit=-_REPORTED_FRAME_COUNT).strip(), timed_out=timed_out)

    @property
    def summary(self) -> str:
        """The cause, in one line."""
        if self.worker_crashed:
            return "a worker or its node crashed"
        return self.reason.rpartition("\n")[2]
