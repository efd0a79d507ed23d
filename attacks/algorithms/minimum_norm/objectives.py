"""Carlini and Wagner's seven objectives. Each decreases as a row approaches its goal."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import softplus

from attacks.core.goals import Goal
from attacks.core.losses import compute_hinge, compute_log_odds, compute_margin

ObjectiveName = Literal["f1", "f2", "f3", "f4", "f5", "f6", "f7"]

_LOG_2 = math.log(2)


def compute_objective(logits: Tensor, goal: Goal, name: ObjectiveName, margin_threshold: Tensor) -> Tensor:
    """Return an objective, with shape (batch_size,), on logits whose margin is reduced by `margin_threshold`.

    Untargeted, the target probability is that of all wrong classes together. The paper misprints f1 and f5. Both are
    implemented as the cross-entropy, minus 1 and minus log 2, so they differ only under early abort.
    """
    if name == "f6":
        return compute_hinge(logits, goal, margin_threshold)
    offsets = (-goal.signs * margin_threshold).to(logits.dtype)
    logits = logits.scatter_add(1, goal.class_indices[:, None], offsets[:, None])
    match name:
        case "f1":
            return softplus(-compute_log_odds(logits, goal)) - 1
        case "f2":
            return (-compute_margin(logits.softmax(1), goal)).clamp(min=0)
        case "f3":
            return softplus(-compute_margin(logits.softmax(1), goal)) - _LOG_2
        case "f4":
            return (0.5 - torch.sigmoid(compute_log_odds(logits, goal))).clamp(min=0)
        case "f5":
            return softplus(-compute_log_odds(logits, goal)) - _LOG_2
        case "f7":
            return softplus(-compute_margin(logits, goal)) - _LOG_2
