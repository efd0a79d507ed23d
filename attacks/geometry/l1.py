"""The L1 norm."""

from torch import Tensor

from attacks.geometry.norm import Norm, ProximalOperator, ProximalProblem


def apply_soft_threshold(values: Tensor, threshold: Tensor) -> Tensor:
    """Move `values` towards 0 by at most `threshold`. This is the proximal operator of the L1 norm."""
    return values - values.clamp(-threshold, threshold)


class L1Norm(Norm):
    """The distance and the penalty are |d|_1."""

    def compute_distance(self, perturbation: Tensor) -> Tensor:
        return perturbation.abs().sum(1)

    def estimate_penalty_weight(self, perturbation_scale: Tensor, direction: Tensor) -> Tensor:
        return 0.3 * direction.abs().amax(1).clamp(min=1e-3)

    def create_proximal_operator(self, problem: ProximalProblem) -> ProximalOperator:
        def compute_solution(penalty_weight: Tensor) -> Tensor:
            threshold = penalty_weight[:, None] / problem.preconditioner
            solution = apply_soft_threshold(problem.unconstrained_update, threshold)
            return solution.clamp_(problem.lower_bound, problem.upper_bound)

        return compute_solution
