"""Auto-PGD, by Croce and Hein (arXiv:2003.01690), and its L1 form (arXiv:2103.01208)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from attacks.algorithms.fixed_budget.runs import (
    MultiRunAttack,
    RunParameters,
    RunSequence,
    RunSolver,
    compute_target_margin,
    define_eot_samples_setting,
    record_gradient,
    record_iterate,
)
from attacks.core.goals import Goal
from attacks.core.host_shortcuts import masked_update
from attacks.core.losses import compute_margin, compute_signed_cross_entropy
from attacks.core.records import select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.gradients.filters import normalize_gradient, select_largest_signs
from attacks.models.oracle import Oracle, Query

LossName = Literal["cross_entropy", "dlr", "targeted_dlr"]

_L1_RADIUS_MULTIPLIERS = (3, 2)


def compute_apgd_loss(logits: Tensor, goal: Goal, name: LossName, target_classes: Tensor) -> Tensor:
    """Return the loss to maximize. DLR divides a margin by a difference of sorted logits, if there are enough."""
    if name == "cross_entropy":
        return compute_signed_cross_entropy(logits, goal)
    margins = compute_margin(logits, goal) if name == "dlr" else compute_target_margin(logits, goal, target_classes)
    if logits.shape[1] == 2:
        return margins
    top_logits = logits.topk(min(3 if name == "dlr" else 4, logits.shape[1])).values
    return margins / (top_logits[:, 0] - top_logits[:, 2:].mean(1) + 1e-12)


@dataclass(frozen=True)
class APGDState(RowState[RunParameters]):
    """The iterate with the highest loss is `outcome.best_images`, and `best_gradient` is its gradient.

    Attributes:
        images: The iterate, with shape (batch_size, feature_count).
        gradient: Its gradient, once it has been evaluated.
        previous_images: The iterate before it, for the momentum term.
        previous_loss: The loss of that iterate.
        next_checkpoint: The step at which the step size is next reviewed.
        checkpoint_interval: The steps from the last checkpoint to that one.
        increase_count: How often the loss has increased since the last checkpoint.
        checkpoint_value: At the last checkpoint, the best loss; in L1, the number of perturbed features.
        was_reduced: Whether the last checkpoint reduced the step size.
        sparsity: In L1, the fraction of the features that a step changes.
    """

    images: Tensor
    gradient: Tensor
    previous_images: Tensor
    previous_loss: Tensor
    best_gradient: Tensor
    step_size: Tensor
    step_index: Tensor
    next_checkpoint: Tensor
    checkpoint_interval: Tensor
    increase_count: Tensor
    checkpoint_value: Tensor
    was_reduced: Tensor
    sparsity: Tensor


@dataclass(frozen=True)
class APGDSolver(RunSolver[APGDState]):
    """One run of APGD. `is_warm_start` marks the later phases of the L1 radius schedule."""

    loss: LossName
    is_warm_start: bool = False

    def initialize_state(self, rows: RowState[RunParameters], oracle: Oracle) -> APGDState:
        images = rows.outcome.best_images
        epsilon = rows.parameters.epsilon
        zero_counts = torch.zeros_like(rows.row_indices)
        interval = zero_counts + max(int((0.04 if self.norm == "l1" else 0.22) * self.step_count), 1)
        perturbed_counts = torch.full_like(epsilon, images.shape[1])
        sparsity = torch.full_like(epsilon, 0.2)
        if self.is_warm_start:
            perturbed_counts = _count_perturbed_features(rows)
            sparsity = perturbed_counts / (1.5 * images.shape[1])
        return APGDState(
            **vars(rows),
            images=images,
            gradient=torch.zeros_like(images),
            previous_images=images,
            previous_loss=torch.full_like(epsilon, torch.inf),
            best_gradient=torch.zeros_like(images),
            step_size=epsilon if self.norm == "l1" else 2 * epsilon,
            step_index=zero_counts,
            next_checkpoint=interval,
            checkpoint_interval=interval,
            increase_count=zero_counts,
            checkpoint_value=perturbed_counts,
            was_reduced=torch.ones_like(rows.outcome.is_done),
            sparsity=sparsity,
        )

    def create_query(self, state: APGDState) -> Query:
        def compute_loss(logits: Tensor, goal: Goal) -> Tensor:
            return compute_apgd_loss(logits, goal, self.loss, state.parameters.target_classes)

        return Query(self.quantize_images(state, state.images), compute_loss)

    def update_state(self, state: APGDState, logits: Tensor, gradient: Tensor) -> APGDState:
        goal = state.inputs.goal
        loss = compute_apgd_loss(logits, goal, self.loss, state.parameters.target_classes)
        images = self.quantize_images(state, state.images)
        outcome = record_gradient(state.outcome, gradient)
        outcome, is_improved = record_iterate(outcome, images, compute_margin(logits, goal), loss)
        state = replace(
            state,
            outcome=outcome.mark_done(state.step_index >= self.step_count),
            gradient=gradient,
            best_gradient=select_by_row(is_improved, gradient, state.best_gradient),
            increase_count=state.increase_count + (loss > state.previous_loss),
            previous_loss=loss,
        )
        review_checkpoint = _review_sparsity if self.norm == "l1" else _review_step_size
        state = review_checkpoint(state, state.step_index == state.next_checkpoint, self.step_count)
        next_images = self._take_step(state)
        return replace(state, images=next_images, previous_images=state.images, step_index=state.step_index + 1)

    def _take_step(self, state: APGDState) -> Tensor:
        clean_images = state.inputs.clean_images
        epsilon = state.parameters.epsilon
        if self.norm == "l1":
            direction = select_largest_signs(state.gradient, state.sparsity)
        else:
            direction = state.gradient.sign() if self.norm == "linf" else normalize_gradient(state.gradient, 2)
        images = self.ball.project(state.images.addcmul(state.step_size[:, None], direction), clean_images, epsilon)
        if self.norm == "l1":
            return images
        momentum = 0.25 * (state.step_index > 0).to(images.dtype)
        images = images.lerp(2 * state.images - state.previous_images, momentum[:, None])
        return self.ball.project(images, clean_images, epsilon)


def _count_perturbed_features(rows: RowState[RunParameters]) -> Tensor:
    return (rows.outcome.best_images != rows.inputs.clean_images).sum(1).to(rows.parameters.epsilon.dtype)


def _return_to_best_iterate(state: APGDState, row_mask: Tensor) -> APGDState:
    return replace(
        state,
        images=select_by_row(row_mask, state.outcome.best_images, state.images),
        gradient=select_by_row(row_mask, state.best_gradient, state.gradient),
    )


@masked_update
def _review_step_size(state: APGDState, row_mask: Tensor, step_count: int) -> APGDState:
    """Halve the step size where the loss oscillates, or where the best loss has stalled at this step size."""
    best_loss = -state.outcome.best_distance
    is_oscillating = state.increase_count <= 0.75 * state.checkpoint_interval
    has_stalled = ~state.was_reduced & (best_loss <= state.checkpoint_value)
    is_reduced = row_mask & (is_oscillating | has_stalled)
    interval = state.checkpoint_interval - max(int(0.03 * step_count), 1)
    interval = interval.clamp(min=max(int(0.06 * step_count), 1))
    return replace(
        _return_to_best_iterate(state, is_reduced),
        step_size=torch.where(is_reduced, state.step_size / 2, state.step_size),
        next_checkpoint=state.next_checkpoint + interval * row_mask,
        checkpoint_interval=torch.where(row_mask, interval, state.checkpoint_interval),
        increase_count=state.increase_count * ~row_mask,
        checkpoint_value=torch.where(row_mask, best_loss, state.checkpoint_value),
        was_reduced=torch.where(row_mask, is_reduced, state.was_reduced),
    )


@masked_update
def _review_sparsity(state: APGDState, row_mask: Tensor, step_count: int) -> APGDState:
    """Match the step's sparsity to the best iterate. Reset the step size while that is becoming sparser."""
    epsilon = state.parameters.epsilon
    perturbed_counts = _count_perturbed_features(state)
    is_sparser = row_mask & (perturbed_counts < 0.95 * state.checkpoint_value)
    step_size = torch.where(is_sparser, epsilon, torch.maximum(state.step_size / 1.5, epsilon / 10))
    return replace(
        _return_to_best_iterate(state, is_sparser),
        step_size=torch.where(row_mask, step_size, state.step_size),
        next_checkpoint=state.next_checkpoint + state.checkpoint_interval * row_mask,
        checkpoint_value=torch.where(row_mask, perturbed_counts, state.checkpoint_value),
        sparsity=torch.where(row_mask, perturbed_counts / (1.5 * state.images.shape[1]), state.sparsity),
    )


