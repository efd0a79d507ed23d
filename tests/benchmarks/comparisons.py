"""Benchmarks of individual attacks against the baseline libraries."""

import itertools
from dataclasses import replace
from functools import partial

from attacks import ATTACKS, EAD, JSMA, PGD, CarliniWagnerL0, CarliniWagnerL2, CarliniWagnerLinf, MinNorm
from tests.benchmarks.baselines import (
    create_equivalent_baselines,
    create_minimum_norm_baselines,
    measure_equivalent_baseline,
)
from tests.benchmarks.measurement import (
    concatenate_measurements,
    measure_advsweep,
    measure_median,
    select_fastest,
    time_model_pass,
)
from tests.benchmarks.problem import load_problem
from tests.benchmarks.tables import COMPARISON_COLUMNS, format_number, print_comparison, print_header, print_row

# The step counts of a baseline, in decreasing order.
BASELINE_STEP_COUNTS = (1000, 500, 300, 200, 150, 100, 75, 50, 35, 20)
# A baseline matches minnorm if the ratio of their mean distances is at most this value.
MAX_DISTANCE_RATIO = 1.01
WORKLOAD_NAMES = ("ead", "cw_l2", "cw_l2-grid", "jsma", "cw_l0", "cw_linf")


def benchmark_minnorm(options):
    """`minnorm` at its defaults, against the fastest adv-lib attack and step count that matches its mean distance."""
    print_header(*COMPARISON_COLUMNS)
    for model_name, goal, norm in itertools.product(options.models, options.goals, options.norms):
        problem = load_problem(model_name, options.count or 24, options, targeted=goal == "targeted")
        attack = MinNorm(norm=norm)
        measure_advsweep(problem, replace(attack, steps=3))  # Warm-up.
        measurement = measure_advsweep(problem, attack)
        workload = f"{problem.name}, {goal}"
        if options.alone:
            print_comparison(workload, norm, measurement)
            continue
        baseline, is_match = _search_baselines(problem, attack, measurement)
        print_comparison(workload, norm, measurement, baseline, is_lower_bound=not is_match)


def _search_baselines(problem, attack, reference):
    """Return the fastest baseline run that matches `reference` and True, or else the closest run and False."""
    matches = []
    longest_mismatches = []
    for baseline in create_minimum_norm_baselines(attack.norm, targeted=problem.targets is not None):
        for step_count in BASELINE_STEP_COUNTS:
            candidate = replace(baseline.measure(problem, step_count), name=f"{baseline.name}, {step_count:,} steps")
            if _is_worse(candidate, reference, attack.norm):
                if step_count == BASELINE_STEP_COUNTS[0]:
                    longest_mismatches.append(candidate)
                break
            matches.append(candidate)
    if matches:
        return select_fastest(matches), True

    def get_sort_key(candidate):
        return -candidate.solved_count, candidate.compute_mean_distance(attack.norm, candidate.is_solved)

    return min(longest_mismatches, key=get_sort_key), False


def _is_worse(candidate, reference, norm):
    if candidate.solved_count < reference.solved_count:
        return True
    is_solved_by_both = candidate.is_solved & reference.is_solved
    max_distance = MAX_DISTANCE_RATIO * reference.compute_mean_distance(norm, is_solved_by_both)
    return candidate.compute_mean_distance(norm, is_solved_by_both) > max_distance


def _measure_fastest_baseline(problem, attack, options):
    """Return the measurement of the fastest library that implements `attack`, or None with `--alone`."""
    if options.alone:
        return None
    baselines = create_equivalent_baselines(attack)
    return select_fastest(measure_equivalent_baseline(problem, attack, baseline.name) for baseline in baselines)


def _is_selected(workload_name, options):
    return options.workloads is None or workload_name in options.workloads


def benchmark_published_attacks(options):
    """One cell of `ead`, one cell of `cw_l2` and a grid of `cw_l2`, against foolbox with equal settings."""
    print_header(*COMPARISON_COLUMNS)
    settings = {}
    suffix = ""
    if options.steps:
        # A shorter descent needs a larger step size to reach the same distances.
        settings = {"steps": options.steps, "step_size": 10 / options.steps}
        suffix = f", {options.steps} steps"
    grid = itertools.product((0, 10, 20, 40), (3, 6, 9))
    workloads = {
        "ead": ("`ead`, kappa 10, beta 0.01", [EAD(kappa=10, beta=0.01, **settings)]),
        "cw_l2": ("`cw_l2`, kappa 10", [CarliniWagnerL2(kappa=10, **settings)]),
        "cw_l2-grid": (
            "`cw_l2`, 4 kappas x 3 `search_steps`",
            [CarliniWagnerL2(kappa=kappa, search_steps=search_steps, **settings) for kappa, search_steps in grid],
        ),
    }
    for name, (title, cells) in workloads.items():
        if not _is_selected(name, options):
            continue
        for image_count in [options.count] if options.count else [16, 100] if len(cells) == 1 else [16]:
            problem = load_problem(options.model, image_count, options)
            baseline = None
            if not options.alone:
                baseline_name = create_equivalent_baselines(cells[0])[0].name
                measurements = [measure_equivalent_baseline(problem, cell, baseline_name) for cell in cells]
                baseline = concatenate_measurements(measurements)
            print_comparison(title + suffix, "l2", measure_advsweep(problem, *cells), baseline)


