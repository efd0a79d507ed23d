"""The Jacobian-based saliency map attack of Papernot et al. (arXiv:1511.07528)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.base import MarginParameters, MinimumNormAttack, store_first_solution
from attacks.core.errors import InputError
from attacks.core.goals import Goal
from attacks.core.host_shortcuts import estimate_max_true_count
from attacks.core.losses import split_goal_class
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.models.oracle import Oracle, Query

_MAX_FEATURE_COUNT = 3 * 64 * 64
_PAIRS_PER_CHUNK = 2**19
_GRADIENT_OFFSET = 1e-15


@dataclass(frozen=True)
class JSMAParameters(MarginParameters):
    steps: Tensor


@dataclass(frozen=True)
class JSMAState(RowState[JSMAParameters]):
    images: Tensor
    step_index: Tensor


@dataclass(frozen=True, kw_only=True)
class JSMA(MinimumNormAttack):
    """Papernot et al. (2016): repeatedly set to 1 the pair of features with the largest saliency.

    For a pair, a is the summed derivative of the target's output and b that of all other outputs. The saliency is
    -a * b, subject to a >= 0 and b <= 0. Untargeted, the true class replaces the target and both signs are reversed.
    """

    name: ClassVar[str] = "jsma"
    parameter_type = JSMAParameters
    norm = "l0"

    outputs: Literal["logits", "probabilities"] = define_setting(
        "logits", doc="`logits` is JSMA-Z, and `probabilities` is JSMA-F"
    )
    steps: int = define_setting(
        _MAX_FEATURE_COUNT // 2,
        doc="The maximum number of pairs; the default imposes no limit, as in Carlini and Wagner",
        at_least=1,
    )

    def check_task(self, image_shape: tuple[int, ...], targeted: bool) -> None:
        if not 2 <= math.prod(image_shape) <= _MAX_FEATURE_COUNT:
            raise InputError(
                f"jsma compares all pairs of features, and supports images with 2 to {_MAX_FEATURE_COUNT:,} values,"
                f" got {math.prod(image_shape):,}. Use minnorm with `norm: l0`"
            )

    def estimate_step_count(self) -> int:
        # Few rows need more steps than this.
        return min(self.steps, 200)

    def count_passes_per_step(self) -> tuple[int, int]:
        return 1, 2 if self.outputs == "logits" else 1

    def initialize_state(self, rows: RowState[JSMAParameters], oracle: Oracle) -> JSMAState:
        rows, _, _ = self.evaluate_clean_images(rows, oracle)
        return JSMAState(**vars(rows), images=rows.inputs.clean_images, step_index=torch.zeros_like(rows.row_indices))

    def create_query(self, state: JSMAState) -> Query:
        if self.outputs == "logits":
            return Query(state.images, [_compute_goal_output, _compute_other_output_sum])
        return Query(state.images, lambda logits, goal: _compute_goal_output(logits.softmax(1), goal))

    def update_state(self, state: JSMAState, logits: Tensor, gradient: Tensor) -> JSMAState:
        is_free = state.images < 1
        if self.outputs == "logits":
            target_gradient, other_gradient = gradient.unbind()
            pair_indices, is_valid = find_best_pair(
                _rescale_gradient(target_gradient), -_rescale_gradient(other_gradient), is_free
            )
            has_gradient = target_gradient.any(1) | other_gradient.any(1)
        else:
            # Probabilities sum to 1, so b is -a, and the best pair has the two largest derivatives.
            largest_derivatives, pair_indices = gradient.masked_fill(~is_free, -torch.inf).topk(2)
            is_valid = largest_derivatives.sum(1) > 0
            has_gradient = gradient.any(1)

        step_index = state.step_index + 1
        outcome = store_first_solution(state, state.images, logits).set_vanished_gradient(~has_gradient)
        outcome = outcome.mark_done(outcome.has_solution | ~is_valid | (step_index > state.parameters.steps))
        return replace(state, outcome=outcome, images=state.images.scatter(1, pair_indices, 1.0), step_index=step_index)


def _compute_goal_output(outputs: Tensor, goal: Goal) -> Tensor:
    goal_outputs, _ = split_goal_class(outputs, goal)
    return goal.signs * goal_outputs


def _compute_other_output_sum(outputs: Tensor, goal: Goal) -> Tensor:
    _, other_outputs = split_goal_class(outputs, goal)
    return goal.signs * other_outputs.nan_to_num(neginf=0).sum(1)


def _rescale_gradient(gradient: Tensor) -> Tensor:
    """Scale each row to a maximum magnitude of 1, so that products neither overflow nor underflow."""
    return gradient / gradient.abs().amax(1, keepdim=True).clamp(min=1e-30)


def find_best_pair(target_gains: Tensor, other_losses: Tensor, is_free: Tensor) -> tuple[Tensor, Tensor]:
    """Find the pair of free features that maximizes the product of their summed gains and their summed losses.

    Args:
        target_gains: The derivative a of each feature, in [-1, 1], with shape (batch_size, feature_count).
        other_losses: The derivative -b of each feature.
        is_free: The features that may be selected.

    Returns:
        The feature indices (batch_size, 2), and the mask of rows in which both sums are positive.
    """
    # With two classes and one constant logit, a or b is always 0. The offset ranks the pairs by the other factor.
    target_gains = target_gains.masked_fill(~is_free, -4) + _GRADIENT_OFFSET
    other_losses = other_losses + _GRADIENT_OFFSET

    def compute_saliency(first_indices: Tensor) -> Tensor:
        pair_gains = (target_gains.gather(1, first_indices)[:, :, None] + target_gains[:, None]).clamp_(min=0)
        pair_losses = other_losses.gather(1, first_indices)[:, :, None] + other_losses[:, None]
        return pair_gains.mul_(pair_losses).scatter_(2, first_indices[:, :, None], 0.0)

    candidate_indices = _find_pareto_indices(target_gains, other_losses)
    chunk_size = max(_PAIRS_PER_CHUNK // target_gains.numel(), 1)
    saliencies = torch.cat([compute_saliency(chunk).amax(2) for chunk in candidate_indices.split(chunk_size, 1)], 1)
    best_saliency, best_candidate = saliencies.max(1, keepdim=True)
    first_index = candidate_indices.gather(1, best_candidate)
    pair_indices = torch.cat([first_index, compute_saliency(first_index).argmax(2)], 1)
    return pair_indices, best_saliency[:, 0] > 100 * _GRADIENT_OFFSET**2


def _find_pareto_indices(target_gains: Tensor, other_losses: Tensor) -> Tensor:
    """Return a superset of each row's features that no other feature dominates. The best pair contains one of them."""
    order = target_gains.argsort(dim=1, descending=True, stable=True)
    sorted_losses = other_losses.gather(1, order)
    is_new_maximum = sorted_losses[:, 1:] > sorted_losses.cummax(1).values[:, :-1]
    is_on_front = torch.nn.functional.pad(is_new_maximum, (1, 0), value=True)
    front_positions = is_on_front.float().topk(estimate_max_true_count(is_on_front)).indices
    return order.gather(1, front_positions).sort().values
