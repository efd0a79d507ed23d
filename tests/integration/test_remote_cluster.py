"""Trials and sweeps on a running Ray cluster that declares two GPUs and listens on loopback only."""

import json
import os
import time

import pytest

import analysis
from clusters.connection.local import start_local_ray
from clusters.connection.session import get_live_nodes, get_live_nodes_by_id
from clusters.errors import SchedulingTimeoutError
from clusters.messages import TaskBatch, WorkerChecks
from clusters.resources import NodeResources, TrialResources
from sweep.config.execution import ResourceSettings
from sweep.execution.executors import RayExecutor
from tests.integration.processes import DriverProcess


@pytest.fixture(scope="module")
def cluster_address():
    with start_local_ray(NodeResources(cpu_count=4, gpu_count=2, memory_bytes=0)):
        import ray

        yield ray.get_runtime_context().gcs_address


def run_tasks(task_function, tasks, resource_settings, message_callback):
    """Run `tasks` on the connected cluster, and return the resources that were allocated to each trial."""
    with RayExecutor(resource_settings, None) as executor:
        resources = executor.allocate_resources()
        executor.run_tasks(TaskBatch(task_function, tasks, {}, resources, message_callback))
    return resources


def start_sweep(project, cluster_address, override):
    variables = {name: os.environ[name] for name in ("RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")}
    arguments = ["run", project.save_config(), f"cluster.address={cluster_address}", override]
    return DriverProcess(project.directory, *arguments, **variables)


def start_worker_node(cluster_address):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    parameters = RayParams(
        gcs_address=cluster_address,
        node_ip_address="127.0.0.1",
        num_cpus=4,
        object_store_memory=10**8,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    return Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)


@pytest.mark.parametrize(("gpus", "trial_count"), [(None, 2), (0.5, 4)])
def test_each_trial_is_assigned_one_gpu(cluster_address, gpus, trial_count, tmp_path, monkeypatch):
    # The GPUs are only declared, so they would fail the start-up check.
    monkeypatch.setattr("sweep.execution.executors.check_worker_device", lambda resources: None)

    def report_visible_devices(task, fetch_shared_value, send_message):
        # A barrier, which ensures that all trials run concurrently.
        (tmp_path / str(task)).touch()
        deadline = time.monotonic() + 120
        while len(list(tmp_path.iterdir())) < trial_count and time.monotonic() < deadline:
            time.sleep(0.05)
        send_message({os.getpid(): os.environ["CUDA_VISIBLE_DEVICES"]})

    devices_by_process_id = {}
    resources = run_tasks(
        report_visible_devices,
        range(trial_count),
        ResourceSettings(gpus=gpus),
        lambda task, message: devices_by_process_id.update(message),
    )
    assert resources.concurrent_trial_count == trial_count
    assert sorted(devices_by_process_id.values()) == sorted(["0", "1"] * (trial_count // 2))


def test_impossible_request_is_rejected_before_any_output_is_written(cluster_address, project):
    driver = start_sweep(project, cluster_address, "resources.cpus=64")
    assert driver.process.wait(120) == 2, driver.read_log()
    assert "64 CPUs" in driver.read_log()
    assert "cluster.trials" in driver.read_log()
    assert not project.output.exists()


def test_sweep_connects_by_address_and_does_not_record_the_token(cluster_address, project):
    driver = start_sweep(project, cluster_address, "resources.gpus=0")
    assert driver.process.wait(120) == 0, driver.read_log()
    results = analysis.load(project.output)
    assert len(results.examples) == 20
    assert os.environ["RAY_AUTH_TOKEN"] not in json.dumps(results.manifest) + driver.read_log()


def test_node_that_joins_during_a_run_receives_trials(cluster_address):
    import ray

    worker_nodes = []
    node_ids = set()

    def generate_tasks():
        deadline = time.monotonic() + 90
        while len(node_ids) < 2 and time.monotonic() < deadline:
            yield None

    def report_node_id(task, fetch_shared_value, send_message):
        time.sleep(0.2)
        send_message(ray.get_runtime_context().get_node_id())

    def record_node_id(task, node_id):
        node_ids.add(node_id)
        if not worker_nodes:
            worker_nodes.append(start_worker_node(cluster_address))

    try:
        run_tasks(report_node_id, generate_tasks(), ResourceSettings(cpus=4, gpus=0), record_node_id)
        assert len(node_ids) == len(get_live_nodes()) == 2
    finally:
        for node in worker_nodes:
            node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


def test_removal_of_an_excluded_node_does_not_stall_the_other_node(cluster_address, caplog):
    import ray

    from clusters.tune.runner import run_trials

    faulty_node = start_worker_node(cluster_address)
    faulty_node_id = faulty_node.node_id
    tasks = []
    messages = []

    def check_device():
        if ray.get_runtime_context().get_node_id() == faulty_node_id:
            raise RuntimeError("the NVIDIA driver is too old")

    def generate_tasks():
        """Yield tasks until 20 have started after the removal, which is longer than the driver's poll interval."""
        deadline = time.monotonic() + 120
        remaining_count = 20
        while remaining_count and time.monotonic() < deadline:
            if "start-up check" in caplog.text and remaining_count == 20:
                faulty_node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
                remaining_count -= 1
            elif remaining_count < 20 and faulty_node_id not in get_live_nodes_by_id():
                remaining_count -= 1
            tasks.append(len(tasks))
            yield tasks[-1]
        assert not remaining_count

    def send_task(task, fetch_shared_value, send_message):
        time.sleep(0.1)
        send_message(task)

    resources = TrialResources(cpus=4, gpus=0, concurrent_trial_count=2)
    task_batch = TaskBatch(send_task, generate_tasks(), {}, resources, lambda _, message: messages.append(message))
    try:
        run_trials(
            task_batch, WorkerChecks(check_device, TimeoutError, id), scheduling_timeout_seconds=60, is_elastic=True
        )
    finally:
        faulty_node.kill_all_processes(check_alive=False, wait=True)
    assert sorted(messages) == tasks


def test_unschedulable_trial_is_logged_and_then_times_out(cluster_address, monkeypatch, caplog):
    from clusters.tune.runner import run_trials

    monkeypatch.setattr("clusters.tune.stall_monitor._WARNING_INTERVAL_SECONDS", 0.5)
    resources = TrialResources(cpus=64, gpus=0, concurrent_trial_count=1)
    task_batch = TaskBatch(print, [1], {}, resources, print)
    with pytest.raises(SchedulingTimeoutError, match=r"no node provides resources\.cpus=64"):
        run_trials(task_batch, WorkerChecks(bool, TimeoutError, id), scheduling_timeout_seconds=3, is_elastic=True)
    assert "no node provides resources.cpus=64" in caplog.text