def benchmark_sparse_attacks(options):
    """`jsma`, `cw_l0` and `cw_linf`, against baselines with equal settings."""
    print_header(*COMPARISON_COLUMNS)
    problem = load_problem(options.model, options.count or 12, options)
    # The attacks of a group are compared with one baseline, which has the settings of the first.
    groups = {
        "jsma": {"`jsma`": JSMA(), "`jsma`, `outputs: probabilities`": JSMA(outputs="probabilities")},
        "cw_l0": {"`cw_l0`": CarliniWagnerL0()},
        "cw_linf": {
            "`cw_linf`": CarliniWagnerLinf(),
            "`cw_linf`, `abort_early: true`": CarliniWagnerLinf(abort_early=True),
        },
    }
    for name, group in groups.items():
        if _is_selected(name, options):
            baseline = _measure_fastest_baseline(problem, next(iter(group.values())), options)
            for workload, attack in group.items():
                print_comparison(workload, attack.norm, measure_advsweep(problem, attack), baseline)


def benchmark_pgd(options):
    """Untargeted PGD with 40 steps at epsilon 0.3."""
    print_header(*COMPARISON_COLUMNS)
    attack = PGD(step_size=0.01)
    cells = {"`pgd`": attack, "`pgd`, `stop_early`": replace(attack, stop_early=True)}
    baselines = [] if options.alone else create_equivalent_baselines(attack)
    for model_name in options.models:
        problem = load_problem(model_name, options.count or 128, options, targeted=False)
        fastest_baseline = select_fastest(
            measure_median(partial(baseline.measure, problem, attack.steps)) for baseline in baselines
        )
        for workload, cell in cells.items():
            measurement = measure_median(partial(measure_advsweep, problem, cell))
            print_comparison(f"{workload}, {problem.name}", "linf", measurement, fastest_baseline)


def _create_short_attacks():
    """Return attacks by column name, with short runs of similar length in every row so that the batches stay full."""
    doubling_settings = {"steps": 20, "initial_c": 0.01, "largest_c": 0.3}
    binary_search_settings = {"search_steps": 2, "steps": 50}
    settings_by_name = {
        "cw_l0": doubling_settings,
        "cw_linf": doubling_settings,
        "cw_l2": binary_search_settings,
        "ead": binary_search_settings,
        "lbfgs": binary_search_settings,
        "igs": {"largest_epsilon": 0.04},
        "jsma": {"steps": 15},
    }
    attacks = {f"`minnorm` {norm}": MinNorm(norm=norm, steps=100) for norm in ("l2", "elastic", "l1", "linf", "l0")}
    for name, attack_class in ATTACKS.items():
        if name not in ("minnorm", "fgsm", "fgs"):
            attacks[f"`{name}`"] = attack_class(**settings_by_name.get(name, {}))
    return attacks


def benchmark_step_overhead(options):
    """Each attack's total time per two passes, divided by the time of a forward and backward pass of the model."""
    batch_sizes = (16, 32, 64, 128, 256) if options.device == "cpu" else (256, 1024, 4096)
    attacks = _create_short_attacks()
    print_header("Model", "Model pass, ms", *attacks)
    for model_name in options.models:
        targeted_problem = load_problem(model_name, options.count or 128, options)
        untargeted_problem = load_problem(model_name, options.count or 128, options, targeted=False)
        model_pass_seconds = min(time_model_pass(targeted_problem, batch_size) for batch_size in batch_sizes)
        overhead_ratios = []
        for attack in attacks.values():
            problem = untargeted_problem if attack.name == "deepfool" else targeted_problem
            measurement = measure_advsweep(problem, attack)
            pass_pair_count = measurement.passes_per_row * len(problem) / 2
            overhead_ratios.append(measurement.seconds / pass_pair_count / model_pass_seconds)
        model_pass_milliseconds = format_number(1000 * model_pass_seconds)
        print_row(targeted_problem.name, model_pass_milliseconds, *(f"{ratio:.2f}" for ratio in overhead_ratios))
