"""The box-constrained L-BFGS attack of Szegedy et al. (arXiv:1312.6199)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.linalg import vecdot

from attacks.algorithms.minimum_norm import constant_search, penalty
from attacks.algorithms.minimum_norm.base import MinimumNormAttack
from attacks.algorithms.minimum_norm.objectives import compute_objective
from attacks.algorithms.minimum_norm.prefix_sharing import run_with_prefix_sharing
from attacks.base import AttackProperties
from attacks.core.losses import Loss, compute_margin
from attacks.core.records import select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.models.oracle import Oracle, Query
from attacks.runtime.solver import ProgressCallback

_HISTORY_LENGTH = 5
_MIN_CURVATURE = 1e-12
_BACKTRACKING_FACTOR = 0.3


@dataclass(frozen=True)
class LBFGSState(constant_search.SearchState[constant_search.SearchParameters]):
    """The state of L-BFGS.

    Attributes:
        images: The last accepted iterate, with shape (batch_size, feature_count).
        loss: The loss at `images`.
        loss_gradient: Its gradient.
        proposed_step: The step from `images` that the next query evaluates.
        step_history: Accepted steps, newest first, with shape (batch_size, history_length, feature_count).
        gradient_difference_history: The corresponding differences of the gradient.
    """

    images: Tensor
    loss: Tensor
    loss_gradient: Tensor
    proposed_step: Tensor
    step_history: Tensor
    gradient_difference_history: Tensor

    def reset_optimizer(self, row_mask: Tensor) -> Self:
        is_retained = ~row_mask[:, None]
        return replace(
            self,
            images=select_by_row(row_mask, self.inputs.clean_images, self.images),
            proposed_step=self.proposed_step * is_retained,
            step_history=self.step_history * is_retained[:, None],
            gradient_difference_history=self.gradient_difference_history * is_retained[:, None],
        )

    def compute_proposed_images(self) -> Tensor:
        """Return the point that the next query evaluates."""
        return (self.images + self.proposed_step).clamp(0, 1)

    def get_objective(self) -> Loss:
        """Return the cross-entropy, which is 0 at the margin threshold."""
        return partial(compute_objective, name="f5", margin_threshold=self.outcome.margin_threshold)


@dataclass(frozen=True, kw_only=True)
class LBFGS(MinimumNormAttack):
    """Szegedy et al. (2014): L-BFGS on c * |d|^2 + cross-entropy within [0, 1], with a binary search on c.

    Here c multiplies the distance, so the search runs on 1 / c. The solver is projected L-BFGS with backtracking and
    one model pass per step, so that rows can share a batch. The cross-entropy is computed from the logits, and so has
    a gradient on a distilled model.
    """

    name: ClassVar[str] = "lbfgs"
    parameter_type = constant_search.SearchParameters

    initial_c: float = define_setting(100.0, doc="The first value of c", at_least=1 / penalty.MAX_CONSTANT)
    steps: int = penalty.define_descent_steps_setting(40)
    abort_early: bool = penalty.define_abort_early_setting(False)
    search_steps: int = constant_search.define_search_steps_setting(15)

    def initialize_state(self, rows: RowState[constant_search.SearchParameters], oracle: Oracle) -> LBFGSState:
        rows = replace(rows, parameters=replace(rows.parameters, initial_c=1 / rows.parameters.initial_c))
        rows, _, _ = self.evaluate_clean_images(rows, oracle)
        clean_images = rows.inputs.clean_images
        empty_history = clean_images.new_zeros(len(rows), _HISTORY_LENGTH, clean_images.shape[1])
        return LBFGSState(
            **vars(rows),
            descent=penalty.create_descent(rows.parameters),
            search=constant_search.create_binary_search(rows.parameters),
            images=clean_images,
            loss=torch.zeros_like(rows.parameters.initial_c),
            loss_gradient=torch.zeros_like(clean_images),
            proposed_step=torch.zeros_like(clean_images),
            step_history=empty_history,
            gradient_difference_history=empty_history,
        )

    def create_query(self, state: LBFGSState) -> Query:
        return Query(state.compute_proposed_images(), state.get_objective())

    def update_state(self, state: LBFGSState, logits: Tensor, gradient: Tensor) -> LBFGSState:
        objective_weight = state.descent.constant
        images = state.compute_proposed_images()
        perturbation = images - state.inputs.clean_images
        distance = perturbation.square().sum(1)
        is_adversarial = compute_margin(logits, state.inputs.goal) > state.outcome.margin_threshold
        state = penalty.flag_vanishing_gradient(state, gradient)
        state = penalty.record_candidate(state, images, distance, is_adversarial, 1 / objective_weight)

        loss = distance + objective_weight * state.get_objective()(logits, state.inputs.goal)
        loss_gradient = 2 * perturbation + objective_weight[:, None] * gradient
        step = images - state.images
        gradient_difference = loss_gradient - state.loss_gradient
        meets_armijo_condition = loss <= state.loss + 1e-4 * vecdot(state.loss_gradient, step)
        is_accepted = (state.descent.step_index == 0) | meets_armijo_condition
        is_recorded = is_accepted & (vecdot(step, gradient_difference) > _MIN_CURVATURE)
        state = replace(
            state,
            images=select_by_row(is_accepted, images, state.images),
            loss=torch.where(is_accepted, loss, state.loss),
            loss_gradient=select_by_row(is_accepted, loss_gradient, state.loss_gradient),
            step_history=_prepend_entry(state.step_history, step, is_recorded),
            gradient_difference_history=_prepend_entry(
                state.gradient_difference_history, gradient_difference, is_recorded
            ),
        )
        proposed_step = select_by_row(is_accepted, _compute_step(state), _BACKTRACKING_FACTOR * state.proposed_step)
        return constant_search.advance_binary_search(replace(state, proposed_step=proposed_step), state.loss)

    def run_rows(
        self, rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
    ) -> RowState[Any]:
        return run_with_prefix_sharing(self, rows, oracle, batch_size, progress)

    @property
    def supports_reduced_precision(self) -> bool:
        # The line search and the curvature estimate use differences that are smaller than the rounding error.
        return False

    def get_properties(self) -> AttackProperties:
        update_count = constant_search.count_constant_updates(self.search_steps)
        return replace(super().get_properties(), constant_weights_distance=True, constant_update_count=update_count)

    def estimate_step_count(self) -> int:
        return self.search_steps * self.steps


def _prepend_entry(history: Tensor, entry: Tensor, row_mask: Tensor) -> Tensor:
    return torch.where(row_mask[:, None, None], torch.cat([entry[:, None], history[:, :-1]], 1), history)


def _compute_step(state: LBFGSState) -> Tensor:
    """Run the two-loop recursion on the pixels that are not held at a bound."""
    is_at_lower_bound = (state.images <= 0) & (state.loss_gradient > 0)
    is_at_upper_bound = (state.images >= 1) & (state.loss_gradient < 0)
    is_free = ~(is_at_lower_bound | is_at_upper_bound)
    steps = state.step_history * is_free[:, None]
    gradient_differences = state.gradient_difference_history * is_free[:, None]
    direction = state.loss_gradient * is_free

    curvatures = vecdot(steps, gradient_differences)
    is_valid = curvatures > _MIN_CURVATURE
    inverse_curvatures = is_valid / curvatures.clamp(min=_MIN_CURVATURE)
    # Without a history, use the Hessian of the distance alone, and limit the step to a norm of 1.
    initial_scale = 1 / direction.norm(dim=1).clamp(min=2)
    scale = torch.where(is_valid[:, 0], curvatures[:, 0] / gradient_differences[:, 0].square().sum(1), initial_scale)

    coefficients = []
    for index in range(_HISTORY_LENGTH):
        coefficients.append(inverse_curvatures[:, index] * vecdot(steps[:, index], direction))
        direction = direction - coefficients[index][:, None] * gradient_differences[:, index]
    direction = scale[:, None] * direction
    for index in reversed(range(_HISTORY_LENGTH)):
        correction = inverse_curvatures[:, index] * vecdot(gradient_differences[:, index], direction)
        direction = direction + (coefficients[index] - correction)[:, None] * steps[:, index]
    return -direction
