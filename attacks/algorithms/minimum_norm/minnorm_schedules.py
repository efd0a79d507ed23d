"""The step schedule of `minnorm` for each norm. docs/minnorm.md defines the terms."""

import math
from dataclasses import dataclass

from attacks.geometry.elastic import ElasticNorm
from attacks.geometry.l0 import L0Norm
from attacks.geometry.l1 import L1Norm
from attacks.geometry.l2 import L2Norm
from attacks.geometry.linf import LinfNorm
from attacks.geometry.norm import Norm


@dataclass(frozen=True)
class StepSchedule:
    """The constants of `minnorm`. A multiplier applies to the root mean square of the row's expected perturbation.

    Attributes:
        steps_per_restart: The length of a restart.
        min_restart_count: The restarts of every row.
        max_restart_count: The restarts of a row around which the model is flat.
        restarts_per_log_flatness: The additional restarts for each factor e of flatness.
        refinement_step_count: The length of the refinement.
        step_multiplier: The initial step size of a restart.
        max_step_size: Its limit, in pixel units.
        late_step_fraction: The step size at the end of a restart, as a fraction of the initial step size.
        refinement_step_fraction: The same at the beginning of the refinement.
        final_step_fraction: The same at the end of the refinement.
        noise_multiplier: The amplitude of the noise with which a restart begins.
        max_noise: Its limit, in pixel units.
        warm_start_fraction: The fraction of the best perturbation that a restart retains.
        restart_weight_factor: The initial penalty weight of a restart, relative to that of the best solution.
        exploration_fraction: The fraction of a restart that precedes its convergence phase.
        log_weight_step: The change of the logarithm of the penalty weight per exploration step.
        second_moment_decay: The weight of the past in the average of the squared gradient.
        gradient_floor: Added to the root of that average, as a fraction of the root mean square of the gradient.
        temperature_fraction: The initial temperature of the soft margin, as a fraction of the logit range plus kappa.
        refinement_temperature_factor: Multiplies that temperature in the refinement.
        divergence_ratio: A perturbation this many times the expected one is diverging, and its penalty must increase.
    """

    steps_per_restart: int = 16
    min_restart_count: int = 2
    max_restart_count: int = 32
    restarts_per_log_flatness: float = 25.0
    refinement_step_count: int = 32
    step_multiplier: float = 3.5
    max_step_size: float = 0.45
    late_step_fraction: float = 0.15
    refinement_step_fraction: float = 0.2
    final_step_fraction: float = 0.015
    noise_multiplier: float = 13.0
    max_noise: float = 0.5
    warm_start_fraction: float = 0.15
    restart_weight_factor: float = 1.0
    exploration_fraction: float = 0.4
    log_weight_step: float = 0.35
    second_moment_decay: float = 0.8
    gradient_floor: float = 0.03
    temperature_fraction: float = 0.035
    refinement_temperature_factor: float = 0.6
    divergence_ratio: float | None = None

    @property
    def min_step_count(self) -> int:
        """The steps of a row that gets no additional restart."""
        return self.min_restart_count * self.steps_per_restart + self.refinement_step_count

    @property
    def max_step_count(self) -> int:
        """The steps of a row that gets every additional restart."""
        return self.max_restart_count * self.steps_per_restart + self.refinement_step_count

    def divide_steps(self, step_count: int) -> tuple[int, int]:
        """Return the length of each restart and of the refinement, in a run of exactly `step_count` steps."""
        # More steps give mainly more restarts, and also longer phases.
        scale = step_count / self.min_step_count
        steps_per_restart = min(round(self.steps_per_restart * scale**0.3), math.ceil(step_count / 2))
        restart_count = max(round((step_count - self.refinement_step_count * scale**0.6) / steps_per_restart), 1)
        return steps_per_restart, step_count - restart_count * steps_per_restart


NORM_TYPES: dict[str, type[Norm]] = {"l2": L2Norm, "elastic": ElasticNorm, "l1": L1Norm, "linf": LinfNorm, "l0": L0Norm}

SCHEDULES = {
    "l2": StepSchedule(),
    "elastic": StepSchedule(
        steps_per_restart=24,
        min_restart_count=4,
        max_restart_count=24,
        refinement_step_count=48,
        step_multiplier=10.0,
        refinement_temperature_factor=0.3,
    ),
    # The perturbation is sparse, so each perturbed pixel must move far.
    "l1": StepSchedule(
        steps_per_restart=22,
        min_restart_count=7,
        refinement_step_count=44,
        step_multiplier=25.0,
        max_step_size=0.4,
        late_step_fraction=0.13,
        final_step_fraction=0.03,
        max_noise=0.7,
        warm_start_fraction=0.6,
        restart_weight_factor=0.35,
        exploration_fraction=0.6,
        refinement_temperature_factor=0.3,
    ),
    # Every pixel moves by about the radius, however small its gradient is, so a step is almost a sign step.
    "linf": StepSchedule(
        steps_per_restart=24,
        # The distances of a model trained in Linf cluster near its epsilon, where a small gain changes many rows.
        max_restart_count=64,
        restarts_per_log_flatness=50.0,
        refinement_step_count=24,
        step_multiplier=1.8,
        max_step_size=0.3,
        refinement_step_fraction=0.15,
        final_step_fraction=0.02,
        noise_multiplier=3.3,
        max_noise=1.0,
        warm_start_fraction=0.5,
        restart_weight_factor=0.45,
        exploration_fraction=0.0,
        second_moment_decay=0.1,
        gradient_floor=0.0005,
        temperature_fraction=0.03,
    ),
    "l0": StepSchedule(
        steps_per_restart=30,
        min_restart_count=5,
        max_restart_count=16,
        refinement_step_count=60,
        step_multiplier=40.0,
        max_step_size=0.6,
        late_step_fraction=0.4,
        refinement_step_fraction=0.4,
        final_step_fraction=0.12,
        noise_multiplier=10.0,
        warm_start_fraction=0.3,
        exploration_fraction=0.7,
        second_moment_decay=0.85,
        gradient_floor=0.1,
        temperature_fraction=0.05,
        refinement_temperature_factor=0.0,
        divergence_ratio=6.0,
    ),
}
