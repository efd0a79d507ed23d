"""The estimate that a dry run prints."""

from rich import box
from rich.table import Table

from sweep.console.output import create_console, is_output_enabled
from sweep.console.units import format_approximation, format_count, format_duration, format_size
from sweep.estimation.estimator import describe_disk_shortage
from sweep.estimation.records import MIN_RELIABLE_SAMPLE_SIZE, SweepEstimate

_MAX_ITEM_COUNT = 20
# A smaller fraction of the time does not justify a note.
_MIN_UNCERTAIN_FRACTION = 0.05


def print_estimate(estimate: SweepEstimate, cluster_cpu_count: int = 0, cluster_gpu_count: int = 0) -> None:
    """Print `estimate`, and its duration on a cluster with `cluster_cpu_count` or `cluster_gpu_count` devices."""
    console = create_console()
    console.quiet = not is_output_enabled()
    if not estimate.items:
        console.print("Nothing is left to compute.")
        return
    console.print()
    console.print(_create_item_table(estimate))
    console.print()
    lines = [
        f"Model passes: {estimate.forward_pass_count:,} forward, {estimate.backward_pass_count:,} backward",
        f"Time on this machine: about {format_duration(estimate.seconds)}, with"
        f" {format_count(estimate.trial_count, 'trial')} at a time on {estimate.device}, including"
        f" {format_duration(estimate.startup_seconds)} of start-up",
        *_format_device_hours(estimate, cluster_cpu_count, cluster_gpu_count),
        *_format_disk_space(estimate),
        *_format_uncertainty(estimate),
    ]
    for line in lines:
        console.print(line, soft_wrap=True)


def _create_item_table(estimate: SweepEstimate) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("work", overflow="fold")
    for heading in ("forward", "backward", "trial time"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("basis")
    items = sorted(estimate.items, key=lambda item: item.trial_seconds, reverse=True)
    for item in items[:_MAX_ITEM_COUNT]:
        pass_counts = (f"{item.forward_pass_count:,}", f"{item.backward_pass_count:,}")
        basis: str = item.basis
        if item.sample_size and item.basis in ("sample", "partial sample"):
            basis += f" of {format_count(item.sample_size, 'row')}"
        table.add_row(item.label, *pass_counts, format_duration(item.trial_seconds), basis)
    if other_items := items[_MAX_ITEM_COUNT:]:
        other_seconds = sum(item.trial_seconds for item in other_items)
        table.add_row(f"{len(other_items):,} more", "", "", format_duration(other_seconds))
    return table


def _format_device_hours(estimate: SweepEstimate, cluster_cpu_count: int, cluster_gpu_count: int) -> list[str]:
    lines = []
    if estimate.cpu_hours is not None and cluster_cpu_count and not cluster_gpu_count:
        seconds = estimate.startup_seconds + 3600 * estimate.cpu_hours / cluster_cpu_count
        lines.append(
            f"CPU-hours: {format_approximation(estimate.cpu_hours)}, or about {format_duration(seconds)} on the job's"
            f" {format_count(cluster_cpu_count, 'CPU')} if they are as fast as this machine's"
        )
    for device, hours in estimate.gpu_hours.items():
        line = f"GPU-hours: {format_approximation(hours)} on {device}"
        if cluster_gpu_count:
            seconds = estimate.startup_seconds + 3600 * hours / cluster_gpu_count
            line += f", or about {format_duration(seconds)} if the job's {cluster_gpu_count} are of that type"
        lines.append(line)
    if not estimate.gpu_hours:
        lines.append("GPU-hours: unknown. Calibrate on a GPU, or store some rows of every attack and source with one")
    return lines


def _format_disk_space(estimate: SweepEstimate) -> list[str]:
    line = f"Disk space: about {format_size(estimate.disk_bytes)}"
    if estimate.free_disk_bytes is None:
        return [line]
    if estimate.disk_bytes <= estimate.free_disk_bytes:
        return [f"{line}, of {format_size(estimate.free_disk_bytes)} free"]
    return [f"Disk space: NOT ENOUGH: {describe_disk_shortage(estimate.disk_bytes, estimate.free_disk_bytes)}"]


def _format_uncertainty(estimate: SweepEstimate) -> list[str]:
    lines = []
    total_seconds = sum(item.trial_seconds for item in estimate.items)
    uncertain_seconds = sum(
        item.trial_seconds for item in estimate.items if item.basis in ("partial sample", "extrapolated")
    )
    if uncertain_seconds > _MIN_UNCERTAIN_FRACTION * total_seconds:
        lines.append(
            f"{uncertain_seconds / total_seconds:.0%} of the trial time is from rows that the calibration did not"
            " finish, and assumes that they take all their steps. An attack that stops early needs less, and minnorm"
            " and maxmargin can need more. A larger --calibration-seconds measures it."
        )
    if any(
        item.basis == "sample"
        and item.sample_size
        and item.sample_size < min(MIN_RELIABLE_SAMPLE_SIZE, estimate.row_count)
        for item in estimate.items
    ):
        lines.append(
            f"A sample of fewer than {MIN_RELIABLE_SAMPLE_SIZE} rows can miss the images on which an adaptive attack"
            " is slow. A larger --calibration-seconds enlarges it."
        )
    if any(item.label.startswith("training ") for item in estimate.items):
        lines.append("Attacks were calibrated on the initial weights of the models that are still to be trained.")
    return lines
