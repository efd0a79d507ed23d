"""One test for each private name and patch in clusters/ray_compatibility.py.

`stop_trial` is covered by test_worker_faults.py, and `continue_trial` by test_remote_cluster.py.

Ray is imported inside fixtures and tests, because collection would otherwise import it in every test process.
"""

import logging
import signal
import subprocess
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest

from clusters.connection.local import start_local_ray
from clusters.messages import TaskBatch, WorkerChecks
from clusters.ray_compatibility import (
    RAY_COMMAND,
    disable_api_server,
    disable_graceful_shutdown,
    preserve_termination_handler,
    resolve_cluster_address,
    silence_upload_logs,
)
from clusters.resources import NodeResources, TrialResources
from tests.integration.processes import wait_until

TASK_COUNT = 10


@pytest.fixture(scope="module")
def ray():
    """The `ray` module, imported before a local instance sets the environment variables that Ray reads on import."""
    import ray

    with start_local_ray(NodeResources(cpu_count=1, gpu_count=0, memory_bytes=1000 * 2**20), limit_memory=True):
        yield ray


def run_echo_tasks(message_callback):
    from clusters.tune.runner import run_trials

    def send_task(task, fetch_shared_value, send_message):
        send_message(task)

    resources = TrialResources(cpus=1, gpus=0, concurrent_trial_count=1)
    task_batch = TaskBatch(send_task, range(TASK_COUNT), {}, resources, message_callback)
    run_trials(task_batch, WorkerChecks(bool, TimeoutError, id), scheduling_timeout_seconds=120, is_elastic=False)


@pytest.fixture(scope="module")
def completed_experiment(ray):
    """Run a Tune experiment, and return its messages, its log records and its trial count at each step."""
    from ray.tune.execution import tune_controller

    messages = []
    trial_counts = []
    log_handler = BufferingHandler(capacity=10_000)

    def record_trial_count(self, iteration, trials, **info):
        trial_counts.append(len(trials))

    def record_message_and_log_error(task, message):
        messages.append(message)
        tune_controller.logger.error("an error of Tune")

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("clusters.tune.callback.ResultCallback.on_step_begin", record_trial_count)
        for logger_name in ("ray", "ray.tune"):
            monkeypatch.setattr(logging.getLogger(logger_name), "handlers", [log_handler])
        run_echo_tasks(record_message_and_log_error)
    return SimpleNamespace(messages=messages, log_records=log_handler.buffer, trial_counts=trial_counts)


def test_api_server_is_not_started(ray):
    assert ray._private.ray_constants.PROCESS_TYPE_DASHBOARD not in ray._private.worker._global_node.all_processes


def test_api_server_patch_fails_if_its_target_is_missing(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(AttributeError, match="start_api_server"), disable_api_server():
        pass


def test_monitors_are_not_started(ray):
    processes = ray._private.worker._global_node.all_processes
    assert ray._private.ray_constants.PROCESS_TYPE_MONITOR not in processes
    assert ray._private.ray_constants.PROCESS_TYPE_LOG_MONITOR not in processes


def test_agent_is_minimal(ray):
    (raylet,) = ray._private.worker._global_node.all_processes[ray._private.ray_constants.PROCESS_TYPE_RAYLET]
    (agent_option,) = [option for option in raylet.process.args if option.startswith("--dashboard_agent_command=")]
    assert "--minimal" in agent_option.split()


def test_node_has_the_loopback_address(ray):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]


def test_error_listener_is_not_running(ray):
    assert not ray._private.worker.global_worker.listener_thread.is_alive()


def test_termination_handler_is_preserved(ray):
    expected_handler = signal.getsignal(signal.SIGTERM)
    with preserve_termination_handler():
        ray._private.worker._global_node._register_shutdown_hooks()
    assert signal.getsignal(signal.SIGTERM) is expected_handler


def test_shutdown_sends_no_termination_signal(ray):
    graceful_flags = []
    node = SimpleNamespace(
        all_processes={"raylet": None},
        _kill_process_type=lambda name, **options: graceful_flags.append(options["allow_graceful"]),
    )
    with disable_graceful_shutdown():
        ray._private.node.Node.kill_all_processes(node, allow_graceful=True)
    assert set(graceful_flags) == {False}


def test_node_options_limit_the_worker_memory(ray):
    assert ray.cluster_resources()["memory"] == 800 * 2**20


def test_automatic_address_is_resolved(ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "localhost:1234")
    assert resolve_cluster_address("auto") == "127.0.0.1:1234"


def test_finished_trials_are_removed(completed_experiment):
    assert completed_experiment.messages == list(range(TASK_COUNT))
    assert max(completed_experiment.trial_counts) <= 3


def test_tune_log_records_are_discarded(completed_experiment):
    assert completed_experiment.log_records == []


def test_actors_are_killed_after_an_interrupt(ray):
    def raise_interrupt(task, message):
        raise KeyboardInterrupt

    # The traceback references Tune's controller, so garbage collection cannot release the actor.
    with pytest.raises(KeyboardInterrupt) as exception_info:
        run_echo_tasks(raise_interrupt)
    assert wait_until(lambda: ray.available_resources().get("CPU") == 1, timeout_seconds=20), exception_info


def test_upload_loggers_are_disabled():
    from ray._private.runtime_env import packaging
    from ray.dashboard.modules import dashboard_sdk

    with silence_upload_logs():
        assert dashboard_sdk.logger.disabled
        assert packaging.default_logger.disabled


def test_ray_command_runs_the_installed_version(ray):
    process = subprocess.run([*RAY_COMMAND, "--version"], capture_output=True, text=True, check=True)
    assert ray.__version__ in process.stdout
