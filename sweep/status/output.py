"""The output of `advsweep status`."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from sweep.console.output import create_console
from sweep.console.units import format_approximation, format_count, format_duration
from sweep.status.snapshot import SweepStatus

_MAX_CELL_COUNT = 50
_MAX_FAILURE_COUNT = 10


def print_status(status: SweepStatus, show_all_cells: bool = False) -> None:
    """Print `status`. Unless `show_all_cells` is True, a long table shows only the cells that need most attention."""
    console = create_console()
    if not status.cells.empty:
        _print_cells(console, status.cells, show_all_cells)
    for line in (*_format_progress(status), *_format_devices(status.devices), *_format_failures(status)):
        console.print(line, soft_wrap=True)


def _print_cells(console: Console, cells: pd.DataFrame, show_all_cells: bool) -> None:
    is_complete = cells["row_count"] == cells["planned_row_count"]
    shown_cells = cells
    if not show_all_cells:
        priorities = 2 * (cells["failure"].notna() | (cells["error_count"] > 0)) + ~is_complete
        shown_cells = cells.loc[priorities.nlargest(_MAX_CELL_COUNT).index.sort_values()]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("cell", overflow="fold")
    for heading in ("rows", "planned", "s/row"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("")
    for cell in shown_cells.to_dict("records"):
        notes = ["failed"] if pd.notna(cell["failure"]) else []
        if cell["error_count"]:
            notes.append(format_count(cell["error_count"], "error row"))
        seconds = "-" if pd.isna(cell["seconds_per_row"]) else format_approximation(cell["seconds_per_row"])
        table.add_row(
            cell["title"], f"{cell['row_count']:,}", f"{cell['planned_row_count']:,}", seconds, ", ".join(notes)
        )
    console.print(table)
    if len(shown_cells) < len(cells):
        console.print(f"Showing {len(shown_cells)} of {len(cells):,} cells, unfinished ones first; --all shows all.")
    console.print()


def _format_progress(status: SweepStatus) -> list[str]:
    state = f"State: {status.state}"
    if status.activity:
        state += f" ({status.activity})"
    if status.update_time:
        state += f", last updated {status.update_time.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    if status.state not in ("running", "finished"):
        state += ". Rerun the command to resume"
    planned_row_count = status.row_count + status.missing_row_count
    rows = f"Rows: {status.row_count:,} of {planned_row_count:,}"
    if planned_row_count:
        rows += f" ({100 * status.row_count // planned_row_count}%)"
    if status.missing_verdict_count:
        rows += f", with {format_count(status.missing_verdict_count, 'verdict')} missing"
    throughput = (
        "unknown" if status.rows_per_second is None else f"{format_approximation(status.rows_per_second)} rows/s"
    )
    lines = [state, rows, f"Throughput: {throughput}"]
    if status.state != "finished":
        remaining_seconds = status.remaining_seconds
        duration = "unknown" if remaining_seconds is None else f"about {format_duration(remaining_seconds)}"
        lines.append(f"Time left: {duration}")
    return lines


def _format_devices(devices: pd.DataFrame) -> list[str]:
    lines = []
    for device in devices.to_dict("records"):
        line = f"Device: {device['device']}"
        if pd.notna(device["shard_count"]):
            line += (
                f" on {format_count(int(device['host_count']), 'host')}:"
                f" {format_count(int(device['row_count']), 'row')} in"
                f" {format_count(int(device['shard_count']), 'shard')},"
                f" {format_duration(device['trial_seconds'])} of trial time"
            )
        if device["gpu_hours"] > 0:
            line += f", {format_approximation(device['gpu_hours'])} GPU-hours"
        lines.append(line)
    return lines


def _format_failures(status: SweepStatus) -> list[str]:
    counts = []
    if status.failed_trial_count:
        counts.append(f"{format_count(status.failed_trial_count, 'failed trial')} in the last run")
    if error_count := int(status.cells["error_count"].sum()):
        counts.append(f"{format_count(error_count, 'row')} with non-finite values")
    default_text = "the run ended with an error" if status.failures else "none recorded"
    lines = [f"Failures: {', '.join(counts) or default_text}"]
    for message, titles in list(status.failures.items())[:_MAX_FAILURE_COUNT]:
        subject = titles[0] if len(titles) == 1 else format_count(len(titles), "cell")
        lines.append(f"  {subject}: {message}" if titles else f"  {message}")
    return lines
