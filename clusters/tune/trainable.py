"""The function that runs in a worker for each trial."""

import gc
import os
import pickle
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import ray
from ray import tune

from clusters.messages import TaskFailure, TaskFunction, WorkerChecks
from clusters.tune.dispatcher import Worker
from clusters.tune.serialization import SerializedPayload

TASK_KEY = "task"
WORKER_KEY = "worker"
MESSAGE_KEY = "message"


@dataclass(frozen=True)
class TrialFunctions:
    """The code that a worker runs. `TaskBatch` describes the first three attributes."""

    task_function: TaskFunction
    worker_setup: Callable[[], object]
    deserializer: Callable[[Any], Any]
    worker_checks: WorkerChecks


@dataclass(frozen=True)
class FailureReport:
    """The last message of a trial that failed.

    Attributes:
        failure: The cause.
        is_device_error: Whether the worker failed its start-up check, so that the task did not run.
    """

    failure: TaskFailure
    is_device_error: bool = False


@dataclass
class _ActorState:
    """An actor runs many trials, and terminates at the end of its task batch."""

    is_device_checked: bool = False
    shared_values: dict[str, Any] = field(default_factory=dict)


_actor_state = _ActorState()


def run_trial(config: dict[str, Any], serialized_functions: bytes, object_references: dict[str, Any]) -> None:
    """Report the worker's identity at `WORKER_KEY`, and then run one task and report its messages at `MESSAGE_KEY`.

    Each report blocks until the driver continues the trial.

    Args:
        config: The trial's config, with the task's payload at `TASK_KEY`.
        serialized_functions: A pickled `TrialFunctions`. Loading it here attributes an import error to the node.
        object_references: Maps the key of each shared value to its reference in Ray's object store.
    """
    # A local Ray instance blocks SIGTERM, and the subprocesses of a task would inherit that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    gpu_ids = tuple(map(str, ray.get_gpu_ids()))
    worker = Worker(ray.get_runtime_context().get_node_id(), socket.gethostname(), gpu_ids, os.getpid())
    tune.report({WORKER_KEY: worker})

    # Tune terminates an actor whose trial raises an exception, and a new actor takes seconds to start.
    try:
        functions = _load_functions(serialized_functions)
        worker_checks = functions.worker_checks
        if not _actor_state.is_device_checked:
            worker_checks.set_abort_callback(_abort_trial)
            worker_checks.check_device()
            _actor_state.is_device_checked = True
    except Exception:
        _report_message(FailureReport(TaskFailure.from_current_exception(), is_device_error=True))
        return
    try:
        _run_task(config[TASK_KEY], functions, object_references)
    except Exception as error:
        timed_out = isinstance(error, worker_checks.timeout_error_type)
        _report_message(FailureReport(TaskFailure.from_current_exception(timed_out=timed_out)))
        try:
            worker_checks.check_device()
        except Exception:
            # After errors such as an illegal memory access, only a new process can use the device.
            os._exit(1)


@cache
def _load_functions(serialized_functions: bytes) -> TrialFunctions:
    # The imports create a million long-lived objects, which the garbage collector would scan repeatedly.
    gc.disable()
    try:
        functions: TrialFunctions = pickle.loads(serialized_functions)
    finally:
        gc.freeze()
        gc.enable()
    return functions


def _run_task(payload: SerializedPayload, functions: TrialFunctions, object_references: dict[str, Any]) -> None:
    def fetch_shared_value(key: str) -> Any:
        if key not in _actor_state.shared_values:
            _actor_state.shared_values[key] = functions.deserializer(ray.get(object_references[key]))
        return _actor_state.shared_values[key]

    functions.worker_setup()
    functions.task_function(payload.pop_value(), fetch_shared_value, _report_message)


def _abort_trial(reason: str) -> None:
    _report_message(FailureReport(TaskFailure(reason, timed_out=True)))
    os._exit(1)


def _report_message(message: Any) -> None:
    tune.report({MESSAGE_KEY: SerializedPayload(message)})
