"""The latency of the commands, from the command line and from Python."""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from tests.benchmarks.tables import format_number, print_header, print_row
from tests.bundled_models import load_mnist

MEMORY_SAMPLING_INTERVAL_SECONDS = 1
TIMING_SCRIPT = """
import time, analysis, analysis.export, analysis.metrics.ranking, analysis.report
import sweep, sweep.api, sweep.scoring, sweep.status.snapshot
from sweep.console.output import suppress_output
start_time = time.perf_counter()
with suppress_output():
    {statement}
print(time.perf_counter() - start_time)
"""
TRAINING_CONFIG = """
data: {source: digits.npz}
models:
  model: {factory: sweep.nets:cw_mnist, train: {epochs: 1, data: {source: digits.npz}}}
"""


def _start_command(directory, arguments):
    command = [Path(sys.executable).with_name("advsweep"), *arguments]
    return subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _check_exit_status(process, expected_status):
    if process.wait() != expected_status:
        arguments = " ".join(process.args[1:])
        raise SystemExit(f"advsweep {arguments} exited with status {process.returncode}, expected {expected_status}")


def time_command(directory, *arguments, expected_status=0):
    """Run `advsweep` with `arguments` in `directory`, and return its wall time in seconds."""
    start_time = time.perf_counter()
    _check_exit_status(_start_command(directory, arguments), expected_status)
    return time.perf_counter() - start_time


def measure_command_memory(directory, *arguments):
    """Run `advsweep`, and return the peak proportional set size (PSS) of its process tree in bytes.

    Sampling slows the command down, so its time requires a separate run.
    """
    # Imported here, so that `--alone` does not require psutil.
    import psutil

    process = _start_command(directory, arguments)
    driver = psutil.Process(process.pid)
    peak_bytes = 0
    while process.poll() is None:
        time.sleep(MEMORY_SAMPLING_INTERVAL_SECONDS)
        with suppress(psutil.Error):
            process_tree = (driver, *driver.children(recursive=True))
            peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in process_tree))
    _check_exit_status(process, expected_status=0)
    return peak_bytes


def _time_statement(directory, statement):
    """Return the seconds that a Python statement takes in a new process, excluding imports."""
    command = [sys.executable, "-c", TIMING_SCRIPT.format(statement=statement)]
    process = subprocess.run(command, cwd=directory, capture_output=True, check=True)
    return float(process.stdout.split()[-1])


def _time_workloads(directory, size_multiplier):
    """Return the seconds of each workload from the command line and from Python, which use separate outputs."""
    images, labels = (np.concatenate([tensor.numpy()] * 3 * size_multiplier) for tensor in load_mnist(1000))
    np.savez(Path(directory, "digits.npz"), images=np.rint(255 * images).astype(np.uint8), labels=labels)
    Path(directory, "train.yaml").write_text(TRAINING_CONFIG)
    # These workloads depend only on the number of stored rows, so the attack is short.
    overrides = [f"data.count={100 * size_multiplier}", "attacks.0.steps=5"]
    victim_overrides = [*overrides, "victims=[mnist-madry-a]"]
    estimated_overrides = [overrides[0], "attacks.0.steps=64", "output=estimated"]
    time_command(directory, "run", *overrides, "output=cli")
    shutil.copytree(Path(directory, "cli"), Path(directory, "python"))
    workloads = {
        "Training one epoch on 3,000 images": (
            ["train", "train.yaml", "output=cli-models"],
            "sweep.train('train.yaml', ['output=python'])",
        ),
        "Resuming 900 finished rows": (
            ["run", *overrides, "output=cli"],
            f"sweep.run('transfer-kappa', {[*overrides, 'output=python']})",
        ),
        "Scoring those rows on a new victim": (
            ["run", *victim_overrides, "output=cli"],
            f"sweep.run('transfer-kappa', {[*victim_overrides, 'output=python']})",
        ),
        "A dry run of 900 other rows, with 64 steps each": (
            ["run", *estimated_overrides, "--dry-run"],
            f"sweep.dry_run('transfer-kappa', {estimated_overrides})",
        ),
        "The status of the stored rows": (["status", "cli"], "sweep.get_status('python')"),
        "Adding a victim without the config": (
            ["add-victims", "cli", "mnist-madry-b"],
            "sweep.add_victims('python', ['mnist-madry-b'])",
        ),
        "Ranking their cells": (["rank", "cli"], "analysis.metrics.ranking.rank_cells(analysis.load('python'))"),
        "Comparing two outputs": (
            ["compare", "cli", "python"],
            "analysis.compare_runs(analysis.load('cli'), analysis.load('python'))",
        ),
        "Writing their report": (["report", "cli"], "analysis.report.write_report(analysis.load('python'))"),
        "Exporting their images": (
            ["export", "cli", "cli-export"],
            "analysis.export.export(analysis.load('python'), 'python-export')",
        ),
    }
    return {
        workload: (time_command(directory, *arguments), _time_statement(directory, statement))
        for workload, (arguments, statement) in workloads.items()
    }


def benchmark_commands(_options):
    """Seconds from the command line, then from Python excluding imports."""
    print_header("Workload", "At this size", "At 10 times the size")
    with tempfile.TemporaryDirectory() as directory:
        print_row("`advsweep --help`", format_number(time_command(directory, "--help"), 2), "")
        print_row("`advsweep --version`", format_number(time_command(directory, "--version"), 2), "")
        error_seconds = time_command(directory, "run", "dta.count=3", expected_status=2)
        print_row("A misspelled config key", format_number(error_seconds, 2), "")
        small_timings = _time_workloads(tempfile.mkdtemp(dir=directory), size_multiplier=1)
        large_timings = _time_workloads(tempfile.mkdtemp(dir=directory), size_multiplier=10)
    for workload in small_timings:
        print_row(workload, _format_timings(small_timings[workload]), _format_timings(large_timings[workload]))


def _format_timings(timings):
    return " / ".join(format_number(seconds, 2) for seconds in timings)
