"""Framework overhead: scaling with workers and trials, and the time to resume. Each sweep runs in its own process."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MINIMAL_MODEL_SOURCE = """
from torch import nn

def build_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
"""


def record_task_times(run_task, times_path):
    """Wrap `run_task` so that each call appends its start time, end time and CPU seconds to `times_path`."""

    def run_timed_task(*arguments):
        start_time = time.time()
        start_cpu_time = time.thread_time()
        run_task(*arguments)
        with open(times_path, "a") as times_file:
            print(start_time, time.time(), time.thread_time() - start_cpu_time, file=times_file)

    return run_timed_task


def measure_sweep(directory, config, core_count):
    """Run a sweep on `core_count` cores, resume it, and print the measurements. Call it in a new process."""
    start_time = time.time()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    # The imports are part of the measured time, and must see the CPU affinity.
    import sweep
    from analysis.storage.output_directory import OutputDirectory
    from sweep.config.loader import load_config
    from sweep.config.settings import parse_sweep_config
    from sweep.console.output import suppress_output
    from sweep.execution import sweep_driver
    from sweep.planning.plan import create_plan
    from sweep.storage.stored_index import read_stored_index

    times_path = f"{directory}/task-times"
    sweep_driver.run_attack_task = record_task_times(sweep_driver.run_attack_task, times_path)
    sweep_driver.run_scoring_task = record_task_times(sweep_driver.run_scoring_task, times_path)
    config = config | {"output": f"{directory}/output"}
    with suppress_output():
        sweep.run(config)
    wall_seconds = time.time() - start_time
    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    task_start_times, task_end_times, task_cpu_seconds = np.loadtxt(times_path).T

    planning_start_time = time.time()
    output_directory = OutputDirectory(config["output"])
    stored_index = read_stored_index(output_directory)
    plan = create_plan(parse_sweep_config(load_config(config)), stored_index, output_directory.read_manifest(), {})
    assert not plan.find_missing_rows(stored_index)
    planning_seconds = time.time() - planning_start_time

    resume_start_time = time.time()
    with suppress_output():
        sweep.run(config)
    resume_seconds = time.time() - resume_start_time

    row_count = stored_index.row_count
    trial_count = len(task_cpu_seconds)
    active_seconds = task_end_times.max() - task_start_times.min()
    overhead_fraction = 1 - task_cpu_seconds.sum() / core_count / wall_seconds
    file_count = len(list(Path(config["output"]).glob("*/*.parquet")))
    print(
        f"{core_count} workers, {row_count:,} rows, {trial_count:,} trials: {wall_seconds:.0f} s,"
        f" {row_count / active_seconds:.1f} rows/s, {1000 * active_seconds / trial_count:.1f} ms per trial,"
        f" overhead {overhead_fraction:.1%}, driver {peak_kilobytes / 1e6:.2f} GB, {file_count} Parquet files;"
        f" finding the missing rows {planning_seconds:.1f} s, a complete second run {resume_seconds:.1f} s"
    )


def create_worker_sweeps():
    """Return the config and the core count of a `minnorm` sweep on two cores, and of a smaller one on one core."""
    config = {
        "sources": ["mnist-cw-a"],
        "victims": ["mnist-cw-b"],
        "goal": "random",
        "attacks": [{"name": "minnorm", "kappa": list(range(0, 38, 2))}],
    }
    return [
        (config | {"data": {"source": "mnist", "count": 1000}}, 2),
        (config | {"data": {"source": "mnist", "count": 200}}, 1),
    ]


def create_trial_sweeps(directory):
    """Return the configs and core counts for 1,000 and 10,000 trials. A minimal model isolates the framework's cost."""
    images = np.random.default_rng(0).integers(256, size=(10_000, 1, 8, 8), dtype=np.uint8)
    np.savez(directory / "data.npz", images=images, labels=np.arange(10_000) % 2)
    (directory / "minimal_model.py").write_text(MINIMAL_MODEL_SOURCE)
    config = {
        "data": {"source": str(directory / "data.npz"), "allow_chance": True},
        "models": {"minimal": f"{directory}/minimal_model.py:build_model"},
        "sources": ["minimal"],
        "resources": {"shard_size": 100},
    }
    sweeps = []
    for cell_count in (10, 100):
        epsilons = [level / 255 for level in range(1, cell_count + 1)]
        sweeps.append((config | {"attacks": [{"name": "fgsm", "epsilon": epsilons}]}, 2))
    return sweeps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["workers", "trials"])
    benchmark = parser.parse_args().benchmark
    script = f"import json, sys, {__spec__.name} as scale; scale.measure_sweep(*json.loads(sys.argv[1]))"
    with tempfile.TemporaryDirectory() as directory:
        sweeps = create_worker_sweeps() if benchmark == "workers" else create_trial_sweeps(Path(directory))
        for config, core_count in sweeps:
            arguments = json.dumps([tempfile.mkdtemp(dir=directory), config, core_count])
            subprocess.run([sys.executable, "-c", script, arguments], check=True)


if __name__ == "__main__":
    main()
