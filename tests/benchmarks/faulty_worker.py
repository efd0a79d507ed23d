"""The duration of `advsweep run` on two workers, with both healthy and with one that fails every task.

python -m tests.benchmarks.faulty_worker [IMAGE_COUNT]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

import analysis
import sweep

MAX_SLOWDOWN = 2.5
SHARD_COUNT = 20
# The first worker process that calls the model is faulty for the rest of its life.
MODEL_SOURCE = """
import contextlib, os, sys

from sweep.nets import cw_mnist


def fail_in_faulty_worker(module, arguments):
    if "FAULT_MARKER" in os.environ and sys.argv[0].endswith("default_worker.py"):
        with contextlib.suppress(FileExistsError):
            os.symlink(str(os.getpid()), os.environ["FAULT_MARKER"])
        if os.readlink(os.environ["FAULT_MARKER"]) == str(os.getpid()):
            raise RuntimeError("uncorrectable ECC error")


def build_model():
    model = cw_mnist()
    model.register_forward_pre_hook(fail_in_faulty_worker)
    return model
"""


def measure_sweep(directory, image_count, is_faulty):
    """Return the duration in seconds and the number of stored rows."""
    output_path = directory / ("faulty" if is_faulty else "healthy")
    weights_path = Path(sweep.__file__).with_name("bundled") / "mnist-cw-a.safetensors"
    config = {
        "output": str(output_path),
        "data": {"source": "mnist", "count": image_count},
        "models": {"model": {"factory": "model.py:build_model", "weights": str(weights_path)}},
        "sources": ["model"],
        "attacks": [{"name": "minnorm"}],
        "resources": {"cpus": 1, "gpus": 0, "shard_size": max(image_count // SHARD_COUNT, 1)},
    }
    (directory / "model.py").write_text(MODEL_SOURCE)
    (directory / "sweep.yaml").write_text(yaml.safe_dump(config))
    marker_path = directory / "marker"
    environment = os.environ | {"LOKY_MAX_CPU_COUNT": "2"} | ({"FAULT_MARKER": str(marker_path)} if is_faulty else {})
    command = [Path(sys.executable).with_name("advsweep"), "run", "sweep.yaml"]
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode or marker_path.is_symlink() != is_faulty:
        raise SystemExit(f"the sweep failed, or no worker was faulty:\n{process.stdout}{process.stderr}")
    return seconds, len(analysis.load(output_path).examples)


def main():
    image_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    durations = []
    with tempfile.TemporaryDirectory() as directory:
        for label, is_faulty in (("two healthy workers", False), ("one faulty worker of two", True)):
            seconds, row_count = measure_sweep(Path(directory), image_count, is_faulty)
            durations.append(seconds)
            print(f"{label}: {row_count} of {image_count} rows in {seconds:.1f} s", flush=True)
    print(f"slowdown: {durations[1] / durations[0]:.2f} (target: at most {MAX_SLOWDOWN})")


if __name__ == "__main__":
    main()
