"""Measurement of an attack's time, model passes, memory and distances. One evaluator scores every library."""

import ctypes
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from attacks import judge, solve
from attacks.evaluation import compute_distances

# A baseline can stop exactly at the required margin, where rounding error decides the comparison.
MARGIN_TOLERANCE = 1e-4


@dataclass
class Measurement:
    """The cost and the output of one attack on one problem.

    Attributes:
        name: The name of the attack.
        seconds: The wall time.
        passes_per_row: The mean number of forward plus backward passes.
        peak_bytes: The peak memory that the attack added.
        images: The attack's output, with shape (row_count, channels, height, width).
        is_solved: Whether each row reaches the required margin, with shape (row_count,).
        distances: Maps each norm's name to the perturbation norms, with shape (row_count,).
        precisions: For advsweep, the precision of each row's search.
    """

    name: str
    seconds: float
    passes_per_row: float
    peak_bytes: float
    images: torch.Tensor
    is_solved: torch.Tensor
    distances: dict
    precisions: Sequence[str] = ()

    @property
    def solved_count(self):
        return int(self.is_solved.sum())

    def compute_mean_distance(self, norm, row_mask):
        return self.distances[norm][row_mask].mean().item()


def time_call(function):
    """Return the duration of `function()` in seconds, including queued GPU work, and the tensor that it returns."""
    start_time = time.perf_counter()
    result = function().detach()
    result.sum().item()  # Synchronizes with the device.
    return time.perf_counter() - start_time, result


def _read_peak_resident_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _start_memory_tracking(device):
    """Return a function that returns the peak memory added on `device` since this call, in bytes."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - initial_bytes
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident set size.
    initial_bytes = _read_peak_resident_bytes()
    return lambda: _read_peak_resident_bytes() - initial_bytes


def measure_attack(name, problem, run_attack, kappa=0.0):
    """Measure `run_attack()`, which returns images. `kappa` is the required margin: a number, or one per row."""
    torch.manual_seed(0)
    get_peak_bytes = _start_memory_tracking(problem.images.device)
    initial_pass_count = problem.model.pass_count
    seconds, images = time_call(run_attack)
    passes_per_row = (problem.model.pass_count - initial_pass_count) / len(problem)
    peak_bytes = get_peak_bytes()
    verdict = judge(problem.model, images, problem.labels, problem.targets)
    # foolbox returns an all-zero image for a row on which it fails.
    is_solved = (verdict.margin >= kappa - MARGIN_TOLERANCE) & images.flatten(1).any(1)
    distances = compute_distances(images, problem.images)
    return Measurement(name, seconds, passes_per_row, peak_bytes, images, is_solved, distances)


def measure_advsweep(problem, *cells, **solve_options):
    """Measure every attack in `cells` on every image, in a single `solve` call as in a trial."""
    rows = problem.repeat_rows(len(cells))
    attacks = [cell for cell in cells for _ in range(len(problem))]
    result = None

    def run_attack():
        nonlocal result
        result = solve(rows.model.model, attacks, rows.images, rows.labels, rows.targets, **solve_options)
        return result.images

    kappas = rows.images.new_tensor([attack.required_margin for attack in attacks])
    measurement = measure_attack(cells[0].name, rows, run_attack, kappas)
    # A replayed step runs no Python code of the model, so the counting wrapper would miss its passes.
    measurement.passes_per_row = (result.forward_passes + result.backward_passes).float().mean().item()
    measurement.precisions = result.precision
    return measurement


def measure_median(benchmark, run_count=5):
    """Call `benchmark()` `run_count` times, and return the measurement with the median duration."""
    measurements = sorted((benchmark() for _ in range(run_count)), key=lambda measurement: measurement.seconds)
    return measurements[run_count // 2]


def select_fastest(measurements):
    """Return the measurement with the shortest duration, or None if there is none."""
    return min(measurements, key=lambda measurement: measurement.seconds, default=None)


def time_model_pass(problem, batch_size, pass_count=None):
    """Return the seconds per image of a forward and a backward pass of the model alone."""
    images = problem.repeat_rows(math.ceil(batch_size / len(problem))).images[:batch_size]
    pass_count = pass_count or max(512 // batch_size, 4)

    def run_passes():
        for _ in range(pass_count):
            inputs = images.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(problem.model.model(inputs)[:, 0].sum(), inputs)
        return gradient

    return statistics.median(time_call(run_passes)[0] for _ in range(5)) / pass_count / batch_size


def concatenate_measurements(measurements):
    """Combine the measurements of cells that ran sequentially into one."""
    return Measurement(
        name=measurements[0].name,
        seconds=sum(measurement.seconds for measurement in measurements),
        passes_per_row=statistics.fmean(measurement.passes_per_row for measurement in measurements),
        peak_bytes=max(measurement.peak_bytes for measurement in measurements),
        images=torch.cat([measurement.images for measurement in measurements]),
        is_solved=torch.cat([measurement.is_solved for measurement in measurements]),
        distances={
            norm: torch.cat([measurement.distances[norm] for measurement in measurements])
            for norm in measurements[0].distances
        },
    )
