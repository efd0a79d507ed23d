"""The elastic-net attack of Chen et al. (arXiv:1709.04114)."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm import constant_search, penalty
from attacks.algorithms.minimum_norm.base import MinimumNormAttack
from attacks.algorithms.minimum_norm.prefix_sharing import run_with_prefix_sharing
from attacks.base import AttackProperties
from attacks.core.host_shortcuts import masked_update
from attacks.core.losses import compute_hinge, compute_margin
from attacks.core.records import select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.geometry.l1 import apply_soft_threshold
from attacks.gradients import transforms
from attacks.models.oracle import HingeQuery, Oracle
from attacks.runtime.solver import ProgressCallback


@dataclass(frozen=True)
class EADParameters(transforms.TransformParameters, constant_search.SearchParameters):
    step_size: Tensor
    beta: Tensor


@dataclass(frozen=True)
class EADState(constant_search.SearchState[EADParameters]):
    """The state of FISTA.

    Attributes:
        images: The iterate, with shape (batch_size, feature_count).
        extrapolated_images: The point at which the gradient is computed, which can be outside [0, 1].
        distance: The distance of the iterate under the decision rule.
        loss: The smooth part of the objective at the previous extrapolated point.
    """

    images: Tensor
    extrapolated_images: Tensor
    distance: Tensor
    loss: Tensor

    def reset_optimizer(self, row_mask: Tensor) -> Self:
        return replace(
            self,
            images=select_by_row(row_mask, self.inputs.clean_images, self.images),
            extrapolated_images=select_by_row(row_mask, self.inputs.clean_images, self.extrapolated_images),
        )


def compute_learning_rate(initial_rate: Tensor, step_index: Tensor, step_count: Tensor) -> Tensor:
    """Return the learning rate, which is proportional to the square root of the remaining steps."""
    return initial_rate * (1 - step_index / step_count).sqrt()


@dataclass(frozen=True, kw_only=True)
class EAD(MinimumNormAttack):
    """Chen et al. (2018), as used by Sharma and Chen: projected FISTA on c * hinge + |d|^2 + beta * |d|_1.

    As in the authors' code, the threshold is beta and not beta times the learning rate, so the effective L1 weight is
    beta / learning rate. Early abort, which their experiments disable, is decided separately by each row.
    """

    name: ClassVar[str] = "ead"
    parameter_type = EADParameters
    norm = "elastic"

    initial_c: float = penalty.define_initial_constant_setting(1e-3)
    steps: int = penalty.define_descent_steps_setting(1000)
    abort_early: bool = penalty.define_abort_early_setting(False)
    search_steps: int = constant_search.define_search_steps_setting(9)
    diversity: float = transforms.define_diversity_setting()
    smoothing: float = transforms.define_smoothing_setting()
    step_size: float = define_setting(0.01, doc="The initial learning rate", above=0)
    beta: float = define_setting(
        1e-3, doc="The soft threshold, which makes the perturbation sparse", at_least=0, at_most=1
    )
    rule: Literal["en", "l1"] = define_setting(
        "en", doc="Keep the example with the smallest beta * L1 + L2^2 (`en`), or the smallest L1 (`l1`)"
    )

    def initialize_state(self, rows: RowState[EADParameters], oracle: Oracle) -> EADState:
        rows, _, _ = self.evaluate_clean_images(rows, oracle)
        zeros = torch.zeros_like(rows.parameters.beta)
        return EADState(
            **vars(rows),
            descent=penalty.create_descent(rows.parameters),
            search=constant_search.create_binary_search(rows.parameters),
            images=rows.inputs.clean_images,
            extrapolated_images=rows.inputs.clean_images,
            distance=zeros,
            loss=zeros,
        )

    def run_step(self, state: EADState, oracle: Oracle) -> EADState:
        state = super().run_step(state, oracle)
        # The iterate, not the extrapolated point, is the candidate. Once this c has succeeded, it needs a forward pass
        # only if it would be the best solution.
        needs_evaluation = ~state.descent.has_succeeded | (state.distance < state.outcome.best_distance)
        needs_evaluation = needs_evaluation & ~state.outcome.is_done
        state, logits = oracle.compute_logits(state, state.images, needs_evaluation)
        return self.update_search(state, logits, needs_evaluation)

    def create_query(self, state: EADState) -> HingeQuery:
        return HingeQuery(state.extrapolated_images, is_first_step=state.descent.step_index == 0)

    def update_state(self, state: EADState, logits: Tensor, gradient: Tensor) -> EADState:
        parameters = state.parameters
        clean_images = state.inputs.clean_images
        c = state.descent.constant
        step_index = state.descent.step_index
        extrapolation = state.extrapolated_images - clean_images
        learning_rate = compute_learning_rate(parameters.step_size, step_index, parameters.steps)
        smooth_update = extrapolation - learning_rate[:, None] * (2 * extrapolation + c[:, None] * gradient)
        images = (clean_images + apply_soft_threshold(smooth_update, parameters.beta[:, None])).clamp(0, 1)
        momentum = (step_index + 1) / (step_index + 4)

        perturbation = images - clean_images
        l1_distance = perturbation.abs().sum(1)
        distance = l1_distance if self.rule == "l1" else parameters.beta * l1_distance + perturbation.square().sum(1)
        squared_extrapolation = extrapolation.square().sum(1)
        state = penalty.flag_vanishing_gradient(state, gradient)
        if not self.diversity:
            state = _skip_stationary_descent(state, (l1_distance == 0) & (squared_extrapolation == 0))
        return replace(
            state,
            images=images,
            extrapolated_images=images + momentum[:, None] * (images - state.images),
            distance=distance,
            loss=c * compute_hinge(logits, state.inputs.goal, state.outcome.margin_threshold) + squared_extrapolation,
        )

    def update_search(self, state: EADState, logits: Tensor, is_evaluated: Tensor) -> EADState:
        """Return the state after the second half of a step. This is a pure function, like `update_state`.

        Args:
            state: The result of `update_state`.
            logits: Of `state.images`, with shape (batch_size, class_count).
            is_evaluated: The rows whose logits are valid.
        """
        is_adversarial = is_evaluated & (compute_margin(logits, state.inputs.goal) > state.outcome.margin_threshold)
        state = penalty.record_candidate(state, state.images, state.distance, is_adversarial, state.descent.constant)
        return constant_search.advance_binary_search(state, state.loss)

    def run_rows(
        self, rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
    ) -> RowState[Any]:
        return run_with_prefix_sharing(self, rows, oracle, batch_size, progress)

    @property
    def gradient_transforms(self) -> transforms.GradientTransforms:
        return transforms.GradientTransforms(self.diversity > 0, self.smoothing > 0)

    def get_properties(self) -> AttackProperties:
        update_count = constant_search.count_constant_updates(self.search_steps)
        return replace(super().get_properties(), constant_update_count=update_count)

    def estimate_step_count(self) -> int:
        return self.search_steps * self.steps

    def count_passes_per_step(self) -> tuple[int, int]:
        return 2, 1


@masked_update
def _skip_stationary_descent(state: EADState, row_mask: Tensor) -> EADState:
    """If the threshold cancels a step from the clean image, it also cancels every later step, which is smaller."""
    is_stationary = row_mask & (state.images == state.inputs.clean_images).all(1)
    step_index = torch.where(is_stationary, state.parameters.steps - 1, state.descent.step_index)
    return replace(state, descent=replace(state.descent, step_index=step_index))
