"""Read the state of a sweep from its output directory."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import pandas as pd

from analysis.metrics.titles import create_cell_titles
from analysis.results.cell_keys import sort_by_cell
from analysis.storage.manifest import Manifest
from analysis.storage.output_directory import Location, OutputDirectory
from analysis.storage.progress import Progress, count_missing_rows, measure_progress
from analysis.storage.run_log import (
    CELLS_DIRECTORY,
    SHARDS_DIRECTORY,
    RunRecord,
    RunState,
    read_log_table,
    read_run_records,
)
from analysis.storage.schema import MANIFEST_FILE_NAME
from sweep.status.timing import estimate_remaining_seconds, measure_throughput

SweepState = RunState | Literal["incomplete"]

_STRING_COLUMNS = ["cell_id", "attack", "source", "goal", "settings"]
_TITLE_COLUMNS = [*_STRING_COLUMNS, "seed", "levels"]
_SHARD_KEYS = ["run_id", "shard_index"]


@dataclass(frozen=True, kw_only=True)
class SweepStatus:
    """The progress of an output directory against the plans of all its runs.

    Attributes:
        state: `running`, `finished`, `failed`, `interrupted`, or `incomplete` if rows are missing and the log does not
            say why.
        activity: What a running sweep is doing: `training`, `storing inputs`, `scoring` or `attacking`.
        update_time: When the most recent run last recorded its state. None without a log.
        row_count: The number of stored rows.
        missing_row_count: The number of planned rows that are not stored.
        missing_verdict_count: The number of verdicts that the stored rows lack.
        rows_per_second: The throughput of the most recent run that stored rows. None without shard times.
        remaining_seconds: The time until the running sweep ends, or that a resumed one would take with the same
            resources. None if nothing has been measured yet.
        failed_trial_count: In the most recent run, including the trials that a retry completed.
        failures: For each error of the most recent run that is not resolved, the titles of its unfinished cells.
        cells: One row per cell: `cell_id`, `title`, `row_count`, `planned_row_count`, `error_count` (rows with
            non-finite values), `seconds_per_row` (in one trial) and `failure`.
        devices: One row per device name: `device`, `host_count`, `shard_count`, `row_count`, `trial_seconds` and
            `gpu_hours`. The numbers are NaN for a device that has no shard times.
    """

    state: SweepState
    activity: str | None
    update_time: datetime | None
    row_count: int
    missing_row_count: int
    missing_verdict_count: int
    rows_per_second: float | None
    remaining_seconds: float | None
    failed_trial_count: int
    failures: dict[str, list[str]]
    cells: pd.DataFrame
    devices: pd.DataFrame


def get_status(output: Location) -> SweepStatus:
    """Return the progress of a sweep, which may be running in another process or on another machine.

    Args:
        output: The output directory: a local path, or a URI of the form `s3://bucket/prefix`.

    Raises:
        analysis.ResultsError: `output` is not the output directory of a sweep, or one of its tables is damaged.
    """
    output_directory = OutputDirectory(output)
    # The state is read before the rows, so that a run that ends between the two reads is not reported as incomplete.
    runs = read_run_records(output_directory)
    last_run = runs[-1] if runs else None
    run_state = last_run.get_current_state() if last_run else None
    # The first run writes the manifest after it has trained its models.
    has_only_log = runs and not output_directory.exists(MANIFEST_FILE_NAME)
    manifest = Manifest() if has_only_log else output_directory.read_manifest()

    shards = read_log_table(output_directory, SHARDS_DIRECTORY).to_pandas()
    attack_shards = shards[shards["cell_id"].notna()]
    columns = [*_TITLE_COLUMNS, "index", "status"]
    examples = output_directory.read_table("examples", columns, dictionary_columns=[*_STRING_COLUMNS, "status"])
    examples = examples.to_pandas()
    progress = measure_progress(output_directory, manifest, examples)
    cells = _summarize_cells(output_directory, manifest, examples, attack_shards, last_run)
    state = _choose_state(last_run, run_state, progress)
    latest_shards = attack_shards[attack_shards["run_id"] == attack_shards["run_id"].max()]
    remaining_seconds = None
    if state == "finished":
        remaining_seconds = 0.0
    elif last_run:
        timed_run = next((run for run in runs if (latest_shards["run_id"] == run.run_id).any()), last_run)
        remaining_seconds = estimate_remaining_seconds(
            cells, latest_shards, last_run if state == "running" else timed_run, is_running=state == "running"
        )
    return SweepStatus(
        state=state,
        activity=last_run.activity if last_run and state == "running" else None,
        update_time=datetime.fromtimestamp(last_run.update_time, UTC) if last_run else None,
        row_count=progress.row_count,
        missing_row_count=progress.missing_row_count,
        missing_verdict_count=progress.missing_verdict_count,
        rows_per_second=measure_throughput(latest_shards),
        remaining_seconds=remaining_seconds,
        failed_trial_count=last_run.failed_trial_count if last_run else 0,
        failures=_list_failures(last_run, cells) if last_run and state != "finished" else {},
        cells=cells.drop(columns=["relative_cost", "is_in_last_run"]),
        devices=_summarize_devices(shards, manifest),
    )


def _choose_state(last_run: RunRecord | None, run_state: RunState | None, progress: Progress) -> SweepState:
    if run_state == "running":
        return "running"
    if last_run and last_run.activity == "training" and run_state in ("failed", "interrupted"):
        return run_state
    if progress.is_complete:
        return "finished"
    if run_state in ("failed", "interrupted"):
        return run_state
    return "failed" if last_run and last_run.failures else "incomplete"


def _summarize_cells(
    output_directory: OutputDirectory,
    manifest: Manifest,
    examples: pd.DataFrame,
    shards: pd.DataFrame,
    last_run: RunRecord | None,
) -> pd.DataFrame:
    """Return `SweepStatus.cells`, with the additional columns `relative_cost` and `is_in_last_run`."""
    logged_cells = read_log_table(output_directory, CELLS_DIRECTORY).to_pandas()
    last_run_cell_ids = logged_cells.loc[logged_cells["run_id"] == (last_run and last_run.run_id), "cell_id"]
    logged_cells = logged_cells.drop_duplicates("cell_id")
    stored_cells = examples.drop_duplicates("cell_id")[_TITLE_COLUMNS].astype(dict.fromkeys(_STRING_COLUMNS, str))
    missing_counts = count_missing_rows(manifest.plans, examples)
    planned_cells = logged_cells.loc[logged_cells["cell_id"].isin(list(missing_counts)), _TITLE_COLUMNS]
    # The log is in the order of the config.
    described_cells = pd.concat([planned_cells, sort_by_cell(stored_cells)]).drop_duplicates("cell_id")
    titles = create_cell_titles(described_cells)
    # An output without a log has no settings for a cell that has no row yet.
    for plan in manifest.plans:
        for cell_id in plan.cell_ids:
            titles.setdefault(cell_id, f"{plan.attack} from {plan.source}, cell {cell_id[:8]}")

    cells = pd.DataFrame({"cell_id": list(titles), "title": list(titles.values())}, dtype=str)

    def get_counts(counts_by_cell_id: "pd.Series[int] | dict[str, int]") -> "pd.Series[int]":
        return cells["cell_id"].map(dict(counts_by_cell_id)).fillna(0).astype(int)

    cells["row_count"] = get_counts(examples["cell_id"].value_counts())
    cells["planned_row_count"] = cells["row_count"] + get_counts(missing_counts)
    cells["error_count"] = get_counts(examples.loc[examples["status"] == "error", "cell_id"].value_counts())
    # A resumed sweep may use other devices, so each cell has the speed of its most recent run.
    totals = shards.groupby(["cell_id", "run_id"])[["seconds", "row_count"]].sum().groupby("cell_id").last()
    cells["seconds_per_row"] = cells["cell_id"].map(totals["seconds"] / totals["row_count"]).astype(float)
    failures = last_run.failures if last_run else []
    messages = {cell_id: failure.message for failure in failures for cell_id in failure.cell_ids}
    cells["failure"] = cells["cell_id"].map(messages).where(cells["row_count"] < cells["planned_row_count"])
    cells["relative_cost"] = cells["cell_id"].map(logged_cells.set_index("cell_id")["relative_cost"]).astype(float)
    cells["is_in_last_run"] = cells["cell_id"].isin(last_run_cell_ids)
    return cells


def _list_failures(run: RunRecord, cells: pd.DataFrame) -> dict[str, list[str]]:
    failures = {}
    for failure in run.failures:
        titles = cells.loc[cells["failure"] == failure.message, "title"].tolist()
        if titles or not failure.cell_ids:
            failures[failure.message] = titles
    return failures


def _summarize_devices(shards: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    shards = shards.assign(
        row_count=shards["row_count"].where(shards["cell_id"].notna(), 0),
        gpu_hours=shards["seconds"] * shards["gpus"] / 3600,
        is_first=~shards.duplicated(_SHARD_KEYS),
    )
    devices = shards.groupby("device").agg(
        host_count=("host", "nunique"),
        shard_count=("is_first", "sum"),
        row_count=("row_count", "sum"),
        trial_seconds=("seconds", "sum"),
        gpu_hours=("gpu_hours", "sum"),
    )
    return devices.reindex(pd.Index(sorted({*devices.index, *manifest.devices}), name="device")).reset_index()
