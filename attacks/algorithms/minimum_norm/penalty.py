"""Shared parts of the penalty attacks, which minimize distance + c * objective in one descent per value of c."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.base import MarginParameters
from attacks.core.host_shortcuts import masked_update
from attacks.core.records import TensorRecord
from attacks.core.settings import define_setting
from attacks.core.state import RowState

MAX_CONSTANT = 1e10
# c times the gradient norm bounds the perturbation. Below this norm, even the default search's last c is too small.
_MIN_GRADIENT_NORM = 1e-3


def define_initial_constant_setting(default: float) -> Any:
    """Return the dataclass field for `initial_c`."""
    return define_setting(default, doc="The first value of c", above=0, at_most=MAX_CONSTANT)


def define_descent_steps_setting(default: int) -> Any:
    """Return the dataclass field for `steps`."""
    return define_setting(default, doc="The number of steps for each value of c", at_least=1, at_most=10**6)


def define_abort_early_setting(default: bool) -> Any:
    """Return the dataclass field for `abort_early`."""
    return define_setting(default, doc="After each tenth of the steps, end the descent unless the loss fell by 0.01%")


@dataclass(frozen=True)
class PenaltyParameters(MarginParameters):
    initial_c: Tensor
    steps: Tensor
    abort_early: Tensor


@dataclass(frozen=True)
class Descent(TensorRecord):
    """The progress of each row at its current value of c. Every tensor has shape (batch_size,).

    Attributes:
        constant: The current c.
        step_index: The steps completed at this c.
        has_succeeded: Whether any iterate at this c was adversarial.
        has_stalled: Whether early abort has ended this descent.
        previous_loss: The loss at the last check of early abort.
        previous_loss_decrease: The decrease of the loss before that check.
    """

    constant: Tensor
    step_index: Tensor
    has_succeeded: Tensor
    has_stalled: Tensor
    previous_loss: Tensor
    previous_loss_decrease: Tensor

    def restart_rows(self, row_mask: Tensor, constant: Tensor) -> "Descent":
        """Start a new descent at `constant` in the rows of `row_mask`."""
        return replace(
            self,
            constant=torch.where(row_mask, constant, self.constant),
            step_index=self.step_index.masked_fill(row_mask, 0),
            has_succeeded=self.has_succeeded & ~row_mask,
            has_stalled=self.has_stalled & ~row_mask,
        )

    def count_step(self, parameters: PenaltyParameters, loss: Tensor) -> tuple["Descent", Tensor]:
        """Return the progress after a step with `loss`, and the mask of rows whose descent has ended."""
        check_interval = (parameters.steps / 10).ceil().long()
        is_checked = parameters.abort_early & (self.step_index % check_interval == 0)
        descent = _check_for_stall(self, is_checked, loss)
        descent = replace(descent, step_index=descent.step_index + 1)
        return descent, descent.has_stalled | (descent.step_index >= parameters.steps)


def create_descent(parameters: PenaltyParameters) -> Descent:
    """Return the progress before the first step at `initial_c`."""
    false_flags = torch.zeros_like(parameters.abort_early)
    return Descent(
        constant=parameters.initial_c,
        step_index=torch.zeros_like(parameters.steps),
        has_succeeded=false_flags,
        has_stalled=false_flags,
        previous_loss=torch.full_like(parameters.initial_c, torch.inf),
        previous_loss_decrease=torch.zeros_like(parameters.initial_c),
    )


@masked_update
def _check_for_stall(descent: Descent, row_mask: Tensor, loss: Tensor) -> Descent:
    is_first_step = descent.step_index == 0
    loss_decrease = descent.previous_loss - loss
    # In tanh space, a black or white pixel needs hundreds of steps to start moving, which is not a stall.
    is_loss_accelerating = ~descent.has_succeeded & (loss_decrease > descent.previous_loss_decrease)
    is_stalled = ~is_first_step & (loss_decrease <= 1e-4 * descent.previous_loss.abs()) & ~is_loss_accelerating
    loss_decrease = loss_decrease.clamp(min=0).masked_fill(is_first_step, 0)
    return replace(
        descent,
        has_stalled=row_mask & is_stalled,
        previous_loss=torch.where(row_mask, loss, descent.previous_loss),
        previous_loss_decrease=torch.where(row_mask, loss_decrease, descent.previous_loss_decrease),
    )


@dataclass(frozen=True)
class PenaltyState[Parameters: PenaltyParameters](RowState[Parameters]):
    descent: Descent


def flag_vanishing_gradient[State: PenaltyState[Any]](state: State, gradient: Tensor) -> State:
    """Record in each unfinished row whether the objective's `gradient` is too small for any c to succeed."""
    return replace(state, outcome=state.outcome.set_vanished_gradient(gradient.norm(dim=1) < _MIN_GRADIENT_NORM))


def record_candidate[State: PenaltyState[Any]](
    state: State, images: Tensor, distance: Tensor, is_adversarial: Tensor, reported_constant: Tensor
) -> State:
    """Keep `images` and `reported_constant` where they are the best solution. Unsolved rows report their last c."""
    outcome, is_improved = state.outcome.update_best_solution(images, distance, is_adversarial)
    is_reported = is_improved | ~(outcome.has_solution | outcome.is_done)
    return replace(
        state,
        outcome=replace(outcome, constant=torch.where(is_reported, reported_constant, outcome.constant)),
        descent=replace(state.descent, has_succeeded=state.descent.has_succeeded | is_adversarial),
    )
