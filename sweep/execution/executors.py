"""Executors for tasks: Ray Tune, which is the default, and the driver process."""

import sys
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from attacks.core.errors import InputError
from attacks.core.random_state import preserve_random_state
from attacks.models.timeout import ModelTimeoutError, set_unresponsive_callback
from clusters.connection.local import start_local_ray
from clusters.connection.remote import connect_to_cluster
from clusters.connection.session import get_live_nodes
from clusters.errors import ClusterError, SchedulingTimeoutError, UnusableWorkersError
from clusters.in_process import run_in_process
from clusters.messages import TaskBatch, WorkerChecks
from clusters.resources import TrialResources, allocate_trial_resources
from sweep.config.execution import ClusterSettings, ExecutionSettings, ResourceSettings
from sweep.execution.errors import IncompleteError
from sweep.workers.device import check_worker_device, get_local_resources

# The memory of a worker that has imported torch and Ray but has loaded no model.
_WORKER_BASE_BYTES = 700 * 2**20


class Executor(ExitStack, ABC):
    """Allocates resources to trials and runs them. Closing it releases whatever it started.

    Attributes:
        allows_animation: Whether a progress bar may redraw the terminal while tasks run.
    """

    allows_animation = True

    @abstractmethod
    def allocate_resources(self, model_bytes: int = 0, *, connect: bool = True) -> TrialResources:
        """Return the resources of each trial.

        Args:
            model_bytes: The memory that a trial needs for its models and activations.
            connect: Whether to connect to a cluster. If False, the local machine represents it.

        Raises:
            InputError: No node provides the requested resources, or the connection failed.
        """

    @abstractmethod
    def run_tasks(self, task_batch: TaskBatch) -> None:
        """Run every task of `task_batch`. A task that fails is reported with a `TaskFailure` message.

        Raises:
            IncompleteError: No trial could start within the scheduling timeout, or no worker is usable.
        """


class InProcessExecutor(Executor):
    """Runs one trial at a time in the caller's process, and restores its thread count and random state."""

    # An animated progress bar would overwrite the prompt of a debugger that stops inside a task.
    allows_animation = False

    def __init__(self, resource_settings: ResourceSettings) -> None:
        super().__init__()
        self._resource_settings = resource_settings

    def allocate_resources(self, model_bytes: int = 0, *, connect: bool = True) -> TrialResources:
        local_node = get_local_resources()
        cpus = self._resource_settings.cpus or min(torch.get_num_threads(), local_node.cpu_count)
        memory_bytes = _WORKER_BASE_BYTES + model_bytes
        try:
            resources = allocate_trial_resources([local_node], cpus, self._resource_settings.gpus, memory_bytes)
        except ClusterError as error:
            raise InputError(str(error)) from None
        return replace(resources, concurrent_trial_count=1)

    def run_tasks(self, task_batch: TaskBatch) -> None:
        thread_count = torch.get_num_threads()
        try:
            with preserve_random_state(torch.device("cuda" if task_batch.resources.gpus else "cpu")):
                run_in_process(task_batch)
        finally:
            torch.set_num_threads(thread_count)


class RayExecutor(Executor):
    """Starts a local Ray instance or connects to a cluster, when the first trial needs it.

    Args:
        resource_settings: The request of each trial.
        cluster_settings: The cluster. If None, a Ray instance that the caller has initialized counts as a cluster.
    """

    def __init__(self, resource_settings: ResourceSettings, cluster_settings: ClusterSettings | None) -> None:
        super().__init__()
        self._resource_settings = resource_settings
        is_ray_initialized = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._uses_cluster = cluster_settings is not None or is_ray_initialized
        self._cluster_settings = cluster_settings or ClusterSettings(address="auto")
        self._is_connected = False

    def allocate_resources(self, model_bytes: int = 0, *, connect: bool = True) -> TrialResources:
        try:
            if not self._uses_cluster:
                nodes = [get_local_resources()]
                expected_trial_count = None
            elif connect:
                self._connect()
                nodes = get_live_nodes()
                expected_trial_count = self._cluster_settings.trials or 0
            else:
                nodes = [get_local_resources()]
                expected_trial_count = self._cluster_settings.trials or 1
            return allocate_trial_resources(
                nodes,
                self._resource_settings.cpus,
                self._resource_settings.gpus,
                _WORKER_BASE_BYTES + model_bytes,
                expected_trial_count,
            )
        except ClusterError as error:
            message = str(error)
            if self._uses_cluster and self._is_connected:
                message += ". If more nodes will join, set cluster.trials"
            raise InputError(message) from None

    def run_tasks(self, task_batch: TaskBatch) -> None:
        self._connect()
        # This module imports Ray, which reads the environment variables that `_connect` sets.
        from clusters.tune.runner import run_trials

        worker_checks = WorkerChecks(
            check_device=partial(check_worker_device, task_batch.resources),
            timeout_error_type=ModelTimeoutError,
            set_abort_callback=set_unresponsive_callback,
        )
        try:
            run_trials(
                task_batch,
                worker_checks,
                scheduling_timeout_seconds=self._cluster_settings.wait,
                is_elastic=self._uses_cluster,
            )
        except (SchedulingTimeoutError, UnusableWorkersError) as error:
            raise IncompleteError(str(error)) from None

    def _connect(self) -> None:
        if self._is_connected:
            return
        if self._uses_cluster:
            self.enter_context(connect_to_cluster(self._cluster_settings.address))
        else:
            self.enter_context(start_local_ray(get_local_resources()))
        self._is_connected = True


def create_executor(settings: ExecutionSettings) -> Executor:
    """Return the executor that `settings` selects. It starts nothing.

    Raises:
        InputError: The sweep runs locally, and this machine does not provide the requested resources.
    """
    executor: Executor
    if settings.is_in_process:
        executor = InProcessExecutor(settings.resources)
    else:
        executor = RayExecutor(settings.resources, settings.cluster)
    executor.allocate_resources(connect=False)
    return executor
