"""Detecting a saturated softmax, which stops the gradient-sign attacks without implying robustness."""

from dataclasses import replace

from torch import Tensor

from attacks.core.goals import Goal
from attacks.core.losses import Loss
from attacks.core.state import Outcome


def flag_zero_gradient(outcome: Outcome, margins: Tensor, gradient: Tensor) -> Outcome:
    """Set `has_vanished_gradient` in the unfinished rows that have not met their goal and whose gradient is 0."""
    has_zero_gradient = (margins <= 0) & ~outcome.is_done & ~gradient.any(1)
    return replace(outcome, has_vanished_gradient=outcome.has_vanished_gradient | has_zero_gradient)


def find_saturated_rows(logits: Tensor, goal: Goal, margins: Tensor, loss: Loss) -> Tensor:
    """Return the mask of rows that have not met their goal and whose `loss` is exactly 0.

    A cross-entropy of exactly 0 has lost the true class's term of its gradient, even if other terms remain.
    """
    return (margins <= 0) & (loss(logits, goal) == 0)
