"""The installed `advsweep` command, in a subprocess."""

import ipaddress
import json
import random
import re
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

import analysis
from tests.integration.processes import DriverProcess, find_running_processes

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def default_sweep(tmp_path_factory):
    """Run the default sweep from a wheel, in a directory whose modules have the names of advsweep's packages."""
    installation_directory = tmp_path_factory.mktemp("installation")
    wheel_directory = tmp_path_factory.mktemp("wheel")
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", wheel_directory]
    subprocess.run(build_command, cwd=REPOSITORY_ROOT, check=True)
    with zipfile.ZipFile(next(wheel_directory.glob("*.whl"))) as wheel:
        wheel.extractall(installation_directory)

    home_directory = tmp_path_factory.mktemp("home")
    (home_directory / "analysis").mkdir()
    for name in ("attacks.py", "sweep.py", "analysis/__init__.py"):
        (home_directory / name).write_text("raise SystemExit('imported a module from the working directory')")

    arguments = ["run", "data.count=12", "attacks.0.kappa=[0,40]"]
    driver = DriverProcess(home_directory, *arguments, PYTHONPATH=str(installation_directory), HOME=str(home_directory))
    driver.monitor()
    assert driver.process.returncode == 0, driver.read_log()
    running_processes = find_running_processes(driver.descendants)
    return SimpleNamespace(driver=driver, home_directory=home_directory, running_processes=running_processes)


def test_default_sweep_transfers_at_high_kappa(default_sweep):
    results = analysis.load(default_sweep.home_directory / "runs" / "transfer-kappa")
    rates = results.rates().set_index(["victim", "kappa"])["hit_target_rate"]
    assert rates["mnist-cw-a"].tolist() == [1, 1]
    assert rates["mnist-cw-b", 0] < 0.3
    assert rates["mnist-cw-b", 40] > 0.7


def test_sweep_prints_no_ray_output_or_warnings(default_sweep):
    log = default_sweep.driver.read_log()
    assert not re.search(r"ray|trial _|warn|tune", log.lower()), log


def test_sweep_uses_only_loopback_addresses(default_sweep):
    addresses = default_sweep.driver.socket_addresses
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses


def test_sweep_leaves_no_ray_processes_or_files(default_sweep):
    assert not default_sweep.running_processes
    assert not (default_sweep.home_directory / ".ray").exists()
    assert not (default_sweep.home_directory / "ray_results").exists()


def terminate_all_processes(driver_process):
    """Send SIGTERM to the driver and then to every process, as `timeout` does for a group and Slurm for a cgroup."""
    processes = [driver_process, *driver_process.children(recursive=True)]
    for process in (driver_process, *reversed(processes)):
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def interrupt_sweep(project, stop_function, delay_seconds):
    """Start a sweep, call `stop_function` on it `delay_seconds` after it stores a new file, and return the driver."""
    existing_paths = set(project.output.glob("images/part-*"))
    driver = DriverProcess(project.directory, "run", project.save_config())
    driver.monitor(stop_condition=lambda: set(project.output.glob("images/part-*")) - existing_paths)
    time.sleep(delay_seconds)
    stop_function(driver.process)
    driver.process.wait(30)
    assert not find_running_processes(driver.descendants, timeout_seconds=30)
    return driver


def read_example_ids(project):
    return set(analysis.load(project.output).examples["example_id"])


def test_terminated_and_killed_sweep_resumes_without_missing_or_duplicate_rows(project):
    project.config["attacks"] = [{"name": "minnorm", "kappa": [0, 0.1, 0.2, 0.3], "steps": 300}]
    project.config["resources"] = {"shard_size": 2}
    generator = random.Random(0)

    driver = interrupt_sweep(project, terminate_all_processes, generator.uniform(0, 0.3))
    assert driver.process.returncode == 130, driver.read_log()
    assert "resume" in driver.read_log()
    ids_after_termination = read_example_ids(project)

    interrupt_sweep(project, psutil.Process.kill, generator.uniform(0, 0.3))
    ids_after_kill = read_example_ids(project)
    assert ids_after_termination <= ids_after_kill
    assert 0 < len(ids_after_kill) < 40

    result = project.run("resources.shard_size=20", "executor=in_process")
    assert f"{40 - len(ids_after_kill)} to attack" in result.stdout
    results = analysis.load(project.output)
    assert results.examples.groupby("cell_id").size().tolist() == [10] * 4
    assert ids_after_kill < set(results.verdicts["example_id"])
    assert len(results.verdicts) == 40
    assert len(pd.read_parquet(project.output / "images")) == 40


def test_cli_and_analysis_import_neither_torch_nor_ray():
    source = "import sys, json, sweep.cli, analysis, analysis.figures; print(json.dumps(list(sys.modules)))"
    module_names = json.loads(subprocess.run([sys.executable, "-c", source], capture_output=True, check=True).stdout)
    assert not {"torch", "ray"} & set(module_names)


def test_launch_script_runs_the_command_line():
    command = [sys.executable, REPOSITORY_ROOT / "launch.py", "--help"]
    assert "submit" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
