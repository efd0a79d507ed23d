"""The status of running, finished, failed, interrupted and resumed sweeps."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

import sweep
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.run_log import read_run_records
from clusters.messages import TaskFailure
from sweep.cli import main
from sweep.execution import sweep_driver, training_driver
from sweep.storage.run_log import RunLog
from sweep.workers.attack_task import run_attack_task
from tests.sweep.training.conftest import training_project as training_project

pytestmark = pytest.mark.usefixtures("skip_figures")

FAILING_ATTACK_SOURCE = """
def attack(model, images, labels, targets, epsilon=0.1, token="none"):
    if epsilon > 0.15:
        raise ValueError(f"rejected {token}")
    return images
"""


def print_status(output, *arguments):
    return CliRunner().invoke(main, ["status", str(output), *arguments], catch_exceptions=False)


def interrupt_run(project, monkeypatch, completed_shard_count):
    """Run `project` in shards of 4 rows, and return its status at the time of the interruption."""
    statuses = []

    def run_task(task, *arguments):
        if task.task_id == completed_shard_count:
            statuses.append(sweep.get_status(project.output))
            raise KeyboardInterrupt
        run_attack_task(task, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sweep_driver, "run_attack_task", run_task)
        patch.setattr("sweep.storage.writer._MAX_FLUSH_INTERVAL_SECONDS", 0)
        assert project.run("resources.shard_size=4").exit_code == 130
    return statuses[0]


def edit_run_record(project, **changes):
    (path,) = (project.output / "log/runs").iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_finished_sweep(completed_project):
    stored_files = completed_project.read_output_files()
    status = sweep.get_status(completed_project.output)
    assert (status.state, status.row_count, status.missing_row_count, status.remaining_seconds) == (
        "finished",
        40,
        0,
        0,
    )
    assert status.cells["row_count"].tolist() == status.cells["planned_row_count"].tolist() == [10] * 4
    (device,) = status.devices.to_dict("records")
    assert (device["device"], device["shard_count"], device["row_count"], device["gpu_hours"]) == ("cpu", 7, 40, 0)
    assert 10 * status.cells["seconds_per_row"].sum() == pytest.approx(device["trial_seconds"])
    assert 0 < status.rows_per_second <= 1.01 * 40 / device["trial_seconds"]
    assert "Rows: 40 of 40 (100%)" in print_status(completed_project.output).stdout
    assert completed_project.read_output_files() == stored_files


def test_running_interrupted_and_resumed_sweep(project, monkeypatch):
    status = interrupt_run(project, monkeypatch, completed_shard_count=2)
    assert (status.state, status.activity, status.row_count, status.missing_row_count) == (
        "running",
        "attacking",
        8,
        12,
    )

    status = sweep.get_status(project.output)
    assert (status.state, status.cells["row_count"].tolist()) == ("interrupted", [4, 4])
    assert status.remaining_seconds == pytest.approx(12 / status.rows_per_second)
    assert "Rerun the command to resume" in print_status(project.output).stdout

    assert project.run().exit_code == 0
    status = sweep.get_status(project.output)
    assert (status.state, status.devices["row_count"].tolist()) == ("finished", [20])


def test_cells_without_rows_are_described(project, monkeypatch):
    status = interrupt_run(project, monkeypatch, completed_shard_count=0)
    assert ["kappa 0.2" in title for title in status.cells["title"]] == [False, True]
    assert (status.rows_per_second, status.remaining_seconds) == (None, None)
    assert "Time left: unknown" in print_status(project.output).stdout


def test_time_left_before_the_first_shard_follows_the_reported_steps(project, monkeypatch):
    interrupt_run(project, monkeypatch, completed_shard_count=0)
    current_time = time.time()
    progress = {"first_report_time": current_time - 100, "first_report_fraction": 0.1, "completed_fraction": 0.2}
    edit_run_record(project, state="running", update_time=current_time, **progress)
    assert sweep.get_status(project.output).remaining_seconds == pytest.approx(800, rel=0.05)


def test_killed_driver_is_detected(project, monkeypatch):
    interrupt_run(project, monkeypatch, completed_shard_count=1)
    with subprocess.Popen([sys.executable, "-c", ""]) as exited_process:
        pass
    edit_run_record(project, state="running", process_id=exited_process.pid)
    assert sweep.get_status(project.output).state == "interrupted"
    edit_run_record(project, host="another-host")
    assert sweep.get_status(project.output).state == "running"
    edit_run_record(project, update_time=time.time() - 600)
    assert sweep.get_status(project.output).state == "interrupted"


@pytest.mark.parametrize(
    ("token", "expected_message"), [("public", "ValueError: rejected public"), ("${oc.env:TOKEN}", "ValueError")]
)
def test_failures_are_reported_without_secrets(project, monkeypatch, token, expected_message):
    monkeypatch.setenv("TOKEN", "s3cret")
    (project.directory / "failing.py").write_text(FAILING_ATTACK_SOURCE)
    project.config["attacks"] = [{"name": "failing.py:attack", "epsilon": [0.1, 0.2], "token": token}]
    assert project.run().exit_code == 1
    status = sweep.get_status(project.output)
    assert (status.state, status.cells["row_count"].tolist()) == ("failed", [10, 0])
    assert status.failures == {expected_message: [status.cells["title"][1]]}
    assert expected_message in print_status(project.output).stdout
    assert not any(b"s3cret" in content for content in project.read_output_files().values())


@pytest.mark.parametrize(
    ("omits_messages", "summary", "expected_message"),
    [
        (False, "OSError: hf_0123456789 has expired", "OSError: *** has expired"),
        (False, "OSError: s3://name:s3cret@bucket/a", "OSError: s3://***@bucket/a"),
        (False, "OSError: 403 for /a.pt?Signature=s3cret&b=1 twice", "OSError: 403 for /a.pt?*** twice"),
        (False, "ValueError: Is it set? size=3", "ValueError: Is it set? size=3"),
        (True, "s3cret caused a ValueError", "an error"),
        (True, "torch.OutOfMemoryError: s3cret", "torch.OutOfMemoryError"),
        (True, TaskFailure("", worker_crashed=True).summary, "a worker or its node crashed"),
    ],
)
def test_log_omits_credentials(tmp_path, monkeypatch, omits_messages, summary, expected_message):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    run_log = RunLog(OutputDirectory(tmp_path))
    run_log.omits_messages = omits_messages
    run_log.start_activity("scoring")
    run_log.record_failure(summary, [None])
    run_log.close(None)
    (run,) = read_run_records(OutputDirectory(tmp_path))
    assert [failure.message for failure in run.failures] == [expected_message]


def test_training_precedes_the_manifest(training_project, monkeypatch):
    statuses = []

    def interrupt_training(*arguments):
        statuses.append(sweep.get_status(training_project.output))
        raise KeyboardInterrupt

    monkeypatch.setattr(training_driver, "run_training_task", interrupt_training)
    assert training_project.run().exit_code == 130
    assert (statuses[0].state, statuses[0].activity) == ("running", "training")
    assert "State: interrupted" in print_status(training_project.output).stdout


def test_output_without_a_log(project, monkeypatch):
    interrupt_run(project, monkeypatch, completed_shard_count=1)
    shutil.rmtree(project.output / "log")
    status = sweep.get_status(project.output)
    assert (status.state, status.missing_row_count, status.rows_per_second) == ("incomplete", 16, None)
    assert status.devices["device"].tolist() == ["cpu"]


def test_format_1_output():
    stdout = print_status(Path(__file__).parents[2] / "analysis/format-1").stdout
    assert "State: finished\nRows: 212 of 212 (100%)\nThroughput: unknown" in stdout


def test_damaged_log_is_skipped(completed_project):
    for path in (completed_project.output / "log").glob("*/*"):
        path.write_bytes(b"damaged")
    status = sweep.get_status(completed_project.output)
    assert (status.state, status.row_count, status.rows_per_second) == ("finished", 40, None)


def test_directory_without_results_is_rejected(tmp_path):
    result = print_status(tmp_path)
    assert result.exit_code == 2
    assert "contains no advsweep results" in result.stderr


def test_status_imports_neither_torch_nor_ray(reference_run):
    output = str(reference_run[0].output)
    source = f"import sys, sweep, sweep.status.output; sweep.get_status({output!r}); print(*sys.modules)"
    module_names = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout
    assert {"torch", "ray", "matplotlib"}.isdisjoint(module_names.split())
