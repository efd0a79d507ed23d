"""What the rows and the shard times in an output directory say about the cost of its missing rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from analysis.storage.output_directory import OutputDirectory
from analysis.storage.run_log import SHARDS_DIRECTORY, read_log_table
from sweep.estimation.attack_cost import GroupCost
from sweep.estimation.attack_groups import AttackGroup

_PASS_COLUMNS = ["forward_passes", "backward_passes"]


def read_pass_totals(output_directory: OutputDirectory) -> pd.DataFrame:
    """Return the `row_count` and the sum of each pass column of the stored rows, indexed by cell identifier."""
    examples = output_directory.read_table("examples", ["cell_id", *_PASS_COLUMNS], dictionary_columns=["cell_id"])
    rows = examples.to_pandas().assign(row_count=1)
    totals: pd.DataFrame = rows.groupby("cell_id", observed=True).sum()
    return totals.set_axis(totals.index.astype(str))


def apply_stored_passes(group: AttackGroup, cost: GroupCost, pass_totals: pd.DataFrame) -> GroupCost:
    """Return `cost` with the passes per row of the stored rows, if every cell has some and they exceed the sample."""
    totals = pass_totals.reindex([cell.id for cell in group.cells])
    sample_size = cost.sample_size if cost.finished_run else 0
    if totals["row_count"].isna().any() or totals["row_count"].sum() <= sample_size or not cost.pass_counts.any():
        return cost
    pass_counts = group.row_counts @ (totals[_PASS_COLUMNS].to_numpy(float) / totals[["row_count"]].to_numpy(float))
    seconds = float(cost.seconds * pass_counts.sum() / cost.pass_counts.sum())
    return replace(cost, pass_counts=pass_counts, seconds=seconds, basis="stored rows")


def estimate_stored_gpu_hours(output_directory: OutputDirectory, groups: Sequence[AttackGroup]) -> dict[str, float]:
    """Return the GPU-hours to attack and score `groups`, for each GPU that has shard times of all of them.

    Within a group, a cell without a shard time is scaled from the others by its number of steps.
    """
    shards = read_log_table(output_directory, SHARDS_DIRECTORY).to_pandas()
    shards = shards[(shards["gpus"] > 0) & shards["cell_id"].notna()]
    shards = shards.assign(gpu_seconds=shards["seconds"] * shards["gpus"])
    gpu_hours = {}
    for device, device_shards in shards.groupby("device"):
        totals = device_shards.groupby("cell_id")[["gpu_seconds", "row_count"]].sum()
        row_seconds = totals["gpu_seconds"] / totals["row_count"]
        group_seconds = [_sum_group_seconds(group, row_seconds) for group in groups]
        if group_seconds and np.isfinite(group_seconds).all():
            gpu_hours[str(device)] = sum(group_seconds) / 3600
    return gpu_hours


def _sum_group_seconds(group: AttackGroup, row_seconds_by_cell_id: "pd.Series[float]") -> float:
    row_seconds = row_seconds_by_cell_id.reindex([cell.id for cell in group.cells]).to_numpy()
    is_timed = np.isfinite(row_seconds)
    if not is_timed.any():
        return float("nan")
    scaled_seconds = group.relative_costs * row_seconds[is_timed].sum() / group.relative_costs[is_timed].sum()
    return float(group.row_counts @ np.where(is_timed, row_seconds, scaled_seconds))
