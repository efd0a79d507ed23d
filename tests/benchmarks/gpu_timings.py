"""The timings of the GPU check. Each function returns one table row. The baselines run at torch's default flags."""

import importlib.util
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from attacks import PGD, CarliniWagnerL2, MaxMargin, MinNorm, Transfer
from attacks.runtime.step_executors import CudaGraphExecutor
from tests.benchmarks.baselines import create_equivalent_baselines
from tests.benchmarks.curve import KAPPAS
from tests.benchmarks.gpu_problems import create_problem
from tests.benchmarks.measurement import measure_advsweep, measure_attack, measure_median, time_model_pass
from tests.benchmarks.tables import format_number

BASELINE_KAPPA = 20
# A plan of this size repays any compile time, as a long sweep does.
LONG_PLAN_ROW_COUNT = 10**9


def measure_baseline(problem, attack, library_name, repeat_count=1):
    """Return the measurement of a library's implementation of `attack`, or None if the library is not installed."""
    if not importlib.util.find_spec(library_name):
        return None
    baselines = create_equivalent_baselines(attack)
    (baseline,) = (baseline for baseline in baselines if baseline.name.startswith(library_name))
    # On a GPU, the largest batch is the fastest.
    baseline = replace(baseline, calibration_step_count=None)
    baseline.run_attack(problem, 2)  # Warm-up.
    return measure_median(partial(baseline.measure, problem, attack.steps, attack.required_margin), repeat_count)


def describe_precisions(measurement):
    return ", ".join(f"{count:,} rows in {name}" for name, count in Counter(measurement.precisions).most_common())


def format_comparison(measurement, baseline, norm=None):
    """Return a table row. Pairs are advsweep, then the baseline, and distances cover the rows that both solve."""
    duration = f"{format_number(measurement.seconds)} s"
    row_count = len(measurement.is_solved)
    if baseline is None:
        return duration, "not installed", "", f"solved {measurement.solved_count} of {row_count}"
    details = [f"solved {measurement.solved_count} / {baseline.solved_count} of {row_count}"]
    if norm:
        is_solved_by_both = measurement.is_solved & baseline.is_solved
        distances = [entry.compute_mean_distance(norm, is_solved_by_both) for entry in (measurement, baseline)]
        details.append(f"{norm.capitalize()} {' / '.join(format_number(distance, 4) for distance in distances)}")
    details.append(describe_precisions(measurement))
    speedup = f"{format_number(baseline.seconds / measurement.seconds, 2)}x"
    return duration, f"{baseline.name}, {format_number(baseline.seconds)} s", speedup, "; ".join(details)


def time_curve(device, size):
    """The baseline takes one kappa per call, so its time for the curve is extrapolated from the middle kappa."""
    problem = create_problem("mnist-cw-a", size.image_count, device)
    cells = [MinNorm(kappa=kappa, steps=size.minnorm_step_count) for kappa in KAPPAS]
    curve = measure_median(partial(measure_advsweep, problem, *cells), size.repeat_count)
    start_index = KAPPAS.index(BASELINE_KAPPA) * len(problem)
    rows = slice(start_index, start_index + len(problem))
    curve = replace(curve, is_solved=curve.is_solved[rows], distances={"l2": curve.distances["l2"][rows]})
    baseline = measure_baseline(problem, CarliniWagnerL2(kappa=BASELINE_KAPPA, **size.search_settings), "foolbox")
    if baseline is not None:
        name = f"{baseline.name} at kappa {BASELINE_KAPPA}, times {len(KAPPAS)}"
        baseline = replace(baseline, name=name, seconds=len(KAPPAS) * baseline.seconds)
    return format_comparison(curve, baseline, "l2")


def time_fixed_budget_attack(attack_name, model_name, device, size):
    """Time whole calls with equal step counts. advsweep's time includes its validation and float32 evaluation."""
    problem = create_problem(model_name, size.row_counts[model_name], device, targeted=False)
    attack = PGD(epsilon=4 / 255, steps=size.step_count)
    if attack_name == "transfer":
        attack = Transfer(method="mi", epsilon=4 / 255, steps=size.step_count, step_size=4 / 255 / size.step_count)
    measure_advsweep(problem, replace(attack, steps=2))  # Warm-up.
    return format_comparison(measure_advsweep(problem, attack), measure_baseline(problem, attack, "torchattacks"))


def time_maxmargin(device, size):
    problem = create_problem(size.robust_model_name, size.image_count, device, targeted=False)
    attack = MaxMargin(epsilon=0.3)
    measure_advsweep(problem, replace(attack, effort=0.1))  # Warm-up.
    measurement = measure_advsweep(problem, attack)
    if not importlib.util.find_spec("pyautoattack"):
        return format_comparison(measurement, None)
    from pyautoattack import AutoAttack

    adversary = AutoAttack(problem.model, norm="Linf", eps=attack.epsilon, seed=0, device=problem.images.device)
    adversary.verbose = False
    run_attack = partial(adversary.run_standard_evaluation, problem.images, problem.labels, batch_size=len(problem))
    return format_comparison(measurement, measure_attack("pyautoattack", problem, lambda: run_attack()[0]))


@contextmanager
def count_steps():
    """Yield a counter of the steps on a GPU: `all`, `replayed` from a CUDA graph, and with a `compiled` update."""
    step_counts = Counter()
    run_steps = CudaGraphExecutor.run_steps

    def run_and_count_steps(executor, state, step_count):
        state = run_steps(executor, state, step_count)
        step_counts["all"] += step_count
        step_counts["replayed"] += step_count * executor.is_replaying
        step_counts["compiled"] += step_count * executor.update.is_compiled
        return state

    with patch.object(CudaGraphExecutor, "run_steps", run_and_count_steps):
        yield step_counts


def time_step(attack_name, model_name, device, size):
    """Time one step as the difference between a long and a short run, which excludes the fixed cost of a call."""
    problem = create_problem(model_name, size.row_counts[model_name], device)
    with torch.autocast(device, torch.float16, enabled=device == "cuda"):
        pass_seconds = len(problem) * time_model_pass(problem, len(problem), size.repeat_count)

    def measure_steps(step_count):
        attack = PGD(epsilon=4 / 255, steps=step_count) if attack_name == "pgd" else MinNorm(steps=step_count)
        return measure_advsweep(problem, attack, planned_row_count=LONG_PLAN_ROW_COUNT)

    measure_steps(3)  # Warm-up, which compiles the update.
    short_run = measure_steps(size.step_count)
    with count_steps() as step_counts:
        long_run = measure_steps(size.step_count + size.minnorm_step_count)
    # Rows can stop early, so a step is a pair of passes of every row.
    step_seconds = (long_run.seconds - short_run.seconds) / ((long_run.passes_per_row - short_run.passes_per_row) / 2)
    routes = f"{step_counts['replayed']} replayed and {step_counts['compiled']} compiled of {step_counts['all']} steps"
    return (
        f"{format_number(1000 * step_seconds)} ms",
        f"{'float16' if device == 'cuda' else 'float32'} pass, {format_number(1000 * pass_seconds)} ms",
        f"{format_number(step_seconds / pass_seconds)} times the pass",
        f"{routes}; {describe_precisions(long_run)}",
    )
