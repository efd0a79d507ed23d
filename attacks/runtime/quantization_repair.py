"""Quantizing a minimum-norm example, then moving pixels by one level until it is adversarial again."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attacks.core.goals import Goal
from attacks.core.host_shortcuts import masked_update
from attacks.core.losses import compute_margin, compute_soft_margin
from attacks.core.records import select_by_row
from attacks.core.state import RowState
from attacks.geometry.l0 import split_channels
from attacks.models.oracle import Oracle, Query
from attacks.runtime.batch_loop import run_solver
from attacks.runtime.quantization import convert_levels_to_pixels

_MAX_ATTEMPT_COUNT = 100
_ATTEMPTS_PER_RELAXATION = 8
# In L0, the temperature of the soft margin as a multiple of the margin deficit.
_TEMPERATURE_RATIO = 4


def quantize_and_repair(rows: RowState[Any], oracle: Oracle, norm: str, levels: int, batch_size: int) -> RowState[Any]:
    """Return `rows` with each solution on the grid of `levels`, at a small increase of its distance in `norm`."""
    needs_repair = rows.outcome.has_solution & ~rows.oracle_state.has_non_finite_values
    rows = replace(rows, outcome=replace(rows.outcome, is_done=~needs_repair))
    return run_solver(RepairSolver(levels - 1, norm), rows, oracle, batch_size)


@dataclass(frozen=True)
class RepairState(RowState[Any]):
    """The state of a repair.

    Attributes:
        pixel_levels: The current image in levels, with shape (batch_size, feature_count).
        attempt_count: The images evaluated so far.
        radius: The Linf distance of the unquantized example, rounded up to levels.
        is_movable: The pixels that an L0 repair may move, with shape (batch_size, pixel_count).
    """

    pixel_levels: Tensor
    attempt_count: Tensor
    radius: Tensor
    is_movable: Tensor


@dataclass(frozen=True)
class RepairSolver:
    """Moves pixels in order of their first-order gain in margin, until the gains cover the deficit."""

    max_level: int
    norm: str

    def initialize_state(self, rows: RowState[Any], oracle: Oracle) -> RepairState:
        clean_images = rows.inputs.clean_images
        pixel_levels = (rows.outcome.best_images * self.max_level).round()
        is_perturbed = (pixel_levels - clean_images * self.max_level).abs() > 0.5
        return RepairState(
            **vars(rows),
            pixel_levels=pixel_levels,
            attempt_count=torch.zeros_like(rows.row_indices),
            radius=((rows.outcome.best_images - clean_images).abs().amax(1) * self.max_level - 1e-3).ceil(),
            is_movable=split_channels(is_perturbed, rows.inputs.channel_count).any(1),
        )

    def run_step(self, state: RepairState, oracle: Oracle) -> RepairState:
        query = Query(convert_levels_to_pixels(state.pixel_levels, self.max_level))
        if self.norm == "l0":
            query = replace(query, loss=partial(_compute_l0_loss, margin_threshold=state.outcome.margin_threshold))
        return self.update_state(*oracle.evaluate_query(state, query))

    def update_state(self, state: RepairState, logits: Tensor, gradient: Tensor) -> RepairState:
        outcome = state.outcome
        images = convert_levels_to_pixels(state.pixel_levels, self.max_level)
        deficit = outcome.margin_threshold - compute_margin(logits, state.inputs.goal)
        attempt_count = state.attempt_count + 1
        max_attempt_count = 2 * _MAX_ATTEMPT_COUNT if self.norm == "l0" else _MAX_ATTEMPT_COUNT
        outcome = replace(outcome, best_images=select_by_row(outcome.is_done, outcome.best_images, images))
        outcome = outcome.mark_done((deficit < 0) | (attempt_count >= max_attempt_count))
        state = replace(state, outcome=outcome, attempt_count=attempt_count)

        moves = (state.pixel_levels + gradient.sign()).clamp(0, self.max_level) - state.pixel_levels
        # Linf and L0 allow only moves that preserve the distance, and relax that constraint as attempts fail.
        if self.norm == "linf":
            radius = state.radius + attempt_count // _ATTEMPTS_PER_RELAXATION
            level_offsets = state.pixel_levels + moves - state.inputs.clean_images * self.max_level
            moves = moves * (level_offsets.abs() <= radius[:, None] + 0.5)
        elif self.norm == "l0":
            state = _add_movable_pixels(state, attempt_count % _ATTEMPTS_PER_RELAXATION == 0, moves, gradient)
            moves = moves * state.is_movable.repeat(1, state.inputs.channel_count)

        gains, order = (moves * gradient / self.max_level).sort(dim=1, descending=True, stable=True)
        # Later attempts require more gain, which passes a kink where the repairs for two classes cancel each other.
        required_gain = deficit * (1 + (attempt_count - 1) / 4)
        if self.norm == "l0":
            # A pixel that overshoots in both directions would otherwise be the only one that ever moves.
            required_gain = required_gain + gains[:, 0] * (attempt_count > 2 * _ATTEMPTS_PER_RELAXATION)
        is_selected = (gains.cumsum(1) - gains <= required_gain[:, None]) & (gains > 0)
        is_moved = torch.zeros_like(is_selected).scatter(1, order, is_selected)
        return replace(state, pixel_levels=state.pixel_levels + moves * is_moved)

    def restart_finished_rows(self, state: RepairState, oracle: Oracle) -> RepairState:
        return state


def _compute_l0_loss(logits: Tensor, goal: Goal, margin_threshold: Tensor) -> Tensor:
    """With few movable pixels, the gradient of the hard margin oscillates between tied classes."""
    temperature = _TEMPERATURE_RATIO * (margin_threshold - compute_margin(logits.detach(), goal))
    return compute_soft_margin(logits, goal, temperature.clamp(min=1e-20))


@masked_update
def _add_movable_pixels(state: RepairState, row_mask: Tensor, moves: Tensor, gradient: Tensor) -> RepairState:
    """Add the pixel with the largest gain. In the second half of the attempts, triple the count to avoid a failure."""
    late_relaxation_count = ((state.attempt_count - _MAX_ATTEMPT_COUNT) // _ATTEMPTS_PER_RELAXATION).clamp(min=0)
    new_pixel_count = row_mask * 3**late_relaxation_count
    gains = split_channels(moves * gradient, state.inputs.channel_count).sum(1).masked_fill(state.is_movable, -1)
    ranks = gains.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return replace(state, is_movable=state.is_movable | (ranks < new_pixel_count[:, None]))
