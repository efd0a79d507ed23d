"""A fast solver for the minimum-norm perturbation with a given margin. docs/minnorm.md gives its equations."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.linalg import vecdot

from attacks.algorithms.minimum_norm.base import MinimumNormAttack
from attacks.algorithms.minimum_norm.minnorm_restarts import (
    LOCAL_RESTART_INDEX,
    advance_phase,
    compute_phase,
    initialize_phase,
)
from attacks.algorithms.minimum_norm.minnorm_schedules import NORM_TYPES, SCHEDULES, StepSchedule
from attacks.algorithms.minimum_norm.minnorm_state import MinNormParameters, MinNormState, get_max_perturbation_scale
from attacks.algorithms.minimum_norm.transfer_gradients import TransferGradients
from attacks.base import AttackProperties
from attacks.core.errors import InputError
from attacks.core.goals import Goal
from attacks.core.host_shortcuts import masked_update
from attacks.core.logits import compute_logit_range
from attacks.core.losses import compute_margin, compute_soft_margin
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.geometry.linf import sample_linf_ball
from attacks.geometry.norm import Norm, ProximalOperator, ProximalProblem
from attacks.gradients import transforms
from attacks.models.oracle import Oracle, Query

# EAD's effective L1 weight is beta / learning rate, initially 100 * beta, and its decision rule favors L2.
# This multiple of beta gives the trade-off between the two norms that EAD reaches when it converges.
_L1_WEIGHT_PER_BETA = 90
# Below this L2 distance, EAD's fixed learning rate is too large to make its iterates sparse, and its effective weight
# falls in proportion to the distance.
_FULL_L1_WEIGHT_DISTANCE = 1.7
_DEFAULT_BETA = 1e-3
_MOMENTUM = 0.3
_LINEARIZATION_ERROR_DECAY = 0.7
_UNSOLVED_SCALE_GROWTH = 1.1
_BISECTION_COUNT = 6
_MIN_DIVISOR = 1e-20


@dataclass(frozen=True, kw_only=True)
class MinNorm(TransferGradients, MinimumNormAttack):
    """advsweep's own solver for the problem of `cw_l2` and `ead`. It adapts the penalty weight within one short run.

    Each step ascends the unit gradient of the margin, preconditioned per pixel as in RMSprop, and then applies the
    proximal operator of the norm. Short restarts search for local minima, and the last steps refine the best one. A row
    gets more restarts the flatter the model is around its clean image.
    No constant depends on the magnitude of the logits or the size of the image.
    """

    name: ClassVar[str] = "minnorm"
    revision: ClassVar[int] = 2
    parameter_type = MinNormParameters

    diversity: float = transforms.define_diversity_setting()
    smoothing: float = transforms.define_smoothing_setting()
    norm: Literal["l2", "elastic", "l1", "linf", "l0"] = define_setting("l2", doc="The distance to minimize")
    beta: float | None = define_setting(
        None, doc="For `elastic`, the weight of L1 on the scale of `ead`; by default 0.001", at_least=0, at_most=1
    )
    steps: int | None = define_setting(
        None,
        doc="The number of gradient steps; by default each row takes as many as it needs",
        at_least=1,
        at_most=10**6,
    )
    clean_share: float = define_setting(
        0.0, doc="Add this fraction of the clean image's margin deficit to the required margin", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta is not None and self.norm != "elastic":
            raise InputError(f"beta has no effect with norm {self.norm}; use it with norm elastic, in a separate entry")

    @property
    def gradient_transforms(self) -> transforms.GradientTransforms:
        return transforms.GradientTransforms(self.diversity > 0, self.smoothing > 0)

    def estimate_step_count(self) -> int:
        return self.steps or SCHEDULES[self.norm].min_step_count

    def get_settings(self) -> dict[str, Any]:
        settings = super().get_settings()
        if self.norm == "elastic" and self.beta is None:
            settings["beta"] = _DEFAULT_BETA
        return settings

    def get_row_parameters(self) -> dict[str, Any]:
        settings = self.get_settings()
        schedule = SCHEDULES[self.norm]
        step_count = self.estimate_step_count()
        steps_per_restart, refinement_step_count = schedule.divide_steps(step_count)
        # The norm of a randomized gradient says nothing about the flatness of the model.
        is_adaptive = self.steps is None and self.diversity == 0 and self.method is None
        return settings | {
            "beta": settings["beta"] or 0.0,
            "steps": step_count,
            "max_step_count": schedule.max_step_count if is_adaptive else step_count,
            "steps_per_restart": steps_per_restart,
            "refinement_step_count": refinement_step_count,
        }

    def get_properties(self) -> AttackProperties:
        return AttackProperties(requires_margin=self.kappa > 0 or self.clean_share > 0)

    def compute_required_margin(self, parameters: MinNormParameters, clean_margin: Tensor) -> Tensor:
        return parameters.kappa + parameters.clean_share * (-clean_margin).nan_to_num(0, 0, 0).clamp(min=0)

    def _create_norm(self, rows: RowState[MinNormParameters], l1_weight: Tensor) -> Norm:
        return NORM_TYPES[self.norm](rows.inputs.channel_count, l1_weight)

    def initialize_state(self, rows: RowState[MinNormParameters], oracle: Oracle) -> MinNormState:
        rows, logits, gradient = self.evaluate_clean_images(rows, oracle)
        clean_images = rows.inputs.clean_images
        clean_margin = compute_margin(logits, rows.inputs.goal)
        lowest_logit, highest_logit = compute_logit_range(logits, clean_margin, gradient)
        logit_range = highest_logit - lowest_logit
        logit_scale = logit_range + self.compute_required_margin(rows.parameters, clean_margin) + gradient.abs().amax(1)
        logit_scale = logit_scale.masked_fill(logit_scale == 0, 1)

        direction, gradient_norm = _split_gradient(gradient / logit_scale[:, None])
        linearized_distance = (rows.outcome.margin_threshold - clean_margin) / logit_scale / gradient_norm
        perturbation_scale = linearized_distance.clamp(1e-6, get_max_perturbation_scale(clean_images))
        l1_weight = compute_l1_weight(rows.parameters.beta, linearized_distance)
        penalty_weight = self._create_norm(rows, l1_weight).estimate_penalty_weight(perturbation_scale, direction)
        zeros = torch.zeros_like(clean_images)
        step_index = torch.zeros_like(rows.row_indices)
        state = MinNormState(
            **vars(rows),
            perturbation=zeros,
            images=clean_images,
            lower_bound=-clean_images,
            upper_bound=1 - clean_images,
            noise=sample_linf_ball(rows.inputs.seeds, clean_images),
            momentum_buffer=zeros,
            second_moment=zeros,
            logit_range=logit_range,
            logit_scale=logit_scale,
            perturbation_scale=perturbation_scale,
            l1_weight=l1_weight,
            penalty_weight=penalty_weight,
            best_penalty_weight=penalty_weight,
            min_penalty_weight=1e-4 * penalty_weight,
            predicted_margin=torch.zeros_like(clean_margin),
            linearization_error=torch.zeros_like(clean_margin),
            clean_gradient_norm=gradient_norm,
            max_gradient_norm=gradient_norm,
            local_distance=torch.full_like(clean_margin, torch.inf),
            step_index=step_index,
            step_count=rows.parameters.steps,
            phase=compute_phase(rows.parameters, step_index, rows.parameters.steps),
        )
        return self._prepare_next_iterate(state)

    def create_query(self, state: MinNormState) -> Query:
        schedule = SCHEDULES[self.norm]
        remaining_fraction = 1 - state.phase.progress
        refinement_factor = schedule.refinement_temperature_factor * remaining_fraction
        temperature = schedule.temperature_fraction * (state.logit_range + state.outcome.margin_threshold)
        temperature = temperature * remaining_fraction * torch.where(state.phase.is_refining, refinement_factor, 1)
        temperature = (temperature / state.logit_scale).clamp(min=_MIN_DIVISOR)

        def compute_loss(logits: Tensor, goal: Goal) -> Tensor:
            return compute_soft_margin(logits / state.logit_scale[:, None], goal, temperature)

        return Query(state.images, compute_loss)

    def update_state(self, state: MinNormState, logits: Tensor, gradient: Tensor) -> MinNormState:
        schedule = SCHEDULES[self.norm]
        norm = self._create_norm(state, state.l1_weight)
        phase = state.phase
        margins = compute_margin(logits, state.inputs.goal)
        is_adversarial = margins > state.outcome.margin_threshold
        direction, gradient_norm = _split_gradient(gradient)
        state = _evaluate_iterate(state, norm, is_adversarial, gradient_norm)
        state, proximal_problem = _take_gradient_step(state, direction, schedule)
        proximal_operator = norm.create_proximal_operator(proximal_problem)

        # At kinks the margin is lower than its linearization, so the target includes the recent error.
        is_converging = phase.is_refining | (phase.progress >= schedule.exploration_fraction)
        linearization_error = (state.predicted_margin - margins).clamp(min=0)
        linearization_error = linearization_error.lerp(state.linearization_error, _LINEARIZATION_ERROR_DECAY)
        linearization_error = linearization_error * (is_converging & ~phase.is_first_step)
        projection = vecdot(direction, state.perturbation)
        margin_deficit = state.outcome.margin_threshold - margins + linearization_error
        target_projection = projection + margin_deficit / state.logit_scale / gradient_norm

        increase_factor = math.exp(schedule.log_weight_step)
        weight = state.penalty_weight * torch.where(
            is_adversarial, increase_factor, math.exp(-schedule.log_weight_step)
        )
        weight = _bisect_penalty_weight(
            weight, is_converging, state.penalty_weight, proximal_operator, direction, target_projection
        )
        if schedule.divergence_ratio:
            is_diverging = state.perturbation.norm(dim=1) > schedule.divergence_ratio * state.perturbation_scale
            is_diverging = is_diverging & (state.perturbation_scale < get_max_perturbation_scale(direction))
            weight = torch.where(is_diverging, torch.maximum(weight, state.penalty_weight * increase_factor), weight)
        weight = weight.clamp(state.min_penalty_weight, 1e8 * state.min_penalty_weight)

        perturbation = proximal_operator(weight)
        predicted_gain = (vecdot(direction, perturbation) - projection) * gradient_norm * state.logit_scale
        state = replace(
            state,
            perturbation=perturbation,
            penalty_weight=weight,
            predicted_margin=margins + predicted_gain,
            linearization_error=linearization_error,
        )
        return self._prepare_next_iterate(advance_phase(state, schedule, norm.distance_exponent))

    def _prepare_next_iterate(self, state: MinNormState) -> MinNormState:
        state = initialize_phase(state, state.phase.is_first_step, SCHEDULES[self.norm])
        return replace(state, images=(state.inputs.clean_images + state.perturbation).clamp_(0, 1))


def compute_l1_weight(beta: Tensor, linearized_distance: Tensor) -> Tensor:
    """Return the weight of L1 in the elastic net of each row, from the L2 distance that its clean gradient predicts."""
    return _L1_WEIGHT_PER_BETA * beta * (linearized_distance / _FULL_L1_WEIGHT_DISTANCE).clamp(0, 1)


def _evaluate_iterate(state: MinNormState, norm: Norm, is_adversarial: Tensor, gradient_norm: Tensor) -> MinNormState:
    """Record the best solution, and its norm as the perturbation scale. Without a solution, the scale grows."""
    distance = norm.compute_distance(state.perturbation)
    outcome, is_improved = state.outcome.update_best_solution(state.images, distance, is_adversarial)
    increased_scale = (_UNSOLVED_SCALE_GROWTH * state.perturbation_scale).clamp(
        max=get_max_perturbation_scale(state.images)
    )
    scale = torch.where(outcome.has_solution, state.perturbation_scale, increased_scale)
    is_local_solution = is_adversarial & (state.phase.restart_index == LOCAL_RESTART_INDEX)
    return replace(
        state,
        max_gradient_norm=torch.maximum(state.max_gradient_norm, gradient_norm),
        local_distance=torch.minimum(state.local_distance, distance.masked_fill(~is_local_solution, torch.inf)),
        outcome=outcome.set_vanished_gradient(gradient_norm <= _MIN_DIVISOR),
        best_penalty_weight=torch.where(is_improved, state.penalty_weight, state.best_penalty_weight),
        perturbation_scale=torch.where(is_improved, state.perturbation.norm(dim=1).clamp(min=1e-6), scale),
    )


def _take_gradient_step(
    state: MinNormState, direction: Tensor, schedule: StepSchedule
) -> tuple[MinNormState, ProximalProblem]:
    """Update the moving averages, and return the proximal problem whose solution is the next iterate."""
    phase = state.phase
    dtype = direction.dtype
    second_moment = state.second_moment.lerp(direction.square(), 1 - schedule.second_moment_decay)
    momentum = _MOMENTUM * (~phase.is_first_step).to(dtype)
    momentum_buffer = direction.lerp(state.momentum_buffer, momentum[:, None])

    late_fraction = schedule.late_step_fraction
    cosine_decay = late_fraction + (1 - late_fraction) * (1 + torch.cos(math.pi * phase.progress)) / 2
    initial_fraction = schedule.refinement_step_fraction
    geometric_decay = initial_fraction * (schedule.final_step_fraction / initial_fraction) ** phase.progress
    step_size = torch.where(phase.is_refining, geometric_decay, cosine_decay)
    step_size = step_size * state.scale_per_pixel(schedule.step_multiplier, schedule.max_step_size)

    bias_correction = 1 - schedule.second_moment_decay ** (state.step_index + 1).to(dtype)
    gradient_floor = schedule.gradient_floor / math.sqrt(direction.shape[1])
    gradient_magnitude = (second_moment / bias_correction[:, None]).sqrt_().add_(gradient_floor)
    preconditioner = gradient_magnitude.div_(step_size[:, None])
    problem = ProximalProblem(
        perturbation=state.perturbation,
        unconstrained_update=state.perturbation + momentum_buffer / preconditioner,
        preconditioner=preconditioner,
        lower_bound=state.lower_bound,
        upper_bound=state.upper_bound,
    )
    return replace(state, momentum_buffer=momentum_buffer, second_moment=second_moment), problem


@masked_update
def _bisect_penalty_weight(
    weight: Tensor,
    row_mask: Tensor,
    previous_weight: Tensor,
    proximal_operator: ProximalOperator,
    direction: Tensor,
    target_projection: Tensor,
) -> Tensor:
    """Find the largest weight within a factor e of `previous_weight` that reaches the target along `direction`."""
    lower_weight = previous_weight / math.e
    for bisection_index in range(_BISECTION_COUNT):
        candidate_weight = lower_weight * math.exp(0.5**bisection_index)
        reaches_target = vecdot(direction, proximal_operator(candidate_weight)) >= target_projection
        lower_weight = torch.where(reaches_target, candidate_weight, lower_weight)
    return torch.where(row_mask, lower_weight, weight)


def _split_gradient(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unit direction and the L2 norm of each row."""
    gradient_norm = gradient.norm(dim=1).clamp(min=_MIN_DIVISOR)
    return gradient / gradient_norm[:, None], gradient_norm
