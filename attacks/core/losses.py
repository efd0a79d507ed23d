"""Differentiable functions of logits (batch_size, class_count) and a goal. Each returns shape (batch_size,)."""

from collections.abc import Callable

import torch
from torch import Tensor

from attacks.core.goals import Goal

Loss = Callable[[Tensor, Goal], Tensor]


def split_goal_class(outputs: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
    """Return the output of each row's goal class, and a copy of `outputs` with -inf for that class."""
    class_indices = goal.class_indices[:, None]
    return outputs.gather(1, class_indices)[:, 0], outputs.scatter(1, class_indices, -torch.inf)


def compute_margin(logits: Tensor, goal: Goal) -> Tensor:
    """Return the target logit minus the largest other logit; untargeted, the largest wrong logit minus the true one."""
    goal_logits, other_logits = split_goal_class(logits, goal)
    # `max` passes the gradient to one of several tied classes. `amax` would divide it, and the parts can cancel.
    return goal.signs * (goal_logits - other_logits.max(1).values)


def compute_soft_margin(logits: Tensor, goal: Goal, temperature: Tensor) -> Tensor:
    """Return the margin with its maximum replaced by a softmax-weighted mean at `temperature` (batch_size,).

    The weights are constants, so the gradient is that of a log-sum-exp, to which all nearly tied classes contribute.
    """
    goal_logits, other_logits = split_goal_class(logits, goal)
    other_logits = other_logits.detach()
    weights = ((other_logits - other_logits.amax(1, keepdim=True)) / temperature[:, None]).softmax(1)
    return goal.signs * (goal_logits - (weights * logits).sum(1))


def compute_hinge(logits: Tensor, goal: Goal, margin_threshold: Tensor) -> Tensor:
    """Return max(`margin_threshold` - margin, 0), which an attack minimizes."""
    deficit = margin_threshold - compute_margin(logits, goal)
    # Unlike `clamp`, this has the gradient of the deficit at exactly 0 in every torch version.
    return deficit.masked_fill(deficit < 0, 0)


def compute_signed_cross_entropy(logits: Tensor, goal: Goal) -> Tensor:
    """Return the cross-entropy of the label, or minus that of the target. An attack maximizes it."""
    return goal.signs * logits.log_softmax(1).gather(1, goal.class_indices[:, None])[:, 0]


def compute_log_odds(logits: Tensor, goal: Goal) -> Tensor:
    """Return the log-odds of the target; untargeted, of all wrong classes together."""
    goal_logits, other_logits = split_goal_class(logits, goal)
    return goal.signs * (goal_logits - other_logits.logsumexp(1))


def compute_logit_difference(logits: Tensor, goal: Goal, class_indices: Tensor) -> Tensor:
    """Return the logit of `class_indices` (batch_size,) minus the logit of the label."""
    return (logits.gather(1, class_indices[:, None]) - logits.gather(1, goal.labels[:, None]))[:, 0]
