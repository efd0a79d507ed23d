"""The L2 norm."""

import torch
from torch import Tensor

from attacks.core.random_numbers import sample_rows
from attacks.geometry.norm import Norm, ProximalOperator, ProximalProblem


def project_onto_l2_ball(images: Tensor, clean_images: Tensor, epsilon: Tensor) -> Tensor:
    """Scale each perturbation to a norm of at most `epsilon` (batch_size,), then clamp the images to [0, 1]."""
    perturbation = images - clean_images
    scale: Tensor = (epsilon / perturbation.norm(dim=1).clamp(min=1e-30)).clamp(max=1)
    return (clean_images + perturbation * scale[:, None]).clamp(0, 1)


def sample_l2_ball(seeds: Tensor, template: Tensor) -> Tensor:
    """Return one uniform sample of the unit ball per seed, with the feature count, type and device of `template`."""
    feature_count = template.shape[1]
    # The first n coordinates of a uniform point on the sphere in n + 2 dimensions are uniform in the ball.
    samples = sample_rows(torch.randn, seeds, feature_count + 2)
    return (samples / samples.square().sum(1, keepdim=True).sqrt())[:, :feature_count].to(template)


class L2Norm(Norm):
    """The distance is |d|^2, and the penalty is half of it."""

    distance_exponent = 2

    def compute_distance(self, perturbation: Tensor) -> Tensor:
        return perturbation.square().sum(1)

    def estimate_penalty_weight(self, perturbation_scale: Tensor, direction: Tensor) -> Tensor:
        return 1 / perturbation_scale

    def create_proximal_operator(self, problem: ProximalProblem) -> ProximalOperator:
        weighted_update = problem.preconditioner * problem.unconstrained_update

        def compute_solution(penalty_weight: Tensor) -> Tensor:
            solution = weighted_update / (problem.preconditioner + penalty_weight[:, None])
            return solution.clamp_(problem.lower_bound, problem.upper_bound)

        return compute_solution
