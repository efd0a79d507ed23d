"""A shorter search on c is a prefix of a longer one, so rows that differ only in `search_steps` share one run."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.constant_search import (
    MIN_REPEATING_SEARCH_STEPS,
    SearchParameters,
    SearchState,
    start_next_descent,
)
from attacks.core.state import RowState, merge_rows
from attacks.models.oracle import Oracle
from attacks.runtime.batch_loop import run_solver
from attacks.runtime.solver import ProgressCallback, Solver

_NO_SUCCESSOR = -1


def run_with_prefix_sharing[State: SearchState[Any]](
    solver: Solver[State], rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
) -> RowState[Any]:
    """As `run_solver`. Each row has the outcome and the pass counts that it would have had alone."""
    original_indices = rows.row_indices
    rows = replace(rows, row_indices=torch.arange(len(rows), device=original_indices.device))
    successor_indices = _find_successor_indices(rows)
    sharing = _PrefixSharing(solver, rows.parameters.search_steps, successor_indices)
    shortest_rows = rows[~torch.isin(rows.row_indices, successor_indices)]
    longest_rows = run_solver(solver, shortest_rows, oracle, batch_size, progress, sharing.restart_finished_rows)
    return replace(merge_rows([longest_rows, *sharing.completed_prefixes]), row_indices=original_indices)


def _find_successor_indices(rows: RowState[SearchParameters]) -> Tensor:
    """Return for each row the index of the next longer search that starts with it, or `_NO_SUCCESSOR`."""
    # The seed is a hash of the pixels and the target.
    key_columns = [rows.inputs.seeds, rows.inputs.goal.labels]
    key_columns += [values for name, values in vars(rows.parameters).items() if name != "search_steps"]
    groups = defaultdict(list)
    for index, key in enumerate(zip(*(column.tolist() for column in key_columns), strict=True)):
        groups[key].append(index)

    search_steps = rows.parameters.search_steps.tolist()
    successor_indices = [_NO_SUCCESSOR] * len(rows)
    for indices in groups.values():
        for shorter_index, longer_index in pairwise(sorted(indices, key=search_steps.__getitem__)):
            # A search whose last descent repeats an earlier c is not a prefix.
            if search_steps[shorter_index] < MIN_REPEATING_SEARCH_STEPS:
                successor_indices[shorter_index] = longer_index
    return torch.tensor(successor_indices, device=rows.row_indices.device)


class _PrefixSharing[State: SearchState[Any]]:
    """When a search ends, records its outcome and continues it as its successor."""

    def __init__(self, solver: Solver[State], search_steps: Tensor, successor_indices: Tensor) -> None:
        self._solver = solver
        self._search_steps = search_steps
        self._successor_indices = successor_indices
        self.completed_prefixes: list[RowState[Any]] = []

    def restart_finished_rows(self, state: State, oracle: Oracle) -> State:
        state = self._solver.restart_finished_rows(state, oracle)
        while True:
            successor_indices = self._successor_indices[state.row_indices]
            is_continued = state.outcome.is_done & (successor_indices != _NO_SUCCESSOR)
            if not is_continued.any():
                return state
            self.completed_prefixes.append(state.drop_solver_variables()[is_continued])
            row_indices = torch.where(is_continued, successor_indices, state.row_indices)
            parameters = replace(state.parameters, search_steps=self._search_steps[row_indices])
            state = start_next_descent(replace(state, row_indices=row_indices, parameters=parameters), is_continued)
