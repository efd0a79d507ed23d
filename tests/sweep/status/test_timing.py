"""The remaining time of a simulated sweep, whose true remaining time is known."""

import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.storage.run_log import RunRecord
from sweep.status.timing import estimate_remaining_seconds, measure_throughput

ROWS_PER_SHARD = 10


@given(st.integers(1, 8), st.integers(2, 5), st.floats(1, 100), st.floats(0, 0.9))
def test_remaining_time_of_parallel_workers(worker_count, completed_round_count, row_seconds, running_fraction):
    shard_seconds = ROWS_PER_SHARD * row_seconds
    current_time = time.time()
    start_time = current_time - (completed_round_count + running_fraction) * shard_seconds
    shard_indices = np.arange(worker_count * completed_round_count)
    shards = pd.DataFrame({"run_id": "run", "shard_index": shard_indices, "cell_id": "fast", "host": "host"}).assign(
        row_count=ROWS_PER_SHARD,
        seconds=shard_seconds,
        end_time=start_time + (shard_indices // worker_count + 1) * shard_seconds,
        process_id=shard_indices % worker_count,
    )
    # One round of the fast cell remains, and one round of a cell that has not started and costs three times as much.
    stored_row_count = ROWS_PER_SHARD * len(shards)
    cells = pd.DataFrame({"cell_id": ["fast", "slow"], "row_count": [stored_row_count, 0], "relative_cost": [1, 3]})
    cells = cells.assign(
        planned_row_count=cells["row_count"] + ROWS_PER_SHARD * worker_count,
        seconds_per_row=[row_seconds, np.nan],
        is_in_last_run=True,
    )
    run = RunRecord(
        run_id="run",
        state="running",
        activity="attacking",
        host="host",
        process_id=0,
        process_namespace="",
        start_time=start_time,
        update_time=current_time,
        trial_count=worker_count,
    )
    assert measure_throughput(shards) == pytest.approx(worker_count / row_seconds)
    assert estimate_remaining_seconds(cells, shards, run, is_running=False) == pytest.approx(4 * shard_seconds)
    expected_seconds = (4 - running_fraction) * shard_seconds
    assert estimate_remaining_seconds(cells, shards, run, is_running=True) == pytest.approx(expected_seconds, rel=0.1)
