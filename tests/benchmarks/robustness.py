"""Robust accuracy beside pyautoattack, untargeted and in floats."""

import json
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import attacks
from tests.benchmarks.measurement import measure_advsweep, measure_attack
from tests.benchmarks.problem import load_problem
from tests.benchmarks.tables import format_number, print_header, print_row

DEFAULT_CASES = ["mnist-madry-robust:linf:0.3", "mnist-madry-robust:l2:1.5"]
CASCADE_NAMES = ["maxmargin", "autoattack"]
STAGE_NAMES = list(attacks.AutoAttack().create_stages())


def create_attack(name, norm, epsilon, effort):
    """Return `maxmargin`, `autoattack`, or the stage of AutoAttack with this name."""
    if name == "maxmargin":
        return attacks.MaxMargin(norm=norm, epsilon=epsilon, effort=effort)
    cascade = attacks.AutoAttack(norm=norm, epsilon=epsilon)
    return cascade if name == "autoattack" else replace(cascade.create_stages()[name], epsilon=epsilon)


def measure_baseline(problem, name, norm, epsilon, seed):
    """Run pyautoattack's standard version, or only its stage `name`."""
    from pyautoattack import AutoAttack

    adversary = AutoAttack(problem.model, norm=norm.capitalize(), eps=epsilon, seed=seed, device=problem.images.device)
    adversary.verbose = False
    if name in STAGE_NAMES:
        adversary.attacks_to_run = [name]
    return measure_attack(name, problem, lambda: adversary.run_standard_evaluation(problem.images, problem.labels)[0])


def summarize_measurement(measurement, problem, norm, epsilon):
    if measurement.distances[norm].max() > epsilon * (1 + 1e-4):
        raise RuntimeError(f"{measurement.name} exceeded epsilon {epsilon}: {measurement.distances[norm].max()}")
    is_robust = problem.model(measurement.images).argmax(1) == problem.labels
    return {
        "robust_indices": is_robust.nonzero()[:, 0].tolist(),
        "passes_per_row": measurement.passes_per_row,
        "seconds": measurement.seconds,
    }


def load_or_measure_baseline(problem, name, norm, epsilon, options):
    """Return the baseline's summary. With `--checkpoints`, it is measured once and then read from that directory."""
    key = f"{problem.name}-{norm}-{epsilon:g}-{name}-{options.start}-{len(problem)}-{options.seed}-{options.threads}"
    path = options.checkpoints and Path(options.checkpoints, f"{key}.json")
    if path and path.exists():
        return json.loads(path.read_text())
    summary = summarize_measurement(
        measure_baseline(problem, name, norm, epsilon, options.seed), problem, norm, epsilon
    )
    if path:
        path.write_text(json.dumps(summary))
    return summary


def benchmark_robustness(options):
    """Robust images among the correctly classified ones, and the cost per image: advsweep / pyautoattack."""
    print_header("Model", "Budget", "Attack", "Correct", "Robust", "Missed / extra", "Passes", "Seconds", "Speedup")
    for case in options.cases or DEFAULT_CASES:
        model_name, norm, epsilon_text = case.rsplit(":", 2)
        epsilon = float(Fraction(epsilon_text))
        problem = load_problem(model_name, options.count or 500, options, targeted=False)
        baselines = {}
        for name in options.attacks:
            baseline_name = name if name in STAGE_NAMES else "autoattack"
            if not options.alone and baseline_name not in baselines:
                baselines[baseline_name] = load_or_measure_baseline(problem, baseline_name, norm, epsilon, options)
            measurement = measure_advsweep(problem, create_attack(name, norm, epsilon, options.effort))
            summary = summarize_measurement(measurement, problem, norm, epsilon)
            columns = format_comparison(summary, baselines.get(baseline_name))
            print_row(problem.name, f"{norm.capitalize()} {epsilon_text}", f"`{name}`", len(problem), *columns)


def format_comparison(summary, baseline):
    """Return the last five columns. Only the baseline solves a missed image, and only advsweep an extra one."""
    summaries = [summary, baseline] if baseline else [summary]
    robust_counts = " / ".join(str(len(entry["robust_indices"])) for entry in summaries)
    pass_counts = " / ".join(f"{entry['passes_per_row']:,.0f}" for entry in summaries)
    durations = " / ".join(format_number(entry["seconds"]) for entry in summaries)
    if not baseline:
        return robust_counts, "-", pass_counts, durations, "-"
    own_indices, baseline_indices = set(summary["robust_indices"]), set(baseline["robust_indices"])
    differences = f"{len(own_indices - baseline_indices)} / {len(baseline_indices - own_indices)}"
    pass_ratio = format_number(baseline["passes_per_row"] / summary["passes_per_row"], 2)
    time_ratio = format_number(baseline["seconds"] / summary["seconds"], 2)
    return robust_counts, differences, pass_counts, durations, f"{pass_ratio}x in passes, {time_ratio}x in time"
