"""The benchmark of a complete transfer curve, against a loop over a baseline library's C&W attack."""

import tempfile

from attacks import CarliniWagnerL2, MinNorm, judge
from tests.benchmarks.baselines import create_equivalent_baselines, measure_equivalent_baseline
from tests.benchmarks.commands import measure_command_memory, time_command
from tests.benchmarks.measurement import concatenate_measurements, measure_advsweep
from tests.benchmarks.problem import load_problem
from tests.benchmarks.tables import COMPARISON_COLUMNS, format_number, print_comparison, print_header, print_row
from tests.bundled_models import load_bundled_model

KAPPAS = range(0, 45, 5)
SOURCE_NAME = "mnist-cw-a"
VICTIM_NAME = "mnist-cw-b"
IMAGE_COUNT = 100


def benchmark_curve(options):
    """9 kappas on 100 images. The baseline is timed on a subset, and extrapolated to 100 at its best batch size."""
    problem = load_problem(SOURCE_NAME, IMAGE_COUNT, options)
    cells = [MinNorm(kappa=kappa) for kappa in KAPPAS]
    print_header(*COMPARISON_COLUMNS)
    if options.alone:
        print_comparison(f"{len(problem)} images, in this process", "l2", measure_advsweep(problem, *cells))
        return

    subset = load_problem(SOURCE_NAME, options.count or 16, options)
    baseline_name, batching_speedup = _select_baseline(subset, problem)
    subset_measurement = measure_advsweep(subset, *cells)
    baseline = concatenate_measurements(
        [measure_equivalent_baseline(subset, CarliniWagnerL2(kappa=kappa), baseline_name) for kappa in KAPPAS]
    )
    print_comparison(f"{len(subset)} images, in this process", "l2", subset_measurement, baseline)
    baseline_seconds = baseline.seconds * IMAGE_COUNT / len(subset) / batching_speedup

    def print_timing(workload, seconds, peak_bytes):
        speedup = f"{baseline_seconds / seconds:.0f}x"
        print_row(
            workload, format_number(seconds), f"{peak_bytes / 1e6:,.0f}", format_number(baseline_seconds), speedup
        )

    print_header(f"{IMAGE_COUNT} images", "Seconds", "Peak MB", "Baseline, extrapolated", "Speedup")
    measurement = measure_advsweep(problem, *cells)
    print_timing("From Python, without Ray", measurement.seconds * IMAGE_COUNT / len(problem), measurement.peak_bytes)
    if options.device == "cpu":
        arguments = ("run", f"data.start={options.start}")
        with tempfile.TemporaryDirectory() as directory:
            peak_bytes = measure_command_memory(directory, *arguments, "output=memory")
            print_timing("`advsweep run`, including startup", time_command(directory, *arguments), peak_bytes)
            fixed_seconds = time_command(directory, *arguments, "attacks.0.steps=1", "output=fixed")
            print_row("The same with one step per row", format_number(fixed_seconds), "", "", "")
    _print_transfer_comparison(subset, subset_measurement, baseline)


def _select_baseline(subset, problem):
    """Return the name of the C&W baseline that is fastest on `problem`, and its speedup from the larger batch."""
    attack = CarliniWagnerL2(kappa=10)
    batching_speedups = {}
    for baseline in create_equivalent_baselines(attack):
        subset_seconds = baseline.calibrate_batch_size(subset).seconds_per_image
        problem_seconds = baseline.calibrate_batch_size(problem).seconds_per_image
        batching_speedups[baseline.name] = max(subset_seconds / problem_seconds, 1)

    def estimate_seconds(name):
        return measure_equivalent_baseline(subset, attack, name).seconds / batching_speedups[name]

    fastest_name = min(batching_speedups, key=estimate_seconds)
    return fastest_name, batching_speedups[fastest_name]


def _print_transfer_comparison(problem, measurement, baseline):
    """Print each kappa's transfer counts, and the paired confidence interval of the difference in rates."""
    # Imported here, so that `--alone` does not require pandas.
    from analysis.intervals import GroupedStatistics

    rows = problem.repeat_rows(len(KAPPAS))
    victim = load_bundled_model(VICTIM_NAME).to(rows.images.device)
    transfer_masks = [
        (judge(victim, entry.images, rows.labels, rows.targets).hit_target & entry.is_solved).cpu()
        for entry in (measurement, baseline)
    ]
    kappa_indices = [row_index // len(problem) for row_index in range(len(rows))]
    image_indices = [row_index % len(problem) for row_index in range(len(rows))]
    difference = GroupedStatistics(kappa_indices, image_indices, len(KAPPAS)).compute_difference(*transfer_masks)
    transfer_counts = [mask.view(len(KAPPAS), -1).sum(1).tolist() for mask in transfer_masks]
    intervals = zip(difference["difference_low"], difference["difference_high"], strict=True)
    print_header("kappa", *KAPPAS)
    print_row("Transfers", *(f"{count} / {other_count}" for count, other_count in zip(*transfer_counts, strict=True)))
    print_row("Paired 95% interval, points", *(f"[{100 * low:.0f}, {100 * high:.0f}]" for low, high in intervals))
