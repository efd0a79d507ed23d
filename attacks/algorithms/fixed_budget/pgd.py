"""FGSM, I-FGM and PGD. They remain as published, so a saturated softmax stops them, which they report."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from attacks.algorithms.fixed_budget.base import BudgetAttack, BudgetParameters
from attacks.core.logits import compute_margin_threshold
from attacks.core.losses import Loss, compute_margin, compute_signed_cross_entropy
from attacks.core.records import TensorRecord, select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import Outcome, RowState
from attacks.geometry.l2 import project_onto_l2_ball, sample_l2_ball
from attacks.geometry.linf import compute_linf_bounds, sample_linf_ball, take_signed_step
from attacks.gradients.filters import accumulate_momentum, normalize_gradient
from attacks.gradients.saturation import find_saturated_rows, flag_zero_gradient
from attacks.gradients.transforms import (
    GradientTransforms,
    TransformParameters,
    define_diversity_setting,
    define_smoothing_setting,
)
from attacks.models.oracle import Oracle, Query


@dataclass(frozen=True)
class AscentParameters(TransformParameters, BudgetParameters):
    steps: Tensor
    step_size: Tensor
    momentum: Tensor


@dataclass(frozen=True)
class PGDParameters(AscentParameters):
    restarts: Tensor


@dataclass(frozen=True)
class AscentState[Parameters: AscentParameters](RowState[Parameters]):
    """The iterate is `outcome.best_images`. The bounds and the buffer have shape (batch_size, feature_count)."""

    lower_bound: Tensor
    upper_bound: Tensor
    momentum_buffer: Tensor
    step_index: Tensor
    is_saturated: Tensor


@dataclass(frozen=True)
class PGDState(AscentState[PGDParameters]):
    """Adds the best final iterate of the completed runs, and whether each row may still stop at its first success."""

    completed_run_count: Tensor
    best_run_images: Tensor
    best_run_margin: Tensor
    may_stop_early: Tensor


@dataclass(frozen=True, kw_only=True)
class _ProjectedAscent(BudgetAttack):
    """Steps of a fixed size along the gradient of a loss, projected onto the budget. The result is the last iterate."""

    parameter_type: ClassVar[type[TensorRecord]] = AscentParameters

    diversity: float = define_diversity_setting()
    smoothing: float = define_smoothing_setting()
    loss: Literal["cross_entropy", "margin"] = define_setting(
        "cross_entropy", doc="`cross_entropy`, or `margin`, which does not saturate"
    )

    @property
    def gradient_transforms(self) -> GradientTransforms:
        return GradientTransforms(self.diversity > 0, self.smoothing > 0)

    @property
    def _loss_function(self) -> Loss:
        return compute_margin if self.loss == "margin" else compute_signed_cross_entropy

    @property
    def _uses_momentum(self) -> bool:
        return False

    def initialize_state(self, rows: RowState[Any], oracle: Oracle) -> AscentState[Any]:
        clean_images = rows.inputs.clean_images
        lower_bound, upper_bound = compute_linf_bounds(clean_images, rows.parameters.epsilon[:, None])
        rows = replace(rows, outcome=replace(rows.outcome, has_solution=torch.ones_like(rows.outcome.is_done)))
        return AscentState(
            **vars(rows),
            lower_bound=lower_bound,
            upper_bound=upper_bound,
            momentum_buffer=torch.zeros_like(clean_images),
            step_index=torch.zeros_like(rows.row_indices),
            is_saturated=torch.zeros_like(rows.outcome.is_done),
        )

    def create_query(self, state: AscentState[AscentParameters]) -> Query:
        return Query(state.outcome.best_images, self._loss_function)

    def update_state(
        self, state: AscentState[AscentParameters], logits: Tensor, gradient: Tensor
    ) -> AscentState[AscentParameters]:
        parameters = state.parameters
        margins = compute_margin(logits, state.inputs.goal)
        is_saturated = find_saturated_rows(logits, state.inputs.goal, margins, self._loss_function)
        state = replace(
            state,
            outcome=flag_zero_gradient(state.outcome, margins, gradient),
            is_saturated=torch.where(state.outcome.is_done, state.is_saturated, is_saturated),
        )
        state = replace(state, outcome=self._stop_successful_rows(state, logits, margins, gradient))
        is_done = state.outcome.is_done

        direction = gradient
        if self._uses_momentum:
            direction = accumulate_momentum(state.momentum_buffer, gradient, parameters.momentum)
            state = replace(state, momentum_buffer=select_by_row(is_done, state.momentum_buffer, direction))
        images = state.outcome.best_images
        step_size = parameters.step_size[:, None]
        if self.norm == "linf":
            next_images = take_signed_step(images, direction, step_size, state.lower_bound, state.upper_bound)
        else:
            next_images = images + step_size * normalize_gradient(direction, 2)
            next_images = project_onto_l2_ball(next_images, state.inputs.clean_images, parameters.epsilon)

        step_index = state.step_index + ~is_done
        outcome = replace(state.outcome, best_images=select_by_row(is_done, images, next_images))
        return replace(state, outcome=outcome.mark_done(step_index >= parameters.steps), step_index=step_index)

    def _stop_successful_rows(self, state: Any, logits: Tensor, margins: Tensor, gradient: Tensor) -> Outcome:
        outcome: Outcome = state.outcome
        return outcome

    def restart_finished_rows(self, state: Any, oracle: Oracle) -> Any:
        return self._check_saturation(state, oracle)

    def _check_saturation[State: AscentState[Any]](self, state: State, oracle: Oracle) -> State:
        """A confident model also saturates, so report it only if the linearized margin can cross the boundary."""
        needs_saturation_check = state.is_saturated & ~state.outcome.has_vanished_gradient
        if not needs_saturation_check.any():
            return state
        clean_images = state.inputs.clean_images
        state, logits, gradient = oracle.evaluate_query(state, Query(clean_images, row_mask=needs_saturation_check))
        lower_gains = gradient * (state.lower_bound - clean_images)
        upper_gains = gradient * (state.upper_bound - clean_images)
        max_gain = torch.maximum(lower_gains, upper_gains).sum(1)
        if self.norm == "l2":
            max_gain = torch.minimum(max_gain, state.parameters.epsilon * gradient.norm(dim=1))
        is_reachable = needs_saturation_check & (compute_margin(logits, state.inputs.goal) + max_gain > 0)
        has_vanished_gradient = state.outcome.has_vanished_gradient | is_reachable
        return replace(state, outcome=replace(state.outcome, has_vanished_gradient=has_vanished_gradient))


@dataclass(frozen=True, kw_only=True)
class FGSM(_ProjectedAscent):
    """Goodfellow et al. (2015): one step of size epsilon along the sign of the cross-entropy gradient."""

    name: ClassVar[str] = "fgsm"

    def get_row_parameters(self) -> dict[str, Any]:
        return self.get_settings() | {"steps": 1, "step_size": self.epsilon, "momentum": 0.0}

    def estimate_step_count(self) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class IFGM(_ProjectedAscent):
    """Kurakin et al. (2017): signed gradient steps from the clean image. The defaults are Sharma and Chen's."""

    name: ClassVar[str] = "ifgm"
    # The sum of the default step sizes, as a multiple of epsilon.
    step_size_multiplier: ClassVar[int] = 1

    steps: int = define_setting(40, doc="The number of steps", at_least=1, at_most=10**6)
    step_size: float | None = define_setting(
        None, doc="The size of a step; by default epsilon / steps for `ifgm`, and twice that for `pgd`", above=0
    )
    momentum: float = define_setting(
        0.0, doc="The decay factor of the accumulated gradient; Dong et al. use 1", at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_pixel_units("step_size", self.step_size or 0)

    @property
    def batch_key(self) -> tuple[object, ...]:
        return (*super().batch_key, self._uses_momentum)

    @property
    def _uses_momentum(self) -> bool:
        return self.momentum > 0

    def get_settings(self) -> dict[str, Any]:
        step_size = self.step_size or self.step_size_multiplier * self.epsilon / self.steps
        return super().get_settings() | {"step_size": step_size}

    def estimate_step_count(self) -> int:
        return self.steps


@dataclass(frozen=True, kw_only=True)
class PGD(IFGM):
    """Madry et al. (2018): signed gradient steps from a random point within the budget.

    The default steps are those of Sharma and Chen, not of Madry et al. With restarts, each row keeps the run that ends
    with the largest margin.
    """

    name: ClassVar[str] = "pgd"
    step_size_multiplier: ClassVar[int] = 2
    parameter_type = PGDParameters

    restarts: int = define_setting(
        1, doc="The total number of runs, each from its own random point", at_least=1, at_most=10**4
    )
    stop_early: bool = define_setting(
        False,
        doc="Stop a row at its first success. This is faster for robust accuracy, but the examples rarely transfer",
    )

    def estimate_step_count(self) -> int:
        return self.steps * self.restarts

    def increase_margin(self, increment: float) -> "PGD":
        return replace(self, stop_early=False)

    def initialize_state(self, rows: RowState[PGDParameters], oracle: Oracle) -> PGDState:
        state = PGDState(
            **vars(super().initialize_state(rows, oracle)),
            completed_run_count=torch.zeros_like(rows.row_indices),
            best_run_images=rows.inputs.clean_images,
            best_run_margin=torch.full_like(rows.parameters.epsilon, -torch.inf),
            may_stop_early=torch.full_like(rows.outcome.is_done, self.stop_early),
        )
        return replace(state, outcome=replace(state.outcome, best_images=self._sample_initial_images(state)))

    def _sample_initial_images(self, state: PGDState) -> Tensor:
        sample_ball = sample_linf_ball if self.norm == "linf" else sample_l2_ball
        noise = sample_ball(state.inputs.seeds + state.completed_run_count, state.inputs.clean_images)
        images = state.inputs.clean_images + state.parameters.epsilon[:, None] * noise
        return images.clamp(state.lower_bound, state.upper_bound)

    def _stop_successful_rows(self, state: PGDState, logits: Tensor, margins: Tensor, gradient: Tensor) -> Outcome:
        if not self.stop_early:
            return state.outcome
        threshold = compute_margin_threshold(0.0, logits, margins, gradient)
        threshold = torch.where(state.outcome.is_done, state.outcome.margin_threshold, threshold)
        outcome = replace(state.outcome, margin_threshold=threshold)
        return outcome.mark_done(state.may_stop_early & (margins > threshold))

    def restart_finished_rows(self, state: PGDState, oracle: Oracle) -> PGDState:
        state = self._check_saturation(state, oracle)
        has_completed_run = state.step_index >= state.parameters.steps
        has_several_runs = has_completed_run & (state.parameters.restarts > 1)
        if has_several_runs.any():
            state = self._start_next_run(state, has_several_runs, oracle)
        if oracle.levels and not has_completed_run.all():
            state = self._resume_unquantizable_rows(state, ~has_completed_run, oracle, oracle.levels)
        return state

    def _start_next_run(self, state: PGDState, row_mask: Tensor, oracle: Oracle) -> PGDState:
        """Record the completed run of the rows in `row_mask`. After its last run, a row takes its best image."""
        images = state.outcome.best_images
        state, logits = oracle.compute_logits(state, images, row_mask)
        margins = compute_margin(logits, state.inputs.goal).masked_fill(~row_mask, -torch.inf)
        state = replace(
            state,
            best_run_images=select_by_row(margins <= state.best_run_margin, state.best_run_images, images),
            best_run_margin=torch.maximum(margins, state.best_run_margin),
            completed_run_count=state.completed_run_count + row_mask,
            momentum_buffer=state.momentum_buffer * ~row_mask[:, None],
            step_index=state.step_index * ~row_mask,
        )
        is_done = ~row_mask | (state.completed_run_count >= state.parameters.restarts)
        next_images = select_by_row(is_done, state.best_run_images, self._sample_initial_images(state))
        outcome = replace(state.outcome, best_images=select_by_row(row_mask, next_images, images), is_done=is_done)
        return replace(state, outcome=outcome)

    def _resume_unquantizable_rows(self, state: PGDState, row_mask: Tensor, oracle: Oracle, levels: int) -> PGDState:
        """Continue to the last step in the rows of `row_mask` whose early success fails after quantization."""
        state, logits = oracle.compute_logits(state, self.quantize_best_images(state, levels), row_mask)
        is_resumed = row_mask & (compute_margin(logits, state.inputs.goal) <= state.outcome.margin_threshold)
        outcome = replace(state.outcome, is_done=state.outcome.is_done & ~is_resumed)
        return replace(state, outcome=outcome, may_stop_early=state.may_stop_early & ~is_resumed)
