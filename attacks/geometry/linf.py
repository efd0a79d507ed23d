"""The Linf norm."""

import torch
from torch import Tensor

from attacks.core.random_numbers import sample_rows
from attacks.geometry.norm import Norm, ProximalOperator, ProximalProblem


def compute_linf_bounds(images: Tensor, epsilon: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return the lowest and highest value of each pixel within [0, 1] and within `epsilon` of `images`."""
    return (images - epsilon).clamp(min=0), (images + epsilon).clamp(max=1)


def take_signed_step(
    images: Tensor, gradient: Tensor, step_size: Tensor | float, lower_bound: Tensor, upper_bound: Tensor
) -> Tensor:
    """Move each pixel by `step_size` along the sign of `gradient`, and clamp it to the bounds."""
    return torch.clamp(images + step_size * gradient.sign(), lower_bound, upper_bound)


def sample_linf_ball(seeds: Tensor, template: Tensor) -> Tensor:
    """Return one row of uniform samples in [-1, 1) per seed, with the feature count, type and device of `template`."""
    return (2 * sample_rows(torch.rand, seeds, template.shape[1]) - 1).to(template)


class LinfNorm(Norm):
    """The distance and the penalty are max |d_i|."""

    def compute_distance(self, perturbation: Tensor) -> Tensor:
        return perturbation.abs().amax(1)

    def estimate_penalty_weight(self, perturbation_scale: Tensor, direction: Tensor) -> Tensor:
        return 0.3 * direction.abs().sum(1).clamp(min=1)

    def create_proximal_operator(self, problem: ProximalProblem) -> ProximalOperator:
        # At the optimal radius r, the sum of preconditioner * (|update| - r) over the active pixels equals the penalty
        # weight. The active set changes little between steps, so one Newton step from the current radius finds r.
        current_radius = self.compute_distance(problem.perturbation)
        clamped_update = problem.unconstrained_update.clamp(problem.lower_bound, problem.upper_bound)
        active_radius = torch.minimum(current_radius, self.compute_distance(clamped_update))
        active_weights = problem.preconditioner * (clamped_update.abs() >= 0.99 * active_radius[:, None])
        weighted_magnitude = (active_weights * problem.unconstrained_update.abs()).sum(1)
        total_weight = active_weights.sum(1)

        def compute_solution(penalty_weight: Tensor) -> Tensor:
            radius = torch.maximum((weighted_magnitude - penalty_weight) / total_weight, current_radius / 2)[:, None]
            return clamped_update.clamp(-radius, radius)

        return compute_solution
