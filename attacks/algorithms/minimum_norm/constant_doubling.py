"""The outer loop of `cw_l0` and `cw_linf`: tighten a constraint after a success, and double c after a failure."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm import penalty
from attacks.algorithms.minimum_norm.base import MinimumNormAttack
from attacks.algorithms.minimum_norm.cw_l2 import convert_to_tanh_space
from attacks.core.errors import InputError
from attacks.core.host_shortcuts import masked_update
from attacks.core.optimizers import AdamState, create_adam_state
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.models.oracle import Oracle


def define_max_constant_setting(default: float) -> Any:
    """Return the dataclass field for `largest_c`."""
    return define_setting(default, doc="Stop when c exceeds this value", above=0, at_most=penalty.MAX_CONSTANT)


@dataclass(frozen=True)
class DoublingParameters(penalty.PenaltyParameters):
    largest_c: Tensor
    step_size: Tensor


@dataclass(frozen=True)
class DoublingState(penalty.PenaltyState[DoublingParameters]):
    """Adam on `w` (batch_size, feature_count), the image in tanh space. Each descent continues from the last one."""

    w: Tensor
    tanh_w: Tensor
    adam: AdamState


@dataclass(frozen=True, kw_only=True)
class DoublingAttack(MinimumNormAttack):
    """The settings and the initial state that `cw_l0` and `cw_linf` share."""

    parameter_type = DoublingParameters

    initial_c: float = penalty.define_initial_constant_setting(1e-3)
    steps: int = penalty.define_descent_steps_setting(1000)
    abort_early: bool = penalty.define_abort_early_setting(True)
    largest_c: float = define_max_constant_setting(2e6)
    step_size: float = define_setting(0.01, doc="Adam's learning rate", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.initial_c > self.largest_c:
            raise InputError(f"initial_c must be at most largest_c ({self.largest_c:g}), got {self.initial_c:g}")

    def estimate_step_count(self) -> int:
        # Successful descents end early, so the failed ones dominate.
        return self.steps * (5 + math.ceil(math.log2(self.largest_c / self.initial_c)))

    def initialize_state(self, rows: RowState[DoublingParameters], oracle: Oracle) -> DoublingState:
        rows, _, _ = self.evaluate_clean_images(rows, oracle)
        w = convert_to_tanh_space(rows.inputs.clean_images)
        descent = penalty.create_descent(rows.parameters)
        return DoublingState(**vars(rows), descent=descent, w=w, tanh_w=w.tanh(), adam=create_adam_state(w))


def advance_doubling[State: DoublingState](state: State, loss: Tensor, is_solved: Tensor) -> State:
    """Count a step with `loss`, and start a new descent in the rows that are solved or whose descent failed."""
    descent, has_ended = state.descent.count_step(state.parameters, loss)
    return _start_next_descent(replace(state, descent=descent), has_ended | is_solved, is_solved)


@masked_update
def _start_next_descent[State: DoublingState](state: State, row_mask: Tensor, is_solved: Tensor) -> State:
    constant = state.descent.constant
    descent = state.descent.restart_rows(row_mask, torch.where(is_solved, constant, 2 * constant))
    outcome = state.outcome.mark_done(descent.constant > state.parameters.largest_c)
    return replace(state, outcome=outcome, descent=descent, adam=state.adam.reset_moments(row_mask))
