"""The interface that a proximal solver needs from a norm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

# Maps a penalty weight (batch_size,) to a perturbation (batch_size, feature_count).
ProximalOperator = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ProximalProblem:
    """Minimize `weight * penalty(d) + sum(preconditioner * (d - unconstrained_update)^2) / 2` over d within the bounds.

    Every tensor has shape (batch_size, feature_count). `perturbation` is the current iterate, at which a norm with no
    closed-form solution is approximated.
    """

    perturbation: Tensor
    unconstrained_update: Tensor
    preconditioner: Tensor
    lower_bound: Tensor
    upper_bound: Tensor


@dataclass(frozen=True)
class Norm(ABC):
    """A distance, and the penalty through which a solver minimizes it.

    Attributes:
        distance_exponent: The power of a length with which `compute_distance` grows.
        channel_count: The values per pixel, which L0 counts together.
        l1_weight: The weight of L1 in the elastic net, with shape (batch_size,).
    """

    distance_exponent: ClassVar[int] = 1

    channel_count: int
    l1_weight: Tensor

    @abstractmethod
    def compute_distance(self, perturbation: Tensor) -> Tensor:
        """Return the quantity to minimize, with shape (batch_size,)."""

    @abstractmethod
    def estimate_penalty_weight(self, perturbation_scale: Tensor, direction: Tensor) -> Tensor:
        """Return the weight at which a perturbation along the unit gradient `direction` is roughly stationary.

        `perturbation_scale` (batch_size,) is the L2 norm of that perturbation.
        """

    @abstractmethod
    def create_proximal_operator(self, problem: ProximalProblem) -> ProximalOperator:
        """Return the solution of `problem` as a function of the penalty weight."""
