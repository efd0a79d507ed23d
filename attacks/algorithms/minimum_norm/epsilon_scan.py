"""The gradient-sign attacks at the smallest epsilon that succeeds, as Carlini and Wagner report them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.base import MarginParameters, MinimumNormAttack, store_first_solution
from attacks.base import AttackProperties
from attacks.core.losses import compute_margin, compute_signed_cross_entropy
from attacks.core.records import TensorRecord, select_by_row
from attacks.core.settings import PIXEL_RANGE_HINT, define_setting
from attacks.core.state import RowState
from attacks.geometry.linf import compute_linf_bounds, take_signed_step
from attacks.gradients.saturation import find_saturated_rows, flag_zero_gradient
from attacks.models.oracle import Oracle, Query


@dataclass(frozen=True)
class ScanParameters(MarginParameters):
    step_size: Tensor
    largest_epsilon: Tensor
    epsilon_count: Tensor


@dataclass(frozen=True)
class IGSParameters(ScanParameters):
    extra_steps: Tensor


@dataclass(frozen=True)
class ScanState[Parameters: ScanParameters](RowState[Parameters]):
    """Epsilon is `epsilon_index` times `step_size`. `clean_gradient_sign` has shape (batch_size, feature_count)."""

    epsilon_index: Tensor
    clean_gradient_sign: Tensor

    def compute_single_step_images(self, epsilon: Tensor) -> Tensor:
        """Return the images after one step of size `epsilon` (batch_size,) from the clean images."""
        return (self.inputs.clean_images + epsilon[:, None] * self.clean_gradient_sign).clamp(0, 1)


@dataclass(frozen=True)
class IGSState(ScanState[IGSParameters]):
    """The first step is the same at every epsilon, so each run starts at `first_images` with one step counted."""

    images: Tensor
    first_images: Tensor
    step_count: Tensor


@dataclass(frozen=True, kw_only=True)
class _EpsilonScan(MinimumNormAttack):
    """Success is not monotonic in epsilon, so epsilon is scanned upward and not bisected."""

    parameter_type: ClassVar[type[TensorRecord]] = ScanParameters
    # Epsilon must remain a multiple of `step_size`.
    max_finish_growth: ClassVar[float] = 0.0
    norm = "linf"

    step_size: float = define_setting(
        1 / 255, doc="The increment of epsilon", at_least=1e-5, at_most=1, hint=PIXEL_RANGE_HINT
    )
    largest_epsilon: float = define_setting(
        1.0, doc="The maximum epsilon to try", above=0, at_most=1, hint=PIXEL_RANGE_HINT
    )

    @property
    def _epsilon_count(self) -> int:
        return max(int(self.largest_epsilon / self.step_size + 1e-6), 1)

    def get_row_parameters(self) -> dict[str, Any]:
        return self.get_settings() | {"epsilon_count": self._epsilon_count}

    def get_properties(self) -> AttackProperties:
        return replace(super().get_properties(), search_limit=self.largest_epsilon)

    def initialize_state(self, rows: RowState[Any], oracle: Oracle) -> ScanState[Any]:
        rows, _, _ = self.evaluate_clean_images(rows, oracle)
        rows, logits, gradient = oracle.evaluate_query(
            rows, Query(rows.inputs.clean_images, compute_signed_cross_entropy)
        )
        margins = compute_margin(logits, rows.inputs.goal)
        is_saturated = find_saturated_rows(logits, rows.inputs.goal, margins, compute_signed_cross_entropy)
        outcome = flag_zero_gradient(rows.outcome, margins, gradient)
        outcome = outcome.set_vanished_gradient(outcome.has_vanished_gradient | is_saturated)
        # With no gradient at the clean image, no epsilon would move it.
        rows = replace(rows, outcome=outcome.mark_done(~gradient.any(1)))
        return ScanState(
            **vars(rows), epsilon_index=torch.ones_like(rows.row_indices), clean_gradient_sign=gradient.sign()
        )


def _evaluate_epsilon[State: ScanState[Any]](state: State, images: Tensor, logits: Tensor, is_last: Tensor) -> State:
    """Finish the rows where `images` succeed, and increase epsilon where they are the last iterate at this epsilon."""
    outcome = store_first_solution(state, images, logits)
    epsilon_index = state.epsilon_index + is_last
    outcome = outcome.mark_done(outcome.has_solution | (epsilon_index > state.parameters.epsilon_count))
    return replace(state, outcome=outcome, epsilon_index=epsilon_index)


@dataclass(frozen=True, kw_only=True)
class FGS(_EpsilonScan):
    """`fgsm` at the smallest epsilon that succeeds, as in Carlini and Wagner (2017)."""

    name: ClassVar[str] = "fgs"

    def estimate_step_count(self) -> int:
        return self._epsilon_count

    def count_passes_per_step(self) -> tuple[int, int]:
        return 1, 0

    def create_query(self, state: ScanState[ScanParameters]) -> Query:
        return Query(state.compute_single_step_images(state.epsilon_index * state.parameters.step_size), loss=None)

    def update_state(
        self, state: ScanState[ScanParameters], logits: Tensor, gradient: Tensor
    ) -> ScanState[ScanParameters]:
        images = self.create_query(state).images
        return _evaluate_epsilon(state, images, logits, is_last=torch.ones_like(state.outcome.is_done))


@dataclass(frozen=True, kw_only=True)
class IGS(_EpsilonScan):
    """`ifgm` at the smallest epsilon that succeeds, as in Carlini and Wagner (2017).

    Each epsilon restarts from the clean image. Their step size is 1/256; here it is 1/255, to stay on the 8-bit grid.
    They give no number of steps; here it is the number needed to reach epsilon, plus `extra_steps`.
    """

    name: ClassVar[str] = "igs"
    parameter_type = IGSParameters

    extra_steps: int = define_setting(
        10, doc="The steps at each epsilon beyond those needed to reach it", at_least=0, at_most=10**4
    )

    def estimate_step_count(self) -> int:
        # Few rows need more than a third of the range of epsilon.
        return (self._epsilon_count // 3 + 1) * (self._epsilon_count // 6 + self.extra_steps + 1)

    def initialize_state(self, rows: RowState[IGSParameters], oracle: Oracle) -> IGSState:
        state = super().initialize_state(rows, oracle)
        images = state.compute_single_step_images(rows.parameters.step_size)
        return IGSState(**vars(state), images=images, first_images=images, step_count=torch.ones_like(rows.row_indices))

    def create_query(self, state: IGSState) -> Query:
        return Query(state.images, compute_signed_cross_entropy)

    def update_state(self, state: IGSState, logits: Tensor, gradient: Tensor) -> IGSState:
        step_size = state.parameters.step_size[:, None]
        bounds = compute_linf_bounds(state.inputs.clean_images, state.epsilon_index[:, None] * step_size)
        next_images = take_signed_step(state.images, gradient, step_size, *bounds)
        is_last = state.step_count >= state.epsilon_index + state.parameters.extra_steps
        outcome = flag_zero_gradient(state.outcome, compute_margin(logits, state.inputs.goal), gradient)
        state = _evaluate_epsilon(replace(state, outcome=outcome), state.images, logits, is_last)
        return replace(
            state,
            images=select_by_row(is_last, state.first_images, next_images),
            step_count=(state.step_count + 1).masked_fill(is_last, 1),
        )
