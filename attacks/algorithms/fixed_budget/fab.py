"""The targeted Fast Adaptive Boundary attack, by Croce and Hein (arXiv:1907.02044)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.linalg import vecdot

from attacks.algorithms.fixed_budget.runs import (
    MultiRunAttack,
    RunParameters,
    RunSequence,
    RunSolver,
    compute_target_margin,
    ignore_infeasible_errors,
    record_gradient,
    record_iterate,
)
from attacks.core.losses import compute_margin
from attacks.core.records import select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.models.oracle import Oracle, Query

_OVERSHOOT = 1.05
_MAX_CLEAN_WEIGHT = 0.1
_BACKWARD_STEP_FACTOR = 0.9


@dataclass(frozen=True)
class FABState(RowState[RunParameters]):
    """The iterate `images` may be outside the budget, which `is_feasible` records."""

    images: Tensor
    is_feasible: Tensor
    step_index: Tensor


@dataclass(frozen=True)
class FABSolver(RunSolver[FABState]):
    """One run of FAB towards one class."""

    def initialize_state(self, rows: RowState[RunParameters], oracle: Oracle) -> FABState:
        return FABState(
            **vars(rows),
            images=rows.outcome.best_images,
            is_feasible=torch.ones_like(rows.outcome.is_done),
            step_index=torch.zeros_like(rows.row_indices),
        )

    def run_step(self, state: FABState, oracle: Oracle) -> FABState:
        state = ignore_infeasible_errors(super().run_step(state, oracle), state, state.is_feasible)
        evaluated_state, logits = oracle.compute_logits(state, self._get_candidate_images(state))
        return self.apply_backward_step(ignore_infeasible_errors(evaluated_state, state, state.is_feasible), logits)

    def create_query(self, state: FABState) -> Query:
        return Query(state.images, partial(compute_target_margin, target_classes=state.parameters.target_classes))

    def update_state(self, state: FABState, logits: Tensor, gradient: Tensor) -> FABState:
        """Project the iterate and the clean image onto the linearized boundary, and move to a mixture of the two."""
        clean_images = state.inputs.clean_images
        margins = compute_target_margin(logits, state.inputs.goal, state.parameters.target_classes)
        deficit = state.outcome.margin_threshold - margins
        move = self.ball.find_smallest_move(state.images, gradient, deficit)
        clean_deficit = deficit + vecdot(gradient, state.images - clean_images)
        clean_move = self.ball.find_smallest_move(clean_images, gradient, clean_deficit)

        distance = self.ball.compute_norm(move).clamp(min=1e-8)
        clean_weight = distance / (distance + self.ball.compute_norm(clean_move).clamp(min=1e-8))
        images = state.images.add(move, alpha=_OVERSHOOT).lerp(
            clean_images.add(clean_move, alpha=_OVERSHOOT), clean_weight.clamp(max=_MAX_CLEAN_WEIGHT)[:, None]
        )
        # Where the model is not finite, retreat halfway to the clean image.
        images = select_by_row(deficit.isfinite(), images.clamp(0, 1), (state.images + clean_images) / 2)
        return replace(
            state,
            outcome=record_gradient(state.outcome, gradient),
            images=images,
            is_feasible=self.ball.compute_norm(images - clean_images) <= state.parameters.epsilon,
        )

    def apply_backward_step(self, state: FABState, logits: Tensor) -> FABState:
        """Record the new iterate, and move it towards the clean image where its `logits` are adversarial."""
        margins = compute_margin(logits, state.inputs.goal)
        candidate_images = self._get_candidate_images(state)
        outcome, _ = record_iterate(state.outcome, candidate_images, margins, margins, state.is_feasible)
        is_adversarial = margins > outcome.margin_threshold
        clean_weight = (1 - _BACKWARD_STEP_FACTOR) * is_adversarial.to(margins.dtype)
        step_index = state.step_index + 1
        return replace(
            state,
            outcome=outcome.mark_done(step_index >= self.step_count),
            images=state.images.lerp(state.inputs.clean_images, clean_weight[:, None]),
            step_index=step_index,
        )

    def _get_candidate_images(self, state: FABState) -> Tensor:
        if self.levels is None:
            return state.images
        # The iterate converges to the boundary, which rounding would cross, so the candidate uses the whole budget.
        clean_images = state.inputs.clean_images
        images = clean_images + self.ball.scale_to_radius(state.images - clean_images, state.parameters.epsilon)
        images = self.quantize_images(state, images.clamp(0, 1))
        return select_by_row(state.is_feasible, images, state.images)


@dataclass(frozen=True, kw_only=True)
class FAB(MultiRunAttack):
    """Croce and Hein (2020), in the targeted form of AutoAttack: follow the boundary with each likely wrong class.

    It minimizes the perturbation, and a row stops at the first adversarial iterate within epsilon. The Linf and L2
    projections use Newton's method, where the authors sort.
    """

    name: ClassVar[str] = "fab"

    steps: int = define_setting(100, doc="The number of steps for each target class", at_least=1, at_most=10**6)
    target_count: int = define_setting(9, doc="The number of most likely wrong classes", at_least=1)

    def estimate_step_count(self) -> int:
        return self.target_count * self.steps

    def count_passes_per_step(self) -> tuple[int, int]:
        return 2, 1

    def run_sequence(self, sequence: RunSequence) -> None:
        solver = FABSolver(self.norm, sequence.oracle.levels, self.steps)
        for target_classes in sequence.rank_target_classes(self.target_count).unbind(1):
            indices = sequence.find_remaining_indices()
            if not len(indices):
                return
            sequence.run(solver, indices, target_classes[indices])
