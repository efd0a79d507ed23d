"""Carlini and Wagner's L2 attack, from "Towards Evaluating the Robustness of Neural Networks" (arXiv:1608.04644).

For a clean image x and a constant c, it solves

    minimize over w:  |x' - x|^2 + c * f(x')
    where             x'    = (tanh w + 1) / 2              keeps the image in [0, 1]
                      f(x') = max(kappa - margin(x'), 0)    is the paper's f6

by Adam on w, with the gradient (2 (x' - x) + c * df/dx') * dx'/dw. A binary search finds the smallest c that succeeds.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm import constant_search, penalty
from attacks.algorithms.minimum_norm.base import MinimumNormAttack
from attacks.algorithms.minimum_norm.objectives import ObjectiveName, compute_objective
from attacks.algorithms.minimum_norm.prefix_sharing import run_with_prefix_sharing
from attacks.base import AttackProperties
from attacks.core.losses import Loss, compute_margin
from attacks.core.optimizers import AdamState, create_adam_state
from attacks.core.records import select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.geometry.l2 import sample_l2_ball
from attacks.gradients import transforms
from attacks.models.oracle import HingeQuery, Oracle, Query
from attacks.runtime.solver import ProgressCallback


def convert_to_tanh_space(images: Tensor) -> Tensor:
    """Return w for `images`. The authors' factor keeps it finite for black and white pixels."""
    return torch.atanh((2 * images - 1) * 0.999999)


def convert_from_tanh_space(tanh_w: Tensor) -> Tensor:
    """Return the images (tanh w + 1) / 2."""
    return (tanh_w + 1).div_(2)


def compute_tanh_space_derivative(tanh_w: Tensor) -> Tensor:
    """Return the derivative of the images with respect to w, (1 - tanh^2 w) / 2."""
    return tanh_w.square().sub_(1).div_(-2)


@dataclass(frozen=True)
class CarliniWagnerL2Parameters(transforms.TransformParameters, constant_search.SearchParameters):
    step_size: Tensor
    restarts: Tensor


@dataclass(frozen=True)
class CarliniWagnerL2State(constant_search.SearchState[CarliniWagnerL2Parameters]):
    """The optimization variable `w` has shape (batch_size, feature_count). Every descent starts at `initial_w`."""

    w: Tensor
    tanh_w: Tensor
    initial_w: Tensor
    adam: AdamState
    search_count: Tensor

    def reset_optimizer(self, row_mask: Tensor) -> Self:
        w = select_by_row(row_mask, self.initial_w, self.w)
        return replace(self, w=w, tanh_w=w.tanh(), adam=self.adam.reset_moments(row_mask))


