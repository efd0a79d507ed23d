"""The binary search on c of `cw_l2`, `ead` and `lbfgs`. c is multiplied by 10 until a success, and then bisected."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.penalty import MAX_CONSTANT, PenaltyParameters, PenaltyState
from attacks.core.host_shortcuts import masked_update
from attacks.core.records import TensorRecord
from attacks.core.settings import define_setting

# From this number of search steps, the last descent repeats the smallest c that succeeded.
MIN_REPEATING_SEARCH_STEPS = 10


def define_search_steps_setting(default: int) -> Any:
    """Return the dataclass field for `search_steps`."""
    return define_setting(default, doc="The number of values of c to try", at_least=1, at_most=100)


def count_constant_updates(search_steps: int) -> int:
    """Return how often a search of `search_steps` descents moves to a new value of c."""
    return search_steps - 2 if search_steps >= MIN_REPEATING_SEARCH_STEPS else search_steps - 1


@dataclass(frozen=True)
class SearchParameters(PenaltyParameters):
    search_steps: Tensor


@dataclass(frozen=True)
class ConstantBinarySearch(TensorRecord):
    """The largest c that failed, the smallest c that succeeded, and the number of completed descents."""

    lower_bound: Tensor
    upper_bound: Tensor
    descent_count: Tensor


def create_binary_search(parameters: SearchParameters) -> ConstantBinarySearch:
    """Return the search before its first descent."""
    return ConstantBinarySearch(
        lower_bound=torch.zeros_like(parameters.initial_c),
        upper_bound=torch.full_like(parameters.initial_c, torch.inf),
        descent_count=torch.zeros_like(parameters.steps),
    )


@dataclass(frozen=True)
class SearchState[Parameters: SearchParameters](PenaltyState[Parameters], ABC):
    """The state of an attack with a binary search. A subclass adds the variables of its optimizer."""

    search: ConstantBinarySearch

    @abstractmethod
    def reset_optimizer(self, row_mask: Tensor) -> Self:
        """Return the state with the optimizer at its initial point in the rows of `row_mask`."""


def advance_binary_search[State: SearchState[Any]](state: State, loss: Tensor) -> State:
    """Count a step with `loss` (batch_size,). Where the descent ends, select the next c or finish the row."""
    descent, has_ended = state.descent.count_step(state.parameters, loss)
    return _complete_descent(replace(state, descent=descent), has_ended & ~state.outcome.is_done)


@masked_update
def _complete_descent[State: SearchState[Any]](state: State, row_mask: Tensor) -> State:
    descent = state.descent
    lower_bound = torch.where(row_mask & ~descent.has_succeeded, descent.constant, state.search.lower_bound)
    upper_bound = torch.where(row_mask & descent.has_succeeded, descent.constant, state.search.upper_bound)
    next_constant = torch.where(upper_bound.isinf(), 10 * descent.constant, (lower_bound + upper_bound) / 2)
    state = replace(
        state,
        search=ConstantBinarySearch(lower_bound, upper_bound, state.search.descent_count + row_mask),
        descent=replace(descent, constant=torch.where(row_mask, next_constant, descent.constant)),
    )
    return start_next_descent(state, row_mask)


def start_next_descent[State: SearchState[Any]](state: State, row_mask: Tensor) -> State:
    """In the rows of `row_mask`, start the next descent if `search_steps` allows one, and otherwise finish the row."""
    search_steps = state.parameters.search_steps
    descent_count = state.search.descent_count
    is_repeating = (search_steps >= MIN_REPEATING_SEARCH_STEPS) & (descent_count == search_steps - 1)
    constant = torch.where(is_repeating, state.search.upper_bound, state.descent.constant).clamp(max=MAX_CONSTANT)
    # A row with no descent was already adversarial without a perturbation.
    is_complete = (descent_count >= search_steps) | (descent_count == 0) | state.oracle_state.has_non_finite_values
    state = replace(
        state,
        outcome=replace(state.outcome, is_done=torch.where(row_mask, is_complete, state.outcome.is_done)),
        descent=state.descent.restart_rows(row_mask, constant),
    )
    return state.reset_optimizer(row_mask)
