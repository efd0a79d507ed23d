"""Compare the estimates of a dry run with real runs."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from torch.nn.functional import interpolate

import analysis
from tests.benchmarks.commands import time_command
from tests.benchmarks.tables import print_header, print_row
from tests.bundled_models import load_mnist

MAX_TIME_ERROR = 0.3
MAX_DISK_ERROR = 0.2
ESTIMATE_SCRIPT = """
import dataclasses, json, sweep
print(json.dumps(dataclasses.asdict(sweep.dry_run("sweep.yaml"))))
"""
NETWORKS_SOURCE = """
import torch, torchvision

def build_network(name):
    torch.manual_seed(0)
    return torchvision.models.get_model(name, num_classes=10)
"""
SWEEPS = {
    "Only start-up: one fgsm row": {
        "data": {"source": "mnist", "count": 1},
        "sources": ["mnist-cw-a"],
        "attacks": [{"name": "fgsm", "epsilon": 0.1}],
    },
    "minnorm, cw_l2 and maxmargin, MNIST networks, 28x28": {
        "data": {"source": "mnist", "count": 100},
        "sources": ["mnist-cw-a"],
        "victims": ["mnist-cw-b", "mnist-cw-distilled"],
        "goal": "random",
        "attacks": [
            {"name": "minnorm", "kappa": [0, 10, 20, 30]},
            {"name": "cw_l2", "steps": 200, "search_steps": 4},
            {"name": "maxmargin", "epsilon": 0.1},
        ],
    },
    "Training a CNN, then pgd on it, 32x32": {
        "data": {"source": "images-32.npz", "count": 200, "allow_chance": True},
        "models": {
            "trained": {"factory": "sweep.nets:cw_cifar", "train": {"epochs": 4, "data": {"source": "images-32.npz"}}},
        },
        "sources": ["trained"],
        "attacks": [{"name": "pgd", "epsilon": ["4/255", "8/255"], "steps": 20}],
    },
    "transfer and fgsm, ResNet-18 to MobileNet, 224x224": {
        "data": {"source": "images-224.npz", "allow_chance": True},
        "models": {
            name: {"factory": "networks.py:build_network", "args": {"name": name}}
            for name in ("resnet18", "mobilenet_v3_large")
        },
        "sources": ["resnet18"],
        "victims": ["mobilenet_v3_large"],
        "attacks": [
            {"name": "transfer", "method": "mi+di", "epsilon": "16/255", "steps": 10},
            {"name": "fgsm", "epsilon": ["4/255", "8/255"]},
        ],
    },
}


def _write_color_digits(directory, size, image_count):
    """Write digits of `size` pixels on smooth, noisy backgrounds, which compress about as badly as photographs."""
    digits, labels = load_mnist(image_count)
    generator = torch.Generator().manual_seed(0)
    backgrounds = interpolate(torch.rand(image_count, 3, 4, 4, generator=generator), size, mode="bilinear")
    noise = torch.randn(backgrounds.shape, generator=generator)
    images = 0.4 * backgrounds + 0.6 * interpolate(digits, size, mode="bilinear") + 0.01 * noise
    pixels = (255 * images.clamp(0, 1)).round().byte().numpy()
    np.savez(directory / f"images-{size}.npz", images=pixels, labels=labels.numpy())


def _run_dry_run(directory):
    command = [sys.executable, "-c", ESTIMATE_SCRIPT]
    output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def _count_attack_passes(estimate):
    items = [item for item in estimate["items"] if " from " in item["label"]]
    return sum(item["forward_pass_count"] + item["backward_pass_count"] for item in items)


def _format_comparison(estimated_value, measured_value, max_error=None):
    error = estimated_value / measured_value - 1
    verdict = ", **missed**" if max_error and abs(error) > max_error else ""
    return f"{estimated_value:,.1f} / {measured_value:,.1f} ({error:+.0%}{verdict})"


def benchmark_estimates(_options):
    """The estimate of `advsweep run --dry-run`, then the real run. The targets are 30% for time and 20% for disk."""
    print_header("Sweep", "Seconds", "MB", "Thousands of attack passes", "Seconds of the dry run")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "networks.py").write_text(NETWORKS_SOURCE)
        _write_color_digits(directory, size=32, image_count=1000)
        _write_color_digits(directory, size=224, image_count=24)
        for index, (name, config) in enumerate(SWEEPS.items()):
            output_path = directory / f"output-{index}"
            (directory / "sweep.yaml").write_text(yaml.safe_dump(config | {"output": output_path.name}))
            start_time = time.perf_counter()
            estimate = _run_dry_run(directory)
            dry_run_seconds = time.perf_counter() - start_time
            seconds = time_command(directory, "run", "sweep.yaml")
            disk_bytes = sum(path.stat().st_size for path in output_path.rglob("*") if path.is_file())
            pass_count = analysis.load(output_path).examples[["forward_passes", "backward_passes"]].sum().sum()
            print_row(
                name,
                _format_comparison(estimate["seconds"], seconds, MAX_TIME_ERROR),
                _format_comparison(estimate["disk_bytes"] / 1e6, disk_bytes / 1e6, MAX_DISK_ERROR),
                _format_comparison(_count_attack_passes(estimate) / 1e3, pass_count / 1e3),
                f"{dry_run_seconds:.0f}",
            )
