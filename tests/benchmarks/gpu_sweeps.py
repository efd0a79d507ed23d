"""The sweeps of the GPU check: `advsweep run` through Ray Tune, interrupted after a fixed time."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

import analysis
from tests.benchmarks import gpu_problems
from tests.benchmarks.curve import KAPPAS

REPOSITORY_ROOT = Path(__file__).parents[2]
SHUTDOWN_TIMEOUT_SECONDS = 20
INTERRUPTED_EXIT_STATUS = 130


def start_python(*arguments, working_directory, output):
    """Start this checkout in a subprocess that writes to the file `output`."""
    import_paths = [str(REPOSITORY_ROOT), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, import_paths))}
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=working_directory, env=environment, stdout=output, stderr=subprocess.STDOUT)


def run_python(*arguments, working_directory, max_seconds):
    """Run this checkout, interrupt it after `max_seconds`, and return its exit status and its output."""
    with tempfile.TemporaryFile("w+") as output:
        process = start_python(*arguments, working_directory=working_directory, output=output)
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max_seconds)
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            process.kill()
        output.seek(0)
        return process.wait(), output.read()


@contextmanager
def sample_utilization(device):
    """Yield a list that contains, after the block, the utilization of the first GPU in percent, every 0.2 s."""
    samples = []
    if device != "cuda":
        yield samples
        return
    query = ["--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        samples.extend(int(line) for line in sampler.stdout if line.strip().isdecimal())


def create_mnist_config(directory, device, size):
    return {
        "data": {"source": "mnist", "count": size.image_count},
        "sources": ["mnist-cw-a"],
        "victims": ["mnist-cw-b", "mnist-cw-distilled"],
        "goal": "all",
        "attacks": [{"name": "minnorm", "kappa": list(KAPPAS), "steps": size.minnorm_step_count}],
    }


def create_imagenet_config(directory, device, size):
    """Write a ResNet-50 with random weights, and 224x224 images whose labels are its predictions."""
    images = gpu_problems.create_images("resnet50", size.image_count, device)
    model = gpu_problems.calibrate_resnet(gpu_problems.build_resnet("resnet50"), images[:64])
    with torch.no_grad():
        labels = torch.cat([model(batch).argmax(1) for batch in images.split(128)])
    torch.save(model.cpu().state_dict(), directory / "resnet50.pt")
    pixels = (255 * images).round().byte().permute(0, 2, 3, 1).contiguous()
    np.savez(directory / "images.npz", images=pixels.cpu().numpy(), labels=labels.cpu().numpy())
    return {
        "data": {"source": "images.npz", "count": size.image_count},
        "models": {"resnet": {"factory": "torchvision.models:resnet50", "weights": "resnet50.pt"}},
        "sources": ["resnet"],
        "goal": "untargeted",
        "attacks": [{"name": "pgd", "epsilon": ["4/255", "8/255"], "steps": size.step_count}],
    }


def measure_sweep(create_config, device, size, max_seconds):
    """Return the table row of a sweep that has more work than fits in `max_seconds`. Startup counts as idle time."""
    deadline = time.perf_counter() + max_seconds
    with tempfile.TemporaryDirectory() as directory:
        config = create_config(Path(directory), device, size)
        config |= {"output": "output", "seed": list(range(size.sweep_seed_count))}
        config |= {"resources": {"gpus": int(device == "cuda")}}
        Path(directory, "sweep.yaml").write_text(json.dumps(config))
        torch.cuda.empty_cache()
        with sample_utilization(device) as samples:
            start_time = time.perf_counter()
            exit_status, output = run_python(
                "-m", "sweep", "run", "sweep.yaml", working_directory=directory, max_seconds=deadline - start_time
            )
            seconds = time.perf_counter() - start_time
        print(output[-4000:], file=sys.stderr)
        if exit_status not in (0, INTERRUPTED_EXIT_STATUS):
            raise RuntimeError(f"the sweep exited with status {exit_status} after {seconds:.0f} s")
        results = analysis.load(Path(directory, "output"))
        precision_counts = results.examples["precision"].value_counts()
    details = [f"{count:,} rows in {name}" for name, count in precision_counts.items() if count]
    details.append(f"on {', '.join(results.manifest['devices'])}")
    utilization = f"{statistics.mean(samples):.0f}% utilization" if samples else ""
    if samples:
        details.append(f"{statistics.mean(samples[len(samples) // 2 :]):.0f}% in the second half")
    return f"{seconds:.0f} s", "", utilization, "; ".join(details)
