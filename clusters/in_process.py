"""Run tasks sequentially in the driver process, where breakpoints work."""

from bdb import BdbQuit
from functools import cache, partial
from typing import Any

from clusters.errors import DriverAbort, wrap_driver_errors
from clusters.messages import TaskBatch, TaskFailure


def run_in_process(task_batch: TaskBatch) -> None:
    """Run every task of `task_batch`, and deliver the same messages as `run_trials`.

    Raises:
        KeyboardInterrupt: The user quit the debugger inside a task.
    """

    @cache
    def fetch_shared_value(key: str) -> Any:
        return task_batch.deserializer(task_batch.shared_values[key])

    def deliver_message(task: Any, message: Any) -> None:
        with wrap_driver_errors():
            task_batch.message_callback(task, message)
            task_batch.poll_callback()

    try:
        for task in task_batch.tasks:
            try:
                task_batch.task_function(task, fetch_shared_value, partial(deliver_message, task))
            except BdbQuit:
                raise KeyboardInterrupt from None
            except Exception:
                deliver_message(task, TaskFailure.from_current_exception())
    except DriverAbort as abort:
        raise abort.error from None
