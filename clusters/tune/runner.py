"""Run a task batch as one Ray Tune experiment."""

import tempfile
from typing import Any

import cloudpickle
import ray
from ray import tune
from ray.exceptions import RayError

from clusters.environment import override_environment
from clusters.errors import DriverAbort
from clusters.messages import TaskBatch, WorkerChecks
from clusters.ray_compatibility import silence_tune_logs
from clusters.tune.callback import ResultCallback
from clusters.tune.scheduler import NewestFirstScheduler
from clusters.tune.searcher import TaskSearcher
from clusters.tune.stall_monitor import StallMonitor
from clusters.tune.supervisor import TrialSupervisor
from clusters.tune.trainable import TrialFunctions, run_trial

_TUNE_ENVIRONMENT = {
    # The loggers would copy every result to disk. Snapshots are never restored, because resuming uses stored rows.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    # Tune's SIGINT handler would make `fit` return normally after Ctrl-C.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # The new output engine prints a banner at every verbosity.
    "RAY_AIR_NEW_OUTPUT": "0",
    # `TrialSupervisor` limits the concurrency. With Tune's default limit, workers would start one at a time.
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",
    # With buffered results, a trial would run its task before the driver has admitted its worker.
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}


def run_trials(
    task_batch: TaskBatch, worker_checks: WorkerChecks, *, scheduling_timeout_seconds: float, is_elastic: bool
) -> None:
    """Run each task as a trial on the connected Ray instance.

    A task that fails runs again on another worker if it has sent no result, and its last failure is reported with a
    `TaskFailure` message. After a worker crash the function can return before all tasks have started, so the caller
    must determine which are complete. Exceptions from the batch's task iterator and callbacks stop the trials and
    propagate.

    Args:
        task_batch: The tasks, their resources and the driver's callbacks.
        worker_checks: The device check and the timeout of each worker.
        scheduling_timeout_seconds: The maximum time during which no trial is running.
        is_elastic: Whether the number of concurrent trials changes as nodes join and leave.

    Raises:
        SchedulingTimeoutError: No trial was running for `scheduling_timeout_seconds`.
        UnusableWorkersError: Every worker failed its start-up check.
    """
    supervisor = TrialSupervisor(task_batch, is_elastic)
    searcher = TaskSearcher(supervisor)
    scheduler = NewestFirstScheduler(supervisor)
    stall_monitor = StallMonitor(task_batch.resources, scheduling_timeout_seconds)
    callback = ResultCallback(supervisor, stall_monitor, task_batch.poll_callback)
    trainable = _create_trainable(task_batch, worker_checks)
    with tempfile.TemporaryDirectory() as storage_path, override_environment(_TUNE_ENVIRONMENT), silence_tune_logs():
        tune_config = tune.TuneConfig(search_alg=searcher, scheduler=scheduler, num_samples=-1, reuse_actors=True)
        run_config = tune.RunConfig(name="trials", storage_path=storage_path, callbacks=[callback], verbose=0)
        try:
            tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()
        except DriverAbort as abort:
            raise abort.error from None
        except (RayError, tune.TuneError) as error:
            # Some crashes, such as a kill by Ray's memory monitor, abort the whole experiment.
            if not supervisor.abort_trials(error):
                raise
        finally:
            scheduler.release_actors()


def _create_trainable(task_batch: TaskBatch, worker_checks: WorkerChecks) -> Any:
    # `with_parameters` fetches every value for every trial, so it receives references, which workers resolve lazily.
    object_references = {key: ray.put(value) for key, value in task_batch.shared_values.items()}
    functions = TrialFunctions(
        task_batch.task_function, task_batch.worker_setup, task_batch.deserializer, worker_checks
    )
    trainable = tune.with_parameters(
        run_trial, serialized_functions=cloudpickle.dumps(functions), object_references=object_references
    )
    return tune.with_resources(trainable, {"cpu": task_batch.resources.cpus, "gpu": task_batch.resources.gpus})
