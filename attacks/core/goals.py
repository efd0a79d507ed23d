"""What counts as a success for a row: any class other than its label, or one target class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.core.records import TensorRecord

UNTARGETED = -1


@dataclass(frozen=True)
class Goal(TensorRecord):
    """The goal of each row, as returned by `create_goal`. Every tensor has shape (batch_size,).

    Attributes:
        labels: The true classes.
        targets: The target classes, or `UNTARGETED`.
        class_indices: The goal class, which is the target of a targeted row and the label of an untargeted row.
        signs: 1 if the logit of the goal class must rise, and -1 if it must fall.
    """

    labels: Tensor
    targets: Tensor
    class_indices: Tensor
    signs: Tensor


def create_goal(labels: Tensor, targets: Tensor | None = None) -> Goal:
    """Return the goal for `labels` and `targets`, both with shape (batch_size,). Without targets it is untargeted."""
    if targets is None:
        targets = torch.full_like(labels, UNTARGETED)
    is_targeted = targets != UNTARGETED
    return Goal(labels, targets, class_indices=torch.where(is_targeted, targets, labels), signs=2 * is_targeted - 1)
