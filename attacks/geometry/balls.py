"""The feasible set of a fixed-budget attack: an Linf, L2 or L1 ball around the clean image, within [0, 1]."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.linalg import vecdot

from attacks.core.random_numbers import sample_rows
from attacks.geometry.l2 import project_onto_l2_ball
from attacks.geometry.linf import sample_linf_ball

BallNorm = Literal["linf", "l2", "l1"]

_BISECTION_COUNT = 12
_MIN_DIVISOR = 1e-30


class Ball(ABC):
    """Images, gradients and perturbations have shape (batch_size, feature_count), and radii (batch_size,)."""

    order: ClassVar[float]

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        """Return the norm of each row."""
        norms: Tensor = torch.linalg.vector_norm(perturbation, self.order, dim=1)
        return norms

    def scale_to_radius(self, perturbation: Tensor, radius: Tensor) -> Tensor:
        """Return `perturbation` with a norm of `radius` in each nonzero row."""
        return perturbation * (radius / self.compute_norm(perturbation).clamp(min=_MIN_DIVISOR))[:, None]

    def sample_noise(self, seeds: Tensor, template: Tensor) -> Tensor:
        """Return one random direction per seed, with the feature count, type and device of `template`."""
        return sample_rows(torch.randn, seeds, template.shape[1]).to(template)

    @abstractmethod
    def project(self, images: Tensor, clean_images: Tensor, radius: Tensor) -> Tensor:
        """Return feasible images close to `images`."""

    def find_smallest_move(self, images: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
        """Return the minimum-norm move from `images` within [0, 1] whose inner product with `gradient` is `gain`.

        If the box does not allow that gain, the move falls short of it.
        """
        scale = gradient.abs().amax(1).clamp(min=_MIN_DIVISOR)
        gradient = gradient / (scale * (1 - 2 * (gain < 0)))[:, None]
        signs = gradient.sign()
        # The distance to 1 where the sign is positive, and to 0 where it is negative.
        capacities = (signs * (0.5 - images)).add_(0.5)
        return signs * self._allocate_move(gradient.abs(), capacities, gain.abs() / scale)

    @abstractmethod
    def _allocate_move(self, slopes: Tensor, capacities: Tensor, gain: Tensor) -> Tensor:
        """Return minimum-norm magnitudes, at most `capacities`, whose inner product with `slopes` is `gain`."""


def _fill_proportionally(slopes: Tensor, rates: Tensor, capacities: Tensor, gain: Tensor, step_count: int) -> Tensor:
    """Return min(level * rates, capacities) at the level that yields `gain`.

    The gain is concave in the level, so Newton's method converges from below, which is much faster than sorting.
    """
    marginal_gains = slopes * rates
    level = gain / vecdot(marginal_gains, capacities.sign()).clamp(min=1e-12)
    magnitudes = torch.minimum(level[:, None] * rates, capacities)
    for _ in range(step_count - 1):
        derivative = vecdot(marginal_gains, (capacities - magnitudes).sign_()).clamp(min=1e-12)
        level = (level + (gain - vecdot(slopes, magnitudes)) / derivative).clamp(0, 1e20)
        magnitudes = torch.minimum(level[:, None] * rates, capacities)
    return magnitudes


class LinfBall(Ball):
    order = torch.inf

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        # This is several times faster than `vector_norm` on a CPU.
        return perturbation.abs().amax(1)

    def sample_noise(self, seeds: Tensor, template: Tensor) -> Tensor:
        return sample_linf_ball(seeds, template)

    def project(self, images: Tensor, clean_images: Tensor, radius: Tensor) -> Tensor:
        return images.clamp(clean_images - radius[:, None], clean_images + radius[:, None]).clamp_(0, 1)

    def _allocate_move(self, slopes: Tensor, capacities: Tensor, gain: Tensor) -> Tensor:
        return _fill_proportionally(slopes, torch.ones_like(slopes[:, :1]), capacities, gain, step_count=6)


class L2Ball(Ball):
    order = 2

    def project(self, images: Tensor, clean_images: Tensor, radius: Tensor) -> Tensor:
        return project_onto_l2_ball(images, clean_images, radius)

    def _allocate_move(self, slopes: Tensor, capacities: Tensor, gain: Tensor) -> Tensor:
        # Values saturate at very different levels here, so it takes more steps than in Linf.
        return _fill_proportionally(slopes, slopes, capacities, gain, step_count=12)


class L1Ball(Ball):
    order = 1

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return perturbation.abs().sum(1)

    def project(self, images: Tensor, clean_images: Tensor, radius: Tensor) -> Tensor:
        """Soft-threshold the perturbation within the box, at the smallest threshold that meets `radius`."""
        perturbation = images - clean_images
        magnitudes = perturbation.abs()
        capacities = (images.clamp(0, 1) - clean_images).abs()

        def apply_threshold(threshold: Tensor) -> Tensor:
            return torch.minimum((magnitudes - threshold[:, None]).relu_(), capacities)

        threshold = torch.zeros_like(radius)
        interval = magnitudes.amax(1)
        for _ in range(_BISECTION_COUNT):
            interval = interval / 2
            threshold = threshold + interval * (apply_threshold(threshold + interval).sum(1) > radius)
        # The solution lies between these two, and the norm is linear along the segment that joins them.
        outer = apply_threshold(threshold)
        inner = apply_threshold(threshold + interval)
        inner_norm = inner.sum(1)
        weight = ((radius - inner_norm) / (outer.sum(1) - inner_norm).clamp(min=_MIN_DIVISOR)).clamp(0, 1)
        return (clean_images + perturbation.sign() * inner.lerp(outer, weight[:, None])).clamp_(0, 1)

    def _allocate_move(self, slopes: Tensor, capacities: Tensor, gain: Tensor) -> Tensor:
        sorted_slopes, order = slopes.sort(dim=1, descending=True, stable=True)
        sorted_capacities = capacities.gather(1, order)
        max_gains = sorted_slopes * sorted_capacities
        remaining_gains = (gain[:, None] - (max_gains.cumsum(1) - max_gains)).clamp(min=0)
        magnitudes = torch.minimum(remaining_gains / sorted_slopes.clamp(min=_MIN_DIVISOR), sorted_capacities)
        return torch.zeros_like(magnitudes).scatter(1, order, magnitudes)


BALLS: dict[str, Ball] = {"linf": LinfBall(), "l2": L2Ball(), "l1": L1Ball()}
