"""The base class of the attacks that minimize the perturbation subject to a margin."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from attacks.base import Attack
from attacks.core.logits import compute_margin_threshold
from attacks.core.losses import compute_margin
from attacks.core.records import TensorRecord
from attacks.core.settings import define_setting
from attacks.core.state import Outcome, RowState
from attacks.models.oracle import Oracle, Query
from attacks.runtime.float32_finish import enlarge_solutions
from attacks.runtime.quantization_repair import quantize_and_repair


@dataclass(frozen=True)
class MarginParameters(TensorRecord):
    """The per-row parameter of every minimum-norm attack."""

    kappa: Tensor


@dataclass(frozen=True, kw_only=True)
class MinimumNormAttack(Attack):
    """Searches for the smallest perturbation with a margin of `kappa`. A row that fails has no image."""

    has_fixed_budget: ClassVar[bool] = False
    parameter_type: ClassVar[type[TensorRecord]] = MarginParameters
    # The fraction by which the float32 finish may enlarge a perturbation. A row that needs more is repeated in float32.
    max_finish_growth: ClassVar[float] = 0.05

    kappa: float = define_setting(0.0, doc="The required margin on the source model, in logits", at_least=0)

    def increase_margin(self, increment: float) -> Attack:
        return replace(self, kappa=self.kappa + increment)

    def compute_required_margin(self, parameters: Any, clean_margin: Tensor) -> Tensor:
        """Return the margin that each row must reach, with shape (batch_size,)."""
        kappa: Tensor = parameters.kappa
        return kappa

    def evaluate_clean_images[Rows: RowState[Any]](self, rows: Rows, oracle: Oracle) -> tuple[Rows, Tensor, Tensor]:
        """Set the margin threshold, and finish the rows whose clean image already exceeds it.

        Returns:
            The updated rows, the clean logits (batch_size, class_count), and the gradient of the clean margin.
        """
        rows, logits, gradient = oracle.evaluate_query(rows, Query(rows.inputs.clean_images))
        clean_margin = compute_margin(logits, rows.inputs.goal)
        required_margin = self.compute_required_margin(rows.parameters, clean_margin)
        margin_threshold = compute_margin_threshold(required_margin, logits, clean_margin, gradient)
        # A search in reduced precision must not miss a float32 solution. `finish_solutions` restores the threshold.
        margin_threshold = margin_threshold - oracle.margin_error
        is_adversarial = clean_margin > margin_threshold
        outcome = replace(
            rows.outcome,
            margin_threshold=margin_threshold,
            has_solution=is_adversarial,
            best_distance=rows.outcome.best_distance.masked_fill(is_adversarial, 0),
        )
        outcome = outcome.mark_done(is_adversarial | rows.oracle_state.has_non_finite_values)
        return replace(rows, outcome=outcome), logits, gradient

    def finish_solutions(
        self, rows: RowState[Any], oracle: Oracle, margin_error: float, batch_size: int
    ) -> RowState[Any]:
        outcome = replace(rows.outcome, margin_threshold=rows.outcome.margin_threshold + margin_error)
        return enlarge_solutions(replace(rows, outcome=outcome), oracle, self.max_finish_growth, batch_size)

    def quantize_solutions(self, rows: RowState[Any], oracle: Oracle, levels: int, batch_size: int) -> RowState[Any]:
        return quantize_and_repair(rows, oracle, self.norm, levels, batch_size)


def store_first_solution(state: RowState[Any], images: Tensor, logits: Tensor) -> Outcome:
    """Return the outcome with `images` stored in the rows without a solution whose `logits` exceed the threshold."""
    is_adversarial = compute_margin(logits, state.inputs.goal) > state.outcome.margin_threshold
    distance = torch.zeros_like(state.outcome.best_distance)
    outcome, _ = state.outcome.update_best_solution(images, distance, is_adversarial)
    return outcome
