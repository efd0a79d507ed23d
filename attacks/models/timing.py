"""Timing work that a device may run asynchronously."""

import time
from collections.abc import Callable

import torch


def wait_for_device(device: torch.device) -> None:
    """Return when `device` has completed its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the shorter duration of two calls of `function`, since the first can include allocation and tuning."""
    durations = []
    for _ in range(2):
        wait_for_device(device)
        start_time = time.perf_counter()
        function()
        wait_for_device(device)
        durations.append(time.perf_counter() - start_time)
    return min(durations)
