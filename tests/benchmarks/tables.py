"""Markdown tables of benchmark results."""

COMPARISON_COLUMNS = ("Workload", "Baseline", "Seconds", "Passes", "Solved", "Mean distance", "Peak MB", "Speedup")


def print_row(*values):
    print(f"| {' | '.join(map(str, values))} |", flush=True)


def print_header(*column_names):
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def format_number(value, significant_digits=3):
    """Format `value` with at least `significant_digits` digits, and large values without an exponent."""
    if abs(value) >= 10 ** (significant_digits - 1):
        return f"{value:,.0f}"
    return f"{value:#.{significant_digits}g}"


def print_comparison(workload, norm, measurement, baseline=None, is_lower_bound=False):
    """Print one row of `COMPARISON_COLUMNS`. A pair of values is advsweep's, then the baseline's.

    Args:
        workload: The text of the first column.
        norm: The norm of the mean distance, which covers the rows that both measurements solve.
        measurement: The measurement of advsweep.
        baseline: The measurement of the baseline library, if any.
        is_lower_bound: Whether the baseline stopped before it reached advsweep's mean distance.
    """
    measurements = [measurement]
    is_solved_by_both = measurement.is_solved
    baseline_name = "-"
    speedup = "-"
    if baseline is not None:
        measurements.append(baseline)
        is_solved_by_both = measurement.is_solved & baseline.is_solved
        baseline_name = baseline.name
        speedup = f"{format_number(baseline.seconds / measurement.seconds, 2)}x"
    if is_lower_bound:
        speedup = f"> {speedup}"

    def format_pair(format_value):
        return " / ".join(map(format_value, measurements))

    solved_counts = format_pair(lambda entry: str(entry.solved_count))
    distances = format_pair(lambda entry: format_number(entry.compute_mean_distance(norm, is_solved_by_both), 4))
    print_row(
        workload,
        baseline_name,
        format_pair(lambda entry: format_number(entry.seconds)),
        format_pair(lambda entry: f"{entry.passes_per_row:,.0f}"),
        f"{solved_counts} of {len(is_solved_by_both)}",
        f"{norm.capitalize()} {distances}",
        format_pair(lambda entry: f"{entry.peak_bytes / 1e6:,.0f}"),
        speedup,
    )
