"""The loop of every solver. It runs blocks of steps; between blocks, finished rows leave and new rows enter."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from attacks.core.host_shortcuts import is_host_tensor
from attacks.core.records import concatenate_records
from attacks.core.state import RowState, merge_rows
from attacks.models.oracle import Oracle
from attacks.runtime.solver import ProgressCallback, Solver
from attacks.runtime.step_executors import create_step_executor


def get_block_step_count(images: Tensor) -> int:
    """Return the number of steps between checks for finished rows. Each check synchronizes with the device."""
    return 1 if is_host_tensor(images) else 10


def _end_non_finite_rows[State: RowState[Any]](state: State) -> State:
    return replace(state, outcome=state.outcome.mark_done(state.oracle_state.has_non_finite_values))


def run_solver[State: RowState[Any]](
    solver: Solver[State],
    rows: RowState[Any],
    oracle: Oracle,
    batch_size: int,
    progress: ProgressCallback | None = None,
    restart_finished_rows: Callable[[State, Oracle], State] | None = None,
) -> RowState[Any]:
    """Run `solver` on at most `batch_size` of `rows` at a time, until every row is done.

    `restart_finished_rows` replaces the solver's method of that name.

    Returns:
        The finished rows without the solver's variables, sorted by `row_indices`.
    """

    def run_step(current_solver: Solver[State], state: State) -> State:
        return _end_non_finite_rows(current_solver.run_step(state, oracle))

    restart_finished_rows = restart_finished_rows or solver.restart_finished_rows
    block_step_count = get_block_step_count(rows.inputs.clean_images)
    executor = create_step_executor(run_step, solver, rows)
    # Equal batches avoid a small last batch that would underuse the device.
    batch_count = math.ceil(len(rows) / batch_size)
    batch_size = math.ceil(len(rows) / batch_count)

    finished_rows = []
    active_state = solver.initialize_state(rows[:batch_size], oracle)
    next_index = batch_size
    while True:
        if active_state.outcome.is_done.any():
            ended_state = restart_finished_rows(active_state[active_state.outcome.is_done], oracle)
            ended_state = _end_non_finite_rows(ended_state)
            finished_rows.append(ended_state.drop_solver_variables()[ended_state.outcome.is_done])
            active_state = active_state[~active_state.outcome.is_done]
            if not ended_state.outcome.is_done.all():
                active_state = concatenate_records([active_state, ended_state[~ended_state.outcome.is_done]])

        free_slot_count = batch_size - len(active_state)
        if free_slot_count and next_index < len(rows):
            new_state = solver.initialize_state(rows[next_index : next_index + free_slot_count], oracle)
            next_index += free_slot_count
            active_state = concatenate_records([active_state, new_state]) if len(active_state) else new_state
        elif len(active_state):
            active_state = executor.run_steps(active_state, block_step_count)
            if progress:
                progress(block_step_count * len(active_state))
        else:
            return merge_rows(finished_rows)