@dataclass(frozen=True, kw_only=True)
class CarliniWagnerL2(MinimumNormAttack):
    """Carlini and Wagner (2017): Adam on |d|^2 + c * max(kappa - margin, 0), with x + d = (tanh w + 1) / 2.

    The authors' code aborts early on the loss of a whole batch. Here each row decides separately, and does not abort
    while its loss is decreasing at an increasing rate, as it does from a black or white image.
    """

    name: ClassVar[str] = "cw_l2"
    parameter_type = CarliniWagnerL2Parameters

    initial_c: float = penalty.define_initial_constant_setting(1e-3)
    steps: int = penalty.define_descent_steps_setting(1000)
    abort_early: bool = penalty.define_abort_early_setting(True)
    search_steps: int = constant_search.define_search_steps_setting(9)
    diversity: float = transforms.define_diversity_setting()
    smoothing: float = transforms.define_smoothing_setting()
    step_size: float = define_setting(0.01, doc="Adam's learning rate", above=0)
    objective: ObjectiveName = define_setting("f6", doc="The paper's `f1` to `f7`; `f6` is the hinge on the logits")
    box: Literal["tanh", "projected", "clipped"] = define_setting(
        "tanh", doc="The method for the box constraint: `tanh`, `projected` or `clipped`"
    )
    restarts: int = define_setting(
        1, doc="The total number of searches; later ones start within the best distance", at_least=1, at_most=1000
    )

    def initialize_state(self, rows: RowState[CarliniWagnerL2Parameters], oracle: Oracle) -> CarliniWagnerL2State:
        rows, _, _ = self.evaluate_clean_images(rows, oracle)
        return self._start_search(rows, rows.inputs.clean_images, torch.ones_like(rows.row_indices))

    def create_query(self, state: CarliniWagnerL2State) -> Query | HingeQuery:
        images = self._compute_images(state)
        if self.objective == "f6":
            return HingeQuery(images, is_first_step=state.descent.step_index == 0)
        return Query(images, self._get_objective(state))

    def update_state(self, state: CarliniWagnerL2State, logits: Tensor, gradient: Tensor) -> CarliniWagnerL2State:
        clean_images = state.inputs.clean_images
        c = state.descent.constant
        images = self._compute_images(state)
        perturbation = images - clean_images
        distance = perturbation.square().sum(1)
        margin_deficit = state.outcome.margin_threshold - compute_margin(logits, state.inputs.goal)
        state = penalty.flag_vanishing_gradient(state, gradient)
        state = penalty.record_candidate(state, images, distance, margin_deficit < 0, c)

        if self.box == "clipped":
            # Only the objective sees the clamped image, so outside [0, 1] only the distance has a gradient.
            perturbation = state.w - clean_images
            distance = perturbation.square().sum(1)
            gradient = gradient * (state.w == images)
        if self.objective == "f6":
            loss = distance + c * margin_deficit.relu()
        else:
            loss = distance + c * self._get_objective(state)(logits, state.inputs.goal)
        loss_gradient = 2 * perturbation + c[:, None] * gradient
        if self.box == "tanh":
            loss_gradient = loss_gradient * compute_tanh_space_derivative(state.tanh_w)

        adam, update = state.adam.compute_update(loss_gradient, state.parameters.step_size, state.descent.step_index)
        w = state.w - update
        if self.box == "projected":
            w = w.clamp(0, 1)
        return constant_search.advance_binary_search(replace(state, w=w, tanh_w=w.tanh(), adam=adam), loss)

    def restart_finished_rows(self, state: CarliniWagnerL2State, oracle: Oracle) -> CarliniWagnerL2State:
        is_done = (state.search_count >= state.parameters.restarts) | (state.outcome.best_distance == 0)
        if is_done.all():
            return state
        # A row without a solution has no best distance, and uses a radius of 1.
        radius = state.outcome.best_distance.sqrt().nan_to_num(posinf=1.0)
        noise = sample_l2_ball(state.inputs.seeds + state.search_count, state.inputs.clean_images)
        initial_images = (state.inputs.clean_images + radius[:, None] * noise).clamp(0, 1)
        rows = replace(state.drop_solver_variables(), outcome=replace(state.outcome, is_done=is_done))
        return self._start_search(rows, initial_images, state.search_count + 1)

    def _compute_images(self, state: CarliniWagnerL2State) -> Tensor:
        return convert_from_tanh_space(state.tanh_w) if self.box == "tanh" else state.w.clamp(0, 1)

    def _get_objective(self, state: CarliniWagnerL2State) -> Loss:
        # The objective is active up to the threshold, because an iterate at exactly kappa would be rejected.
        return partial(compute_objective, name=self.objective, margin_threshold=state.outcome.margin_threshold)

    def _start_search(
        self, rows: RowState[CarliniWagnerL2Parameters], initial_images: Tensor, search_count: Tensor
    ) -> CarliniWagnerL2State:
        w = convert_to_tanh_space(initial_images) if self.box == "tanh" else initial_images
        return CarliniWagnerL2State(
            **vars(rows),
            descent=penalty.create_descent(rows.parameters),
            search=constant_search.create_binary_search(rows.parameters),
            w=w,
            tanh_w=w.tanh(),
            initial_w=w,
            adam=create_adam_state(w),
            search_count=search_count,
        )

    def run_rows(
        self, rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
    ) -> RowState[Any]:
        if self.restarts > 1:
            # A restart depends on the result of the whole search, so no search is a prefix of another.
            return super().run_rows(rows, oracle, batch_size, progress)
        return run_with_prefix_sharing(self, rows, oracle, batch_size, progress)

    @property
    def batch_key(self) -> tuple[object, ...]:
        return (*super().batch_key, self.restarts > 1)

    @property
    def gradient_transforms(self) -> transforms.GradientTransforms:
        return transforms.GradientTransforms(self.diversity > 0, self.smoothing > 0)

    def get_properties(self) -> AttackProperties:
        update_count = constant_search.count_constant_updates(self.search_steps)
        return replace(super().get_properties(), constant_update_count=update_count)

    def estimate_step_count(self) -> int:
        return self.restarts * self.search_steps * self.steps
