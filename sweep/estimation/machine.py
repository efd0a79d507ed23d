"""The speed of this machine outside the models: starting processes, and running several trials at the same time."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

# The fixed costs of a run consist mostly of imports, so they are multiples of the time to import torch.
_DRIVER_IMPORT_RATIO = 1.7
_SUMMARY_RATIO = 0.7
_RAY_START_RATIO = 1.3
_WORKER_START_RATIO = 2.0
_IMPORT_SCRIPT = "import gc, os; gc.disable(); import torch; os._exit(0)"
_CONTENTION_SECONDS = 0.25
# A product of this size takes milliseconds, so the threads do not wait for the interpreter lock.
_MATRIX_SIZE = 512


def estimate_startup_seconds(ray_batch_count: int) -> float:
    """Return the time of a run outside planning and tasks, if it starts Ray workers `ray_batch_count` times."""
    ratio = _DRIVER_IMPORT_RATIO + _SUMMARY_RATIO
    if ray_batch_count:
        ratio += _RAY_START_RATIO + ray_batch_count * _WORKER_START_RATIO
    return ratio * _measure_import_seconds()


@cache
def _measure_import_seconds() -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-P", "-c", _IMPORT_SCRIPT], capture_output=True, check=False)
    return time.perf_counter() - start_time


def measure_cpu_contention(trial_count: int) -> float:
    """Return the factor by which a trial is slower while `trial_count` trials run, as when they share physical cores.

    torch's thread count must be that of one trial.
    """
    if trial_count == 1:
        return 1.0
    matrix = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE)

    def measure_product_rate(_: int) -> float:
        product = matrix @ matrix
        start_time = time.perf_counter()
        product_count = 0
        while (elapsed_seconds := time.perf_counter() - start_time) < _CONTENTION_SECONDS:
            torch.mm(matrix, matrix, out=product)
            product_count += 1
        return product_count / elapsed_seconds

    single_rate = measure_product_rate(0)
    with ThreadPoolExecutor(trial_count) as thread_pool:
        total_rate = sum(thread_pool.map(measure_product_rate, range(trial_count)))
    return min(max(trial_count * single_rate / total_rate, 1.0), trial_count)
