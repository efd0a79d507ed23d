"""The GPU check: one table row for each speed target on a GPU, printed as it is measured."""

import logging
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import NamedTuple

import torch

from tests.benchmarks import gpu_sweeps, gpu_timings
from tests.benchmarks.gpu_problems import FULL_SIZE, TINY_SIZE
from tests.benchmarks.tables import print_header, print_row

# The sweeps are shortened so that the check ends within this time.
TOTAL_SECONDS = 460
SWEEP_SECONDS = 180
MIN_SWEEP_SECONDS = 45
TIMING_TIMEOUT_SECONDS = 100
TEST_TIMEOUT_SECONDS = 300
DEVICE_TEST_PATHS = ("tests/attacks", "tests/sweep")


class Check(NamedTuple):
    """A table row. `measure(device, size)` returns its last four columns; a sweep also takes its maximum duration."""

    title: str
    target: str
    measure: Callable
    is_sweep: bool = False


def run_device_tests(device, size):
    selection = ("-m", "device", f"--device={device}", *size.pytest_arguments, *DEVICE_TEST_PATHS)
    exit_status, output = gpu_sweeps.run_python(
        *("-m", "pytest", "-q", "--tb=short", "--show-capture=no", *selection),
        working_directory=gpu_sweeps.REPOSITORY_ROOT,
        max_seconds=TEST_TIMEOUT_SECONDS,
    )
    if exit_status:
        print(output, file=sys.stderr)
        raise RuntimeError(output.splitlines()[-1])
    return "", "", "", output.splitlines()[-1]


CHECKS = {
    "tests": Check("Tests with the `device` marker", "Pass", run_device_tests),
    "curve": Check("Transfer curve, 9 kappas", "200x", gpu_timings.time_curve),
    **{
        f"{attack}-{model}": Check(
            f"`{attack}`, {model}", "2x", partial(gpu_timings.time_fixed_budget_attack, attack, model)
        )
        for model in ("resnet18", "resnet50")
        for attack in ("pgd", "transfer")
    },
    "maxmargin": Check("`maxmargin`, MNIST, Linf 0.3", "100x", gpu_timings.time_maxmargin),
    **{
        f"step-{attack}-{model}": Check(
            f"`{attack}` step, {model}", "1.15 times", partial(gpu_timings.time_step, attack, model)
        )
        for attack, model in (("pgd", "resnet50"), ("minnorm", "mnist-cw-a"), ("minnorm", "resnet50"))
    },
    "sweep-mnist": Check(
        "Sweep, MNIST", "85%", partial(gpu_sweeps.measure_sweep, gpu_sweeps.create_mnist_config), is_sweep=True
    ),
    "sweep-imagenet": Check(
        "Sweep, 224x224", "85%", partial(gpu_sweeps.measure_sweep, gpu_sweeps.create_imagenet_config), is_sweep=True
    ),
}
# With these, the sweeps would be far shorter than `SWEEP_SECONDS`.
OPTIONAL_CHECK_NAMES = ("tests", "step-minnorm-resnet50")


def run_in_worker(name, device, size, *arguments):
    """Measure one row. Standard output is reserved for the table, and each fallback is logged to standard error."""
    logging.basicConfig(format="  %(levelname)s %(message)s")
    logging.getLogger("attacks").setLevel(logging.INFO)
    try:
        with redirect_stdout(sys.stderr):
            return CHECKS[name].measure(device, size, *arguments)
    finally:
        torch.cuda.empty_cache()


def run_gpu_check(device, tiny, check_names=None):
    """Print a row for each of `check_names`, even after one fails, and return the exit status."""
    if device == "cuda" and not torch.cuda.is_available():
        return "No CUDA device is available to torch. Use `--device cpu --tiny` to test this command without one."
    names = check_names or [name for name in CHECKS if name not in OPTIONAL_CHECK_NAMES]
    size = TINY_SIZE if tiny else FULL_SIZE
    start_time = time.perf_counter()
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if device == 'cuda' else device}")
    print_header("Check", "Target", "advsweep", "Baseline", "Result", "Details", "Elapsed")
    exit_status = 0
    create_pool = partial(multiprocessing.get_context("spawn").Pool, 1)
    pool = create_pool()
    try:
        for index, name in enumerate(names):
            check = CHECKS[name]
            arguments = [name, device, size]
            remaining_seconds = TOTAL_SECONDS - (time.perf_counter() - start_time)
            timeout = TEST_TIMEOUT_SECONDS + 30 if name == "tests" else TIMING_TIMEOUT_SECONDS
            if check.is_sweep:
                sweep_count = sum(CHECKS[other_name].is_sweep for other_name in names[index:])
                arguments.append(max(min(remaining_seconds / sweep_count, SWEEP_SECONDS), MIN_SWEEP_SECONDS))
                timeout = arguments[-1] + 2 * gpu_sweeps.SHUTDOWN_TIMEOUT_SECONDS
            try:
                columns = pool.apply_async(run_in_worker, arguments).get(timeout)
            except Exception as error:
                traceback.print_exc()
                columns = ("FAILED", "", "", f"{type(error).__name__}: {error}".partition("\n")[0])
                exit_status = 1
                # After a CUDA error or a timeout, the worker process is unusable.
                pool.terminate()
                pool = create_pool()
            print_row(check.title, check.target, *columns, f"{time.perf_counter() - start_time:.0f} s")
    finally:
        pool.terminate()
    return exit_status
