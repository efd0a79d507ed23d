"""The elastic net."""

from torch import Tensor

from attacks.geometry.l1 import apply_soft_threshold
from attacks.geometry.norm import Norm, ProximalOperator, ProximalProblem


class ElasticNorm(Norm):
    """The distance is |d|^2 + l1_weight * |d|_1, and the penalty is half of it."""

    distance_exponent = 2

    def compute_distance(self, perturbation: Tensor) -> Tensor:
        return perturbation.square().sum(1) + self.l1_weight * perturbation.abs().sum(1)

    def estimate_penalty_weight(self, perturbation_scale: Tensor, direction: Tensor) -> Tensor:
        return 1 / (perturbation_scale + self.l1_weight / direction.abs().amax(1).clamp(min=1e-3))

    def create_proximal_operator(self, problem: ProximalProblem) -> ProximalOperator:
        weighted_update = problem.preconditioner * problem.unconstrained_update

        def compute_solution(penalty_weight: Tensor) -> Tensor:
            sparse_update = apply_soft_threshold(weighted_update, (penalty_weight * self.l1_weight / 2)[:, None])
            solution = sparse_update / (problem.preconditioner + penalty_weight[:, None])
            return solution.clamp_(problem.lower_bound, problem.upper_bound)

        return compute_solution
