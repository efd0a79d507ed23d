"""The parameters and variables of `minnorm`. Tensors have shape (batch_size,) unless described otherwise."""

import math
from dataclasses import dataclass

from torch import Tensor

from attacks.algorithms.minimum_norm.base import MarginParameters
from attacks.core.records import TensorRecord
from attacks.core.state import RowState
from attacks.gradients.transforms import TransformParameters


@dataclass(frozen=True)
class MinNormParameters(TransformParameters, MarginParameters):
    """A row takes `steps` steps, and adds restarts while it needs them and stays within `max_step_count`."""

    beta: Tensor
    clean_share: Tensor
    steps: Tensor
    max_step_count: Tensor
    steps_per_restart: Tensor
    refinement_step_count: Tensor


@dataclass(frozen=True)
class Phase(TensorRecord):
    """A row's position in its current restart or in the refinement, with `progress` from 0 to 1."""

    is_refining: Tensor
    is_first_step: Tensor
    restart_index: Tensor
    progress: Tensor


@dataclass(frozen=True)
class MinNormState(RowState[MinNormParameters]):
    """The state of `minnorm`. The first seven tensors have shape (batch_size, feature_count).

    Attributes:
        perturbation: The iterate.
        images: The clean images plus the iterate.
        lower_bound: The perturbation at which each pixel is 0.
        upper_bound: The perturbation at which each pixel is 1.
        noise: Uniform in [-1, 1), for the restarts.
        momentum_buffer: The moving average of the unit gradient.
        second_moment: The moving average of its square.
        logit_range: The range of the clean logits.
        logit_scale: The divisor that makes gradients independent of the magnitude of the logits.
        perturbation_scale: The expected L2 norm of the solution, to which steps and noise are proportional.
        l1_weight: The weight of L1 in the elastic net.
        penalty_weight: The weight of the norm, which corresponds to 1 / c.
        best_penalty_weight: Its value at the best solution.
        min_penalty_weight: Its lower limit.
        predicted_margin: The margin of the iterate according to the previous linearization.
        linearization_error: The moving average of the amount by which that prediction was too high.
        clean_gradient_norm: The L2 norm of the gradient at the clean image.
        max_gradient_norm: The largest such norm at any iterate.
        local_distance: The smallest distance that the restart from the clean image reached.
        step_count: The steps that the row is scheduled to take, including the restarts added so far.
    """

    perturbation: Tensor
    images: Tensor
    lower_bound: Tensor
    upper_bound: Tensor
    noise: Tensor
    momentum_buffer: Tensor
    second_moment: Tensor
    logit_range: Tensor
    logit_scale: Tensor
    perturbation_scale: Tensor
    l1_weight: Tensor
    penalty_weight: Tensor
    best_penalty_weight: Tensor
    min_penalty_weight: Tensor
    predicted_margin: Tensor
    linearization_error: Tensor
    clean_gradient_norm: Tensor
    max_gradient_norm: Tensor
    local_distance: Tensor
    step_index: Tensor
    step_count: Tensor
    phase: Phase

    def scale_per_pixel(self, multiplier: float, max_value: float) -> Tensor:
        """Return `multiplier` times the root mean square of the expected perturbation, at most `max_value`."""
        return (multiplier * self.perturbation_scale / math.sqrt(self.images.shape[1])).clamp(max=max_value)


def get_max_perturbation_scale(images: Tensor) -> float:
    """Return a scale at which both the step size and the noise have reached their limits."""
    return math.sqrt(images.shape[1]) * 0.13
