"""Adam with a step count per row, so that one row can restart while the others continue."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.core.records import TensorRecord


@dataclass(frozen=True)
class AdamState(TensorRecord):
    """The moments of Adam (Kingma and Ba, 2015) at its default decay rates, with shape (batch_size, feature_count)."""

    first_moment: Tensor
    second_moment: Tensor

    def reset_moments(self, row_mask: Tensor) -> "AdamState":
        """Return a state with zero moments in the rows of `row_mask` (batch_size,)."""
        is_retained = ~row_mask[:, None]
        return AdamState(self.first_moment * is_retained, self.second_moment * is_retained)

    def compute_update(self, gradient: Tensor, step_size: Tensor, step_index: Tensor) -> tuple["AdamState", Tensor]:
        """Return the next state, and the update to subtract from the variables.

        Args:
            gradient: Shape (batch_size, feature_count).
            step_size: The learning rate, with shape (batch_size,).
            step_index: The number of steps since the last reset, with shape (batch_size,).
        """
        step_count = (step_index + 1).to(gradient.dtype)[:, None]
        first_moment = self.first_moment.lerp(gradient, 0.1)
        second_moment = self.second_moment.lerp(gradient.square(), 0.001)
        denominator = (second_moment / (1 - 0.999**step_count)).sqrt_().add_(1e-8)
        update = (step_size[:, None] / (1 - 0.9**step_count) * first_moment).div_(denominator)
        return AdamState(first_moment, second_moment), update


def create_adam_state(variables: Tensor) -> AdamState:
    """Return zero moments with the shape of `variables`."""
    zeros = torch.zeros_like(variables)
    return AdamState(zeros, zeros)
