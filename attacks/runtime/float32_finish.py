"""What follows a search in reduced precision: correcting its solutions in float32, and finding the rows to repeat."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attacks.core.losses import compute_margin
from attacks.core.state import RowState, merge_rows
from attacks.evaluation import Verdict
from attacks.models.oracle import Oracle

# A perturbation is enlarged to within this fraction of its size beyond the float32 boundary.
_GROWTH_TOLERANCE = 5e-4
_MAX_INTERPOLATION_COUNT = 8
# A failure within this multiple of the measured margin error could have been a success in float32.
_NEAR_MISS_ERROR_COUNT = 4


def enlarge_solutions(rows: RowState[Any], oracle: Oracle, max_growth: float, batch_size: int) -> RowState[Any]:
    """Scale each perturbation by the smallest factor, from 1 to 1 + `max_growth`, that exceeds the margin threshold.

    Scaling preserves the support and the direction, so it suits every norm. A row without such a factor loses its
    solution. The factor is found by regula falsi, because the margin is nearly linear on so short an interval.
    """
    solutions = rows.outcome.best_images
    forward_pass_count = rows.oracle_state.forward_pass_count.clone()

    def create_images(row_mask: Tensor | slice, growth: Tensor) -> Tensor:
        perturbation = solutions[row_mask] - rows.inputs.clean_images[row_mask]
        return solutions[row_mask].addcmul(growth[row_mask, None], perturbation).clamp_(0, 1)

    def compute_excess_margin(row_mask: Tensor, growth: Tensor) -> Tensor:
        """Return the margin minus its threshold, which is NaN outside `row_mask`."""
        excess_margin = torch.full_like(growth, torch.nan)
        if row_mask.any():
            selected_rows = rows[row_mask]
            _, logits = oracle.compute_logits_in_batches(selected_rows, create_images(row_mask, growth), batch_size)
            margins = compute_margin(logits, selected_rows.inputs.goal)
            excess_margin[row_mask] = margins - selected_rows.outcome.margin_threshold
            forward_pass_count.add_(row_mask)
        return excess_margin

    lower_growth = torch.zeros_like(rows.outcome.margin_threshold)
    lower_excess = compute_excess_margin(rows.outcome.has_solution, lower_growth)
    is_valid = lower_excess > 0
    upper_growth = torch.full_like(lower_growth, max_growth).masked_fill(is_valid, 0)
    upper_excess = compute_excess_margin((lower_excess <= 0) & (max_growth > 0), upper_growth)
    is_bracketed = upper_excess > 0
    for _ in range(_MAX_INTERPOLATION_COUNT):
        root = lower_growth.lerp(upper_growth, lower_excess / (lower_excess - upper_excess))
        growth = root + _GROWTH_TOLERANCE / 2
        excess_margin = compute_excess_margin(is_bracketed & (upper_growth - root > _GROWTH_TOLERANCE), growth)
        upper_growth = torch.where(excess_margin > 0, growth, upper_growth)
        upper_excess = torch.where(excess_margin > 0, excess_margin, upper_excess)
        lower_growth = torch.where(excess_margin <= 0, growth, lower_growth)
        lower_excess = torch.where(excess_margin <= 0, excess_margin, lower_excess)

    best_images = create_images(slice(None), upper_growth)
    return replace(
        rows,
        outcome=replace(rows.outcome, best_images=best_images, has_solution=is_valid | is_bracketed),
        oracle_state=replace(rows.oracle_state, forward_pass_count=forward_pass_count),
    )


def find_inconclusive_rows(
    rows: RowState[Any], verdict: Verdict, kappas: Tensor, has_fixed_budget: Tensor, margin_error: float
) -> Tensor:
    """Return the mask of the errors and failures that the reduced precision may have caused.

    Args:
        rows: The finished rows.
        verdict: The float32 evaluation of their best images on the model of the search.
        kappas: The required margins, with shape (row_count,).
        has_fixed_budget: The rows whose failure has an image, and so a margin that shows how close it came.
        margin_error: The measured error of the reduced precision.
    """
    outcome = rows.outcome
    is_failure = ~(outcome.has_solution & verdict.meets(kappas))
    is_clear_miss = torch.maximum(verdict.margin, outcome.best_margin) < kappas - _NEAR_MISS_ERROR_COUNT * margin_error
    is_conclusive = has_fixed_budget & is_clear_miss & ~outcome.has_vanished_gradient
    return rows.oracle_state.has_non_finite_values | (is_failure & ~is_conclusive)


def replace_repeated_rows(rows: RowState[Any], repeated_rows: RowState[Any], is_repeated: Tensor) -> RowState[Any]:
    """Return `rows` with those in `is_repeated` replaced by `repeated_rows`. The passes of both searches count."""
    first_counts = rows.oracle_state[is_repeated]
    oracle_state = replace(
        repeated_rows.oracle_state,
        forward_pass_count=first_counts.forward_pass_count + repeated_rows.oracle_state.forward_pass_count,
        backward_pass_count=first_counts.backward_pass_count + repeated_rows.oracle_state.backward_pass_count,
    )
    return merge_rows([rows[~is_repeated], replace(repeated_rows, oracle_state=oracle_state)])
