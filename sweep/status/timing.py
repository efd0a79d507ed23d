"""The throughput and the remaining time of a sweep, from the times of its shards."""

import time

import pandas as pd

from analysis.storage.run_log import RunRecord

# Each trial reports its progress every few seconds, so the rate over a shorter time is meaningless.
_MIN_EXTRAPOLATED_SECONDS = 8


def _measure_elapsed_seconds(shards: pd.DataFrame) -> float:
    """Return the time from the start of the first of `shards` to the end of the last."""
    chunk_seconds = shards.groupby(["shard_index", "end_time"])["seconds"].transform("sum")
    return float(shards["end_time"].max() - (shards["end_time"] - chunk_seconds).min())


def measure_throughput(shards: pd.DataFrame) -> float | None:
    """Return the rows per second of `shards`, which belong to one run, or None if there are none."""
    if shards.empty or not (elapsed_seconds := _measure_elapsed_seconds(shards)):
        return None
    return float(shards["row_count"].sum() / elapsed_seconds)


def estimate_remaining_seconds(
    cells: pd.DataFrame, shards: pd.DataFrame, run: RunRecord, is_running: bool
) -> float | None:
    """Return the duration of the missing rows of `cells`, given `shards`, which are the most recent run's."""
    missing_counts = cells["planned_row_count"] - cells["row_count"]
    if is_running:
        # The cells that only an earlier run planned will not be attacked by this one.
        missing_counts = missing_counts.where(cells["is_in_last_run"], 0)
        if run.activity == "training" or (run.activity != "attacking" and missing_counts.any()):
            return None
    is_measured = not shards.empty and missing_counts.any() and (shards["run_id"] == run.run_id).all()
    if not is_measured:
        return _extrapolate_progress(run) if is_running else None

    # A cell without a measurement is assumed to differ from its relative cost by the same factor as the others.
    costs = cells.set_index("cell_id")["relative_cost"]
    measured_cost = (shards["cell_id"].map(costs) * shards["row_count"]).sum()
    slowdown = shards["seconds"].sum() / measured_cost if measured_cost else float("nan")
    is_current = cells["cell_id"].isin(shards["cell_id"])
    seconds_per_row = cells["seconds_per_row"].where(is_current, cells["relative_cost"] * slowdown)
    trial_seconds = (missing_counts * seconds_per_row)[missing_counts > 0].sum(skipna=False)
    if pd.isna(trial_seconds):
        return None

    # Each worker has been busy for a fraction of its time. Workers that have been replaced are ignored.
    workers = sorted(
        (worker_shards for _, worker_shards in shards.groupby(["host", "process_id"])),
        key=lambda worker_shards: worker_shards["end_time"].max(),
    )[-run.trial_count :]
    parallelism = sum(worker["seconds"].sum() / _measure_elapsed_seconds(worker) for worker in workers)
    if not is_running:
        return float(trial_seconds / parallelism)
    current_time = time.time()
    if len(workers) < run.trial_count and shards["shard_index"].nunique() < 2 * run.trial_count:
        # Some workers have not completed their first shard.
        return _extrapolate_progress(run)
    unstored_seconds = sum(current_time - worker["end_time"].max() for worker in workers)
    remaining_seconds = float((trial_seconds - unstored_seconds) / parallelism)
    return remaining_seconds if remaining_seconds > 0 else _extrapolate_progress(run)


def _extrapolate_progress(run: RunRecord) -> float | None:
    """Return the remaining time of the run's activity, from the steps that its trials have reported."""
    elapsed_seconds = run.update_time - (run.first_report_time or run.update_time)
    fraction = run.completed_fraction - run.first_report_fraction
    if elapsed_seconds < _MIN_EXTRAPOLATED_SECONDS or fraction <= 0:
        return None
    end_time = run.update_time + (1 - run.completed_fraction) * elapsed_seconds / fraction
    return max(end_time - time.time(), 0.0)
