"""The `transfer` attack: one momentum loop, which the parts of a method configure."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from attacks.algorithms.fixed_budget.base import BudgetAttack, BudgetParameters
from attacks.algorithms.method_attack import MethodAttack
from attacks.core.losses import Loss, compute_margin, compute_signed_cross_entropy
from attacks.core.records import select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.geometry.l2 import project_onto_l2_ball
from attacks.geometry.linf import compute_linf_bounds, take_signed_step
from attacks.gradients.estimator import MethodOracle
from attacks.gradients.filters import accumulate_momentum, normalize_gradient
from attacks.gradients.methods import DEFAULT_SCHEDULE, Method, Schedule, parse_method
from attacks.gradients.sampling import RowSampler
from attacks.gradients.saturation import flag_zero_gradient
from attacks.models.oracle import Oracle, Query

# VMI samples its neighbors within this multiple of epsilon.
_NEIGHBORHOOD_RADIUS = 1.5


@dataclass(frozen=True)
class TransferParameters(BudgetParameters):
    steps: Tensor
    step_size: Tensor
    momentum: Tensor
    targeted_steps: Tensor
    targeted_step_size: Tensor


@dataclass(frozen=True)
class TransferState(RowState[TransferParameters]):
    """The iterate is `outcome.best_images`.

    Attributes:
        momentum_buffer: The decayed sum of the gradients, with shape (batch_size, feature_count).
        variance: VMI's mean gradient around the previous iterate minus the gradient at it, with the same shape.
        accumulates_raw_gradient: That of the method, which a compiled update cannot parse.
    """

    momentum_buffer: Tensor
    variance: Tensor
    step_index: Tensor
    accumulates_raw_gradient: bool


@dataclass(frozen=True, kw_only=True)
class Transfer(MethodAttack, BudgetAttack):
    """Examples that transfer to other models: MI-FGSM (Dong et al., 2018) with the parts that `method` names.

    The default method is advsweep's own. It spends one strongly transformed copy on each of many steps. The result is
    the last iterate, whether or not the source model misclassifies it.
    """

    name: ClassVar[str] = "transfer"
    revision: ClassVar[int] = 2
    parameter_type = TransferParameters

    epsilon: float = define_setting(16 / 255, doc="The maximum norm of the perturbation", at_least=0)
    method: str = define_setting("auto", doc="Parts joined by `+`, such as `mi+di+ti`; see transfer.md")
    steps: int | None = define_setting(
        None,
        doc="The number of steps; by default 50 for `auto` (150 if targeted), 300 for `cfm` and `logit`, otherwise 10",
        at_least=1,
        at_most=10**6,
    )
    step_size: float | None = define_setting(None, doc="The size of a step; by default the method's own", above=0)
    momentum: float = define_setting(1.0, doc="The decay factor of the accumulated gradient", at_least=0, at_most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_pixel_units("step_size", self.step_size or 0)

    def get_method(self) -> Method:
        return parse_method(self.method, has_fixed_budget=True)

    @property
    def _schedule(self) -> Schedule:
        return self.get_method().schedule or DEFAULT_SCHEDULE

    @property
    def _loss_function(self) -> Loss:
        return self.get_method().loss or compute_signed_cross_entropy

    def resolve_defaults(self, targeted: bool) -> Self:
        schedule = self._schedule
        return replace(self, steps=self.steps or (schedule.targeted_step_count if targeted else schedule.step_count))

    def estimate_step_count(self) -> int:
        return self.steps or self._schedule.step_count

    def count_passes_per_step(self) -> tuple[int, int]:
        method = self.get_method()
        pass_count = method.copy_count * method.view_count * (1 + method.neighbor_count)
        return pass_count, pass_count

    def get_settings(self) -> dict[str, Any]:
        steps = self.estimate_step_count()
        step_size = self.step_size or self.epsilon * self._schedule.compute_step_fraction(steps)
        return super().get_settings() | {"steps": steps, "step_size": step_size}

    def get_row_parameters(self) -> dict[str, Any]:
        targeted_settings = self.resolve_defaults(targeted=True).get_settings()
        return self.get_settings() | {f"targeted_{name}": targeted_settings[name] for name in ("steps", "step_size")}

    def initialize_state(self, rows: RowState[TransferParameters], oracle: Oracle) -> TransferState:
        is_targeted = rows.inputs.goal.signs > 0
        parameters = replace(
            rows.parameters,
            steps=torch.where(is_targeted, rows.parameters.targeted_steps, rows.parameters.steps),
            step_size=torch.where(is_targeted, rows.parameters.targeted_step_size, rows.parameters.step_size),
        )
        outcome = replace(rows.outcome, has_solution=torch.ones_like(is_targeted))
        zeros = torch.zeros_like(rows.inputs.clean_images)
        return TransferState(
            **vars(replace(rows, parameters=parameters, outcome=outcome)),
            momentum_buffer=zeros,
            variance=zeros if self.get_method().neighbor_count else zeros[:, :0],
            step_index=torch.zeros_like(rows.row_indices),
            accumulates_raw_gradient=self.get_method().accumulates_raw_gradient,
        )

    def _convert_to_pixel_size(self, size: Tensor, state: TransferState) -> Tensor:
        """Return the change per pixel of a perturbation that has the norm `size` and equal magnitudes."""
        return size if self.norm == "linf" else size / math.sqrt(state.momentum_buffer.shape[1])

    def create_query(self, state: TransferState) -> Query:
        images = state.outcome.best_images
        if self.get_method().uses_lookahead:
            # The authors normalize each gradient to a mean magnitude of 1, and the buffer to a sum of 1.
            distance = state.parameters.momentum * self._convert_to_pixel_size(state.parameters.step_size, state)
            buffer = state.momentum_buffer
            if state.accumulates_raw_gradient:
                buffer = normalize_gradient(buffer, 1)
            images = images + distance[:, None] * images.shape[1] * buffer
        return Query(images, self._loss_function)

    def run_step(self, state: TransferState, oracle: Oracle) -> TransferState:
        assert isinstance(oracle, MethodOracle)
        images = self.create_query(state).images
        sampler = RowSampler(state.inputs.seeds, state.step_index)
        if max_decay := self.get_method().max_perturbation_decay:
            images = images.lerp(
                state.inputs.clean_images, sampler.sample_range(0, max_decay)[:, None].to(images.dtype)
            )
        radius = self._convert_to_pixel_size(state.parameters.epsilon, state)
        state, logits, gradient = oracle.estimate_gradient(state, images, self._loss_function, radius)
        if neighbor_count := self.get_method().neighbor_count:
            gradient_sum = torch.zeros_like(gradient)
            for _ in range(neighbor_count):
                neighbors = images + _NEIGHBORHOOD_RADIUS * radius[:, None] * sampler.sample_noise(images.shape[1])
                state, _, neighbor_gradient = oracle.estimate_gradient(state, neighbors, self._loss_function, radius)
                gradient_sum += neighbor_gradient
            next_variance = gradient_sum / neighbor_count - gradient
            gradient = gradient + state.variance
            state = replace(state, variance=next_variance)
        return self.update_state(state, logits, gradient)

    def update_state(self, state: TransferState, logits: Tensor, gradient: Tensor) -> TransferState:
        parameters = state.parameters
        if state.accumulates_raw_gradient:
            direction = parameters.momentum[:, None] * state.momentum_buffer + gradient
        else:
            direction = accumulate_momentum(state.momentum_buffer, gradient, parameters.momentum)

        images = state.outcome.best_images
        clean_images = state.inputs.clean_images
        step_size = parameters.step_size[:, None]
        if self.norm == "linf":
            bounds = compute_linf_bounds(clean_images, parameters.epsilon[:, None])
            next_images = take_signed_step(images, direction, step_size, *bounds)
        else:
            next_images = images + step_size * normalize_gradient(direction, 2)
            next_images = project_onto_l2_ball(next_images, clean_images, parameters.epsilon)

        is_done = state.outcome.is_done
        step_index = state.step_index + ~is_done
        outcome = flag_zero_gradient(state.outcome, compute_margin(logits, state.inputs.goal), direction)
        outcome = replace(outcome, best_images=select_by_row(is_done, images, next_images))
        outcome = outcome.mark_done(step_index >= parameters.steps)
        return replace(state, outcome=outcome, momentum_buffer=direction, step_index=step_index)
