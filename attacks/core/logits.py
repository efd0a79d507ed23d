"""Interpreting a model's output: ensemble members, masked classes and the floating-point tolerance of a margin."""

from typing import NamedTuple

import torch
from torch import Tensor

from attacks.core.goals import Goal
from attacks.core.losses import compute_margin

_MASK_GAP_RATIO = 10


class EnsembleLogits(NamedTuple):
    """The output of an ensemble with `fusion="every"`, with shape (member_count, batch_size, class_count)."""

    logits: Tensor


def select_worst_case_logits(output: Tensor | EnsembleLogits, goal: Goal) -> Tensor:
    """Return logits (batch_size, class_count). For an ensemble, each row has those of its lowest-margin member."""
    if not isinstance(output, EnsembleLogits):
        return output
    margins = torch.stack([compute_margin(logits.detach(), goal) for logits in output.logits])
    # Selecting a member with non-finite logits exposes the error in that row.
    member_indices = margins.masked_fill(~output.logits.isfinite().all(2), -torch.inf).argmin(0)
    return output.logits.take_along_dim(member_indices[None, :, None], 0)[0]


def average_member_logits(output: Tensor | EnsembleLogits) -> Tensor:
    """Return logits (batch_size, class_count), for callers that have no goal by which to select a member."""
    return output.logits.mean(0) if isinstance(output, EnsembleLogits) else output


def _find_lowest_relevant_logit(logits: Tensor, scale: Tensor) -> Tensor:
    """Return the lowest logit of each row above its first gap that indicates masked classes, with shape (batch_size,).

    Such a gap exceeds `_MASK_GAP_RATIO` times the sum of `scale` and the range of the logits above it.
    """
    sorted_logits = logits.sort(1, descending=True).values
    upper_logits = sorted_logits[:, :-1]
    gaps = upper_logits - sorted_logits[:, 1:]
    is_mask_gap = gaps > _MASK_GAP_RATIO * (sorted_logits[:, :1] - upper_logits + scale[:, None])
    return torch.maximum(upper_logits.masked_fill(~is_mask_gap, -torch.inf).amax(1), sorted_logits[:, -1])


def find_unmasked_classes(logits: Tensor) -> Tensor:
    """Return a mask of shape (class_count,) that is False for classes that a large negative logit disables.

    `logits` (batch_size, class_count) should come from several images. At least two classes are unmasked.
    """
    logits = logits.nan_to_num(0.0)
    top_logits = logits.topk(2).values
    # The lower bound keeps a model whose logits are all nearly equal from counting as masked.
    scale = (top_logits[:, 0] - top_logits[:, 1]).amax().clamp(min=1).expand(len(logits))
    return (logits >= _find_lowest_relevant_logit(logits, scale)[:, None]).any(0)


def compute_logit_range(logits: Tensor, margins: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lowest and highest logit of each row, ignoring masked classes that cannot affect its margin.

    Args:
        logits: Shape (batch_size, class_count).
        margins: Shape (batch_size,).
        gradient: Of the margins, with shape (batch_size, feature_count).
    """
    return _find_lowest_relevant_logit(logits, margins.abs() + gradient.norm(dim=1)), logits.amax(1)


def compute_margin_threshold(kappa: Tensor | float, logits: Tensor, margins: Tensor, gradient: Tensor) -> Tensor:
    """Return `kappa` plus a floating-point tolerance, with shape (batch_size,). See `compute_logit_range`.

    The summation order depends on the batch size, so the margin can differ between the attack and the evaluation.
    """
    lowest_logit, highest_logit = compute_logit_range(logits, margins, gradient)
    magnitude = torch.maximum(lowest_logit.abs(), highest_logit.abs()) + 2 * gradient.abs().amax(1)
    return (kappa + 1e-6 * magnitude + 2e-5 * (highest_logit - lowest_logit + kappa)).nan_to_num()
