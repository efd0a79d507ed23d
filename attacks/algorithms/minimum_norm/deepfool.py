"""DeepFool, by Moosavi-Dezfooli et al. (arXiv:1511.04599)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.base import MarginParameters, MinimumNormAttack, store_first_solution
from attacks.core.errors import InputError
from attacks.core.losses import compute_logit_difference
from attacks.core.records import select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.models.oracle import Oracle, Query

_MAX_CANDIDATE_CLASS_COUNT = 9


@dataclass(frozen=True)
class DeepFoolParameters(MarginParameters):
    steps: Tensor
    overshoot: Tensor


@dataclass(frozen=True)
class DeepFoolState(RowState[DeepFoolParameters]):
    """`candidate_classes` (batch_size, candidate_count) are the wrong classes with the largest clean logits."""

    candidate_classes: Tensor
    perturbation: Tensor
    step_index: Tensor

    def compute_images(self) -> Tensor:
        """Return the iterate, including the overshoot."""
        return (self.inputs.clean_images + (1 + self.parameters.overshoot[:, None]) * self.perturbation).clamp(0, 1)


@dataclass(frozen=True, kw_only=True)
class DeepFool(MinimumNormAttack):
    """Moosavi-Dezfooli et al. (2016): step to the nearest linearized decision boundary until the class changes.

    As in the authors' code, it uses logits, and considers the nine most likely wrong classes of the clean image.
    Unlike that code, it clamps each iterate to [0, 1].
    """

    name: ClassVar[str] = "deepfool"
    parameter_type = DeepFoolParameters

    steps: int = define_setting(50, doc="The maximum number of steps", at_least=1, at_most=10**6)
    overshoot: float = define_setting(
        0.02, doc="The distance beyond the boundary, as a fraction of the perturbation", at_least=0
    )

    def check_task(self, image_shape: tuple[int, ...], targeted: bool) -> None:
        if targeted:
            raise InputError("deepfool has no targeted form; use `goal: untargeted`, or minnorm")

    def estimate_step_count(self) -> int:
        return self.steps

    def count_passes_per_step(self) -> tuple[int, int]:
        return 1, _MAX_CANDIDATE_CLASS_COUNT

    def initialize_state(self, rows: RowState[DeepFoolParameters], oracle: Oracle) -> DeepFoolState:
        rows, logits, _ = self.evaluate_clean_images(rows, oracle)
        wrong_logits = logits.scatter(1, rows.inputs.goal.labels[:, None], -torch.inf)
        return DeepFoolState(
            **vars(rows),
            candidate_classes=wrong_logits.topk(min(_MAX_CANDIDATE_CLASS_COUNT, logits.shape[1] - 1)).indices,
            perturbation=torch.zeros_like(rows.inputs.clean_images),
            step_index=torch.zeros_like(rows.row_indices),
        )

    def create_query(self, state: DeepFoolState) -> Query:
        losses = [partial(compute_logit_difference, class_indices=column) for column in state.candidate_classes.T]
        return Query(state.compute_images(), losses)

    def update_state(self, state: DeepFoolState, logits: Tensor, gradient: Tensor) -> DeepFoolState:
        outcome = store_first_solution(state, state.compute_images(), logits)
        min_distance = torch.full_like(outcome.margin_threshold, torch.inf)
        step = torch.zeros_like(state.perturbation)
        for class_indices, class_gradient in zip(state.candidate_classes.unbind(1), gradient.unbind(), strict=True):
            gradient_norm = class_gradient.norm(dim=1)
            deficit = outcome.margin_threshold - compute_logit_difference(logits, state.inputs.goal, class_indices)
            distance = (deficit / gradient_norm).nan_to_num(torch.inf, torch.inf)
            # The authors add 1e-4, so that a point on the boundary crosses it.
            class_step = ((distance + 1e-4) / gradient_norm)[:, None] * class_gradient
            step = select_by_row(distance < min_distance, class_step, step)
            min_distance = torch.minimum(distance, min_distance)

        step_index = state.step_index + 1
        outcome = outcome.set_vanished_gradient(min_distance.isinf())
        is_finished = outcome.has_solution | outcome.has_vanished_gradient | (step_index > state.parameters.steps)
        return replace(
            state, outcome=outcome.mark_done(is_finished), perturbation=state.perturbation + step, step_index=step_index
        )
