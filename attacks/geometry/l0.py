"""The L0 distance, which counts a pixel once for all its channels."""

import torch
from torch import Tensor

from attacks.geometry.l1 import L1Norm
from attacks.geometry.norm import ProximalOperator, ProximalProblem

# The penalty of a pixel is nearly linear below this magnitude, and nearly constant above it.
_LOG_PENALTY_SCALE = 0.15


def split_channels(values: Tensor, channel_count: int) -> Tensor:
    """Reshape `values` (batch_size, feature_count) to (batch_size, channel_count, pixel_count)."""
    return torch.unflatten(values, 1, (channel_count, -1))


class L0Norm(L1Norm):
    """The distance is the number of perturbed pixels. The penalty is logarithmic, applied as a reweighted group L1."""

    def _compute_pixel_magnitudes(self, perturbation: Tensor) -> Tensor:
        return split_channels(perturbation.abs(), self.channel_count).amax(1)

    def compute_distance(self, perturbation: Tensor) -> Tensor:
        return (self._compute_pixel_magnitudes(perturbation) > 0).sum(1).to(perturbation.dtype)

    def create_proximal_operator(self, problem: ProximalProblem) -> ProximalOperator:
        # The channels of a pixel shrink together. Channels that the bounds hold at 0 are excluded from its norm.
        update = problem.unconstrained_update
        is_movable = update.clamp(problem.lower_bound, problem.upper_bound) != 0
        weighted_update = split_channels(problem.preconditioner * update * is_movable, self.channel_count)
        group_norms = weighted_update.square().sum(1).sqrt().clamp(min=1e-30)
        magnitudes = self._compute_pixel_magnitudes(problem.perturbation)
        shrinkage_rates = _LOG_PENALTY_SCALE / (magnitudes + _LOG_PENALTY_SCALE) / group_norms

        def compute_solution(penalty_weight: Tensor) -> Tensor:
            scales: Tensor = (1 - penalty_weight[:, None] * shrinkage_rates).clamp_(min=0)
            return (update * scales.repeat(1, self.channel_count)).clamp_(problem.lower_bound, problem.upper_bound)

        return compute_solution
