"""Estimating the distance to each class from the clean gradients, and testing how far that estimate can be trusted.

Nothing here depends on epsilon, so the rows of an epsilon grid share it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot

from attacks.algorithms.fixed_budget.runs import RunSequence, compute_target_margin, ignore_infeasible_errors
from attacks.core.losses import compute_margin
from attacks.core.records import TensorRecord, concatenate_records, select_by_row
from attacks.core.state import OracleState, RowState
from attacks.geometry.balls import Ball
from attacks.gradients.filters import normalize_gradient
from attacks.models.oracle import Oracle, Query

# The probe lies this far along the way to the nearest linearized boundary, so that it is usually adversarial.
_PROBE_OVERSHOOT = 1.25
# At or below this cosine between the gradients at the clean image and at the probe, the linearity is 0.
_MIN_COSINE = 0.25
_MAX_GAIN_ERROR = 0.5


@dataclass(frozen=True)
class LinearScreen(TensorRecord):
    """The linear model of each row.

    Attributes:
        classes: The candidate classes, nearest first, with shape (row_count, candidate_count).
        distances: The distances to their linearized boundaries within [0, 1].
        linearity: From 0 to 1, how well the linear model predicted the margin and the gradient at the probe.
        probe_images: A point just beyond the nearest linearized boundary, with shape (row_count, feature_count).
        probe_margin: The margin there.
        oracle_state: The passes so far, including those of the screen.
    """

    classes: Tensor
    distances: Tensor
    linearity: Tensor
    probe_images: Tensor
    probe_margin: Tensor
    oracle_state: OracleState


def screen_rows(sequence: RunSequence, indices: Tensor, ball: Ball, candidate_count: int) -> LinearScreen:
    """Return the screen of the rows at `indices`, computed once for each distinct image, label, target and seed."""
    inputs = sequence.rows.inputs
    keys = torch.stack([inputs.seeds[indices], inputs.goal.labels[indices]], 1)
    distinct_keys, group_indices = keys.unique(dim=0, return_inverse=True)
    first_indices = indices.new_zeros(len(distinct_keys)).scatter_reduce(
        0, group_indices, indices, "amin", include_self=False
    )
    classes = sequence.rank_target_classes(candidate_count)
    screens = [
        _screen_batch(sequence.rows[batch_indices], classes[batch_indices], sequence.oracle, ball)
        for batch_indices in first_indices.split(sequence.batch_size)
    ]
    return concatenate_records(screens)[group_indices]


def _screen_batch(rows: RowState[Any], classes: Tensor, oracle: Oracle, ball: Ball) -> LinearScreen:
    clean_images = rows.inputs.clean_images
    goal = rows.inputs.goal
    losses = [partial(compute_target_margin, target_classes=column) for column in classes.T]
    rows, logits, gradients = oracle.evaluate_query(rows, Query(clean_images, losses))

    class_distances = []
    min_distance = torch.full_like(rows.outcome.margin_threshold, torch.inf)
    nearest_move = nearest_gradient = torch.zeros_like(clean_images)
    for loss, gradient in zip(losses, gradients, strict=True):
        deficit = rows.outcome.margin_threshold - loss(logits, goal)
        move = ball.find_smallest_move(clean_images, gradient, deficit)
        # Where the box prevents the whole gain, the distance is extrapolated.
        distance = (ball.compute_norm(move) * deficit / vecdot(gradient, move)).nan_to_num(
            torch.inf, torch.inf, torch.inf
        )
        is_nearest = distance < min_distance
        nearest_move = select_by_row(is_nearest, move, nearest_move)
        nearest_gradient = select_by_row(is_nearest, gradient, nearest_gradient)
        min_distance = torch.minimum(distance, min_distance)
        class_distances.append(distance)
    distances, order = torch.stack(class_distances, 1).sort(dim=1, stable=True)
    classes = classes.gather(1, order)

    probe_images = clean_images.add(nearest_move, alpha=_PROBE_OVERSHOOT).clamp_(0, 1)
    compute_loss = partial(compute_target_margin, target_classes=classes[:, 0])
    probed_rows, probe_logits, probe_gradient = oracle.evaluate_query(rows, Query(probe_images, compute_loss))
    gain = compute_loss(probe_logits, goal) - compute_loss(logits, goal)
    gain_error = (gain / vecdot(nearest_gradient, probe_images - clean_images) - 1).abs()
    cosine = vecdot(normalize_gradient(nearest_gradient, 2), normalize_gradient(probe_gradient, 2))
    # The probe can be outside the budget, so a non-finite value there is not an error of the row.
    is_valid = ~probed_rows.oracle_state.has_non_finite_values
    linearity = ((cosine - _MIN_COSINE) / (1 - _MIN_COSINE)).clamp(0, 1) * (is_valid & (gain_error < _MAX_GAIN_ERROR))
    return LinearScreen(
        classes=classes,
        distances=distances,
        linearity=linearity,
        probe_images=probe_images,
        probe_margin=compute_margin(probe_logits, goal).masked_fill(~is_valid, -torch.inf),
        oracle_state=ignore_infeasible_errors(probed_rows, rows, is_feasible=False).oracle_state,
    )
