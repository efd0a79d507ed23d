"""The run of `maxmargin`: projected ascent on a margin, with a cosine step size and a shrinking radius."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from attacks.algorithms.fixed_budget.runs import (
    RunParameters,
    RunSolver,
    compute_target_margin,
    ignore_infeasible_errors,
    record_gradient,
    record_iterate,
)
from attacks.core.goals import Goal
from attacks.core.losses import compute_margin, compute_soft_margin
from attacks.core.state import RowState
from attacks.gradients.filters import normalize_gradient
from attacks.models.oracle import Oracle, Query

_FINAL_STEP_FRACTION = 0.02
_MOMENTUM = 0.25
_L1_STEP_MULTIPLIER = 2.0
# The fraction of a run in which its radius shrinks to epsilon.
_SHRINKING_FRACTION = 0.55


@dataclass(frozen=True)
class MarginAscentState(RowState[RunParameters]):
    """`images` (batch_size, feature_count) is the iterate, and `direction` the moving average of the unit gradient."""

    images: Tensor
    direction: Tensor
    step_index: Tensor


@dataclass(frozen=True)
class MarginAscentSolver(RunSolver[MarginAscentState]):
    """One run of `step_count` evaluations.

    Attributes:
        step_multiplier: The first step size, as a multiple of the radius.
        temperature: If positive, the loss is a soft margin over all classes, whose temperature starts at this multiple
            of the row's logit range. Otherwise it is the margin of `target_classes`.
        radius_multiplier: The first radius, as a multiple of epsilon.
    """

    step_multiplier: float
    temperature: float = 0.0
    radius_multiplier: float = 1.0

    def initialize_state(self, rows: RowState[RunParameters], oracle: Oracle) -> MarginAscentState:
        step_index = torch.zeros_like(rows.row_indices)
        images = self._project(rows, rows.outcome.best_images, step_index)
        return MarginAscentState(**vars(rows), images=images, direction=torch.zeros_like(images), step_index=step_index)

    def _get_progress(self, rows: RowState[RunParameters], step_index: Tensor) -> Tensor:
        return (step_index.to(rows.parameters.epsilon.dtype) / (self.step_count - 1)).clamp(max=1)

    def _get_radius(self, rows: RowState[RunParameters], step_index: Tensor) -> Tensor:
        if self.radius_multiplier == 1:
            return rows.parameters.epsilon
        exponent = (1 - self._get_progress(rows, step_index) / _SHRINKING_FRACTION).clamp(min=0)
        radius: Tensor = rows.parameters.epsilon * self.radius_multiplier**exponent
        return radius

    def _project(self, rows: RowState[RunParameters], images: Tensor, step_index: Tensor) -> Tensor:
        if self.norm == "l2":
            # Clamping first keeps the budget from being spent on values that the box removes.
            images = images.clamp(0, 1)
        return self.ball.project(images, rows.inputs.clean_images, self._get_radius(rows, step_index))

    def _is_feasible(self, state: MarginAscentState) -> Tensor:
        return self._get_radius(state, state.step_index) <= state.parameters.epsilon

    def _get_candidate_images(self, state: MarginAscentState) -> tuple[Tensor, Tensor]:
        is_feasible = self._is_feasible(state)
        return self.quantize_feasible_images(state, state.images, is_feasible), is_feasible

    def run_step(self, state: MarginAscentState, oracle: Oracle) -> MarginAscentState:
        next_state = super().run_step(state, oracle)
        if self.radius_multiplier == 1:
            return next_state
        return ignore_infeasible_errors(next_state, state, self._is_feasible(state))

    def create_query(self, state: MarginAscentState) -> Query:
        images, _ = self._get_candidate_images(state)
        if not self.temperature:
            return Query(images, partial(compute_target_margin, target_classes=state.parameters.target_classes))

        def compute_loss(logits: Tensor, goal: Goal) -> Tensor:
            temperature = self.temperature * (1 - self._get_progress(state, state.step_index))
            return compute_soft_margin(logits, goal, (temperature * state.parameters.logit_range).clamp(min=1e-20))

        return Query(images, compute_loss)

    def update_state(self, state: MarginAscentState, logits: Tensor, gradient: Tensor) -> MarginAscentState:
        margins = compute_margin(logits, state.inputs.goal)
        images, is_feasible = self._get_candidate_images(state)
        outcome, _ = record_iterate(record_gradient(state.outcome, gradient), images, margins, margins, is_feasible)

        direction = normalize_gradient(gradient, 2).lerp_(state.direction, _MOMENTUM)
        decay = (1 + torch.cos(math.pi * self._get_progress(state, state.step_index))) / 2
        step_size = self.step_multiplier * (_FINAL_STEP_FRACTION + (1 - _FINAL_STEP_FRACTION) * decay)
        radius = self._get_radius(state, state.step_index)
        if self.norm == "linf":
            step = direction.sign()
        else:
            # A value that is held at a bound of the box takes no part of the step.
            step = direction * (state.images.add(direction.sign(), alpha=1e-3).clamp_(0, 1) - state.images).abs_()
            step = normalize_gradient(step, 2 if self.norm == "l2" else torch.inf)
        # The projection onto an L1 ball keeps only the largest values, so each must be able to cross the box.
        step_size = step_size * (_L1_STEP_MULTIPLIER * radius.clamp(max=1) if self.norm == "l1" else radius)
        step_index = state.step_index + 1
        return replace(
            state,
            outcome=outcome.mark_done(step_index >= self.step_count),
            images=self._project(state, state.images.addcmul(step_size[:, None], step), step_index),
            direction=direction,
            step_index=step_index,
        )
