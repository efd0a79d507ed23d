"""Trials on two workers of which one is faulty, and models that hang. The tests share one Ray instance."""

import os
import socket
import time
from collections import Counter
from contextlib import suppress

import pytest
from torch import nn

import sweep
from clusters.connection.local import start_local_ray
from clusters.errors import UnusableWorkersError
from clusters.messages import TaskBatch, TaskFailure, WorkerChecks
from clusters.resources import NodeResources, TrialResources
from sweep.execution.retry_policy import RetryPolicy
from tests.linear_models import create_linear_model

TASK_COUNT = 8


@pytest.fixture(scope="module", autouse=True)
def shared_ray():
    """Ray declares two GPUs that need not exist."""
    with start_local_ray(NodeResources(cpu_count=2, gpu_count=2, memory_bytes=2**33), limit_memory=True):
        yield


def run_on_two_gpus(task_function, check_device=bool, tasks=range(TASK_COUNT)):
    """Run `tasks`, and return all messages that the driver receives."""
    from clusters.tune.runner import run_trials

    messages = []
    resources = TrialResources(cpus=1, gpus=1, concurrent_trial_count=2)
    task_batch = TaskBatch(task_function, tasks, {}, resources, lambda _, message: messages.append(message))
    run_trials(
        task_batch, WorkerChecks(check_device, TimeoutError, id), scheduling_timeout_seconds=120, is_elastic=True
    )
    return messages


def test_sweep_with_one_faulty_worker_of_two_stores_every_row_in_one_round(project, monkeypatch, capsys):
    driver_process_id = os.getpid()
    marker_path = project.directory / "faulty_process_id"

    class FaultyWorkerModel(nn.Sequential):
        def forward(self, images):
            if os.getpid() != driver_process_id:
                with suppress(FileExistsError):
                    marker_path.symlink_to(str(os.getpid()))
                if str(marker_path.readlink()) == str(os.getpid()):
                    raise RuntimeError("uncorrectable ECC error")
            return super().forward(images)

    monkeypatch.setattr(RetryPolicy, "is_exhausted", property(lambda policy: policy.completed_round_count > 0))
    overrides = ["resources.gpus=0", "resources.shard_size=2", "attacks.0.steps=20"]
    results = sweep.run(project.save_config(), overrides, models={"linear": FaultyWorkerModel(*create_linear_model())})
    assert len(results.examples) == results.examples["example_id"].nunique() == 20
    assert f"node {socket.gethostname()} (process {marker_path.readlink()})" in capsys.readouterr().out


def test_gpu_that_breaks_during_a_task_is_excluded_when_its_next_worker_starts(tmp_path, caplog):
    """The failed check after the task terminates the process, and the check of its replacement excludes the GPU."""
    broken_path = tmp_path / "broken"
    tasks = []

    def check_device():
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0" and broken_path.exists():
            raise RuntimeError("uncorrectable ECC error")

    def run_task(task, fetch_shared_value, send_message):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
            broken_path.touch()
            check_device()
        time.sleep(0.1)
        send_message(task)

    def generate_tasks():
        deadline = time.monotonic() + 120
        while "start-up check" not in caplog.text and time.monotonic() < deadline:
            tasks.append(len(tasks))
            yield tasks[-1]

    assert Counter(run_on_two_gpus(run_task, check_device, generate_tasks())) == Counter(tasks)
    assert f"Excluding node {socket.gethostname()} (GPU 0), which failed its start-up check" in caplog.text


def test_task_that_fails_everywhere_is_reported_once_and_excludes_no_worker(caplog):
    def run_task(task, fetch_shared_value, send_message):
        if task % 2:
            raise ValueError(task)
        send_message(task)

    messages = run_on_two_gpus(run_task)
    outcomes = [message.summary if isinstance(message, TaskFailure) else message for message in messages]
    assert Counter(outcomes) == Counter(f"ValueError: {task}" if task % 2 else task for task in range(TASK_COUNT))
    assert not caplog.messages


def test_error_names_the_node_if_no_worker_passes_the_device_check():
    def check_device():
        raise RuntimeError("the NVIDIA driver is too old")

    with pytest.raises(UnusableWorkersError, match=rf"(?s)node {socket.gethostname()} \(GPU \d\).*driver is too old"):
        run_on_two_gpus(print, check_device)


def test_model_that_blocks_in_a_worker_is_stopped_and_reported(project, monkeypatch):
    driver_process_id = os.getpid()

    class BlockingModel(nn.Sequential):
        def forward(self, images):
            if os.getpid() != driver_process_id:
                time.sleep(1e6)
            return super().forward(images)

    monkeypatch.setattr("sweep.execution.retry_policy._MAX_IDLE_ROUND_COUNT", 1)
    models = {"linear": {"factory": BlockingModel(*create_linear_model()), "timeout": 2}}
    with pytest.raises(sweep.IncompleteError, match=r"did not return within 2 s.*test_worker_faults\.py.*timeout"):
        sweep.run(project.save_config(), ["resources.gpus=0"], models=models)