@dataclass(frozen=True, kw_only=True)
class APGD(MultiRunAttack):
    """Croce and Hein (2020): projected gradient ascent with momentum, which halves its step size when progress stops.

    In L1 it takes sparse steps, and spends 30% of the steps at each of 3 and 2 times epsilon. Unlike the authors'
    code, a row stops at its first success, and with too few classes for DLR the loss uses the logits that exist.
    """

    name: ClassVar[str] = "apgd"

    loss: LossName = define_setting(
        "cross_entropy", doc="`cross_entropy`, `dlr`, or `targeted_dlr`, which has one run per target class"
    )
    steps: int = define_setting(100, doc="The number of steps in a run", at_least=1, at_most=10**6)
    restarts: int = define_setting(1, doc="The number of runs, for each target class", at_least=1, at_most=10**4)
    target_count: int = define_setting(9, doc="For `targeted_dlr`, the number of most likely wrong classes", at_least=1)
    eot_samples: int = define_eot_samples_setting()

    @property
    def _target_run_count(self) -> int:
        return self.target_count if self.loss == "targeted_dlr" else 1

    def estimate_step_count(self) -> int:
        return self._target_run_count * self.restarts * (self.steps + 1)

    def run_sequence(self, sequence: RunSequence) -> None:
        for target_classes in sequence.rank_target_classes(self._target_run_count).unbind(1):
            for _ in range(self.restarts):
                indices = sequence.find_remaining_indices()
                if not len(indices):
                    return
                self._run_once(sequence, indices, target_classes[indices])

    def _run_once(self, sequence: RunSequence, indices: Tensor, target_classes: Tensor) -> None:
        solver = APGDSolver(self.norm, sequence.oracle.levels, self.steps, self.loss)
        previous_images = None

        def create_initial_images(rows: RowState[RunParameters]) -> Tensor:
            images = previous_images
            if images is None:
                noise = solver.ball.sample_noise(rows.inputs.seeds, rows.inputs.clean_images)
                if self.norm != "l1":
                    noise = solver.ball.scale_to_radius(noise, rows.parameters.epsilon)
                images = rows.inputs.clean_images + noise
            return solver.ball.project(images, rows.inputs.clean_images, rows.parameters.epsilon)

        if self.norm == "l1":
            phase_step_count = math.ceil(0.3 * self.steps)
            solver = replace(solver, step_count=max(self.steps - 2 * phase_step_count, 1), is_warm_start=True)
            phase_solver = replace(solver, levels=None, step_count=phase_step_count)
            for multiplier in _L1_RADIUS_MULTIPLIERS:
                outcome = sequence.run(phase_solver, indices, target_classes, create_initial_images, multiplier)
                previous_images = outcome.best_images
        sequence.run(solver, indices, target_classes, create_initial_images)
