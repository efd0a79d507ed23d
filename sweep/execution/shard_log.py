"""Create the rows that the log stores about cells and shards."""

import time

import numpy as np
import pyarrow as pa

from analysis.storage.run_log import CELLS_DIRECTORY, LOG_SCHEMAS, SHARDS_DIRECTORY
from sweep.planning.plan import Plan
from sweep.planning.shards import compute_relative_cost
from sweep.workers.messages import Task, TaskResult


def create_cell_log_rows(run_id: str, plan: Plan) -> pa.Table:
    """Return the columns and the relative cost per row of each cell of `plan` that the run `run_id` attacks."""
    rows = [
        {"run_id": run_id, **cell.task_cell.columns, "relative_cost": compute_relative_cost(plan, cell)}
        for cell, _, _ in plan.missing_rows
    ]
    return pa.Table.from_pylist(rows, LOG_SCHEMAS[CELLS_DIRECTORY])


def create_shard_log_rows(run_id: str, shard_index: int, task: Task, result: TaskResult, seconds: float) -> pa.Table:
    """Return one row per cell of `result`, or one without a cell if it has only verdicts.

    Args:
        run_id: The run.
        shard_index: The shard, which can have several results.
        task: The task of the shard.
        result: The rows of one chunk of the task.
        seconds: The duration of that chunk. Cells share batches, so it is divided in proportion to their model passes.
    """
    verdict_count = len(result.tables.get("verdicts", ()))
    cell_ids, row_counts, fractions = [None], np.array([verdict_count]), np.ones(1)
    if examples := result.tables.get("examples"):
        pass_columns = ("forward_passes", "backward_passes")
        cells = examples.group_by("cell_id", use_threads=False).aggregate(
            [("cell_id", "count"), *((name, "sum") for name in pass_columns)]
        )
        cell_ids = cells["cell_id"].to_pylist()
        row_counts = cells["cell_id_count"].to_numpy()
        # Each row is also evaluated on the source, and scored on each victim.
        pass_counts = row_counts * (1 + verdict_count / len(examples))
        for name in pass_columns:
            pass_counts = pass_counts + cells[f"{name}_sum"].fill_null(0).to_numpy()
        fractions = pass_counts / pass_counts.sum()
    constants = {
        "run_id": run_id,
        "shard_index": shard_index,
        "end_time": time.time(),
        "device": result.device_name,
        "cpus": task.resources.cpus,
        "gpus": task.resources.gpus,
        "host": result.host_name,
        "process_id": result.process_id,
    }
    columns = {"cell_id": cell_ids, "row_count": row_counts, "seconds": seconds * fractions}
    columns |= {name: [value] * len(cell_ids) for name, value in constants.items()}
    return pa.table(columns, LOG_SCHEMAS[SHARDS_DIRECTORY])
