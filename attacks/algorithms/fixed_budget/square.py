"""The Square attack, a random search that needs only logits, by Andriushchenko et al. (arXiv:1912.00049)."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from attacks.algorithms.fixed_budget.runs import (
    MultiRunAttack,
    RunParameters,
    RunSequence,
    RunSolver,
    record_iterate,
)
from attacks.core.losses import compute_margin
from attacks.core.random_numbers import sample_counter_based_uniform, sample_rows
from attacks.core.settings import define_setting
from attacks.core.state import Inputs, RowState
from attacks.geometry.balls import BALLS, BallNorm
from attacks.geometry.blocks import get_image_layout
from attacks.models.oracle import Oracle, Query
from attacks.runtime.solver import ModelAccess

# The window area halves after each of these numbers of candidates.
_HALVING_QUERY_COUNTS = (11, 51, 201, 501, 1001, 2001, 4001, 6001, 8001)
_INITIAL_AREA = 0.8
_INITIAL_TILE_COUNT = 5


def create_pattern(height: int, width: int, order: float) -> Tensor:
    """Return two stacked peaks of opposite sign, with shape (height, width) and a norm of 1 in L1 or L2."""

    def create_peak(peak_height: int) -> Tensor:
        row_distances = (torch.arange(peak_height) - peak_height // 2).abs()
        column_distances = (torch.arange(width) - width // 2).abs()
        ring_count = max(peak_height, width) // 2 + 1
        ring_weights = torch.arange(1.0, ring_count + 1, dtype=torch.float64) ** (-4 if order == 1 else -2)
        # A pixel lies in every concentric rectangle from its own ring outward.
        peak = ring_weights.flip(0).cumsum(0).flip(0)[torch.maximum(row_distances[:, None], column_distances)]
        return torch.nn.functional.normalize(peak, order, dim=(0, 1))

    pattern = torch.cat([create_peak(height // 2), -create_peak(height - height // 2)])
    return torch.nn.functional.normalize(pattern, order, dim=(0, 1))


def _convert_to_signs(uniform_samples: Tensor) -> Tensor:
    return 2 * (uniform_samples < 0.5).to(uniform_samples.dtype) - 1


def create_initial_images(rows: RowState[RunParameters], norm: BallNorm) -> Tensor:
    """Return vertical stripes in Linf, and otherwise a tiling of the pattern, with random signs."""
    clean_images = rows.inputs.clean_images
    epsilon = rows.parameters.epsilon
    channel_count, height, width = get_image_layout(rows.inputs.image_shape)
    tile_size = max(height // _INITIAL_TILE_COUNT, 1)
    if norm == "linf":
        tile = torch.ones(height, 1)
    else:
        tile = create_pattern(tile_size, min(tile_size, width), BALLS[norm].order)
    grid_shape = (channel_count, height // tile.shape[0], width // tile.shape[1])
    signs = _convert_to_signs(sample_rows(torch.rand, rows.inputs.seeds, math.prod(grid_shape)))
    noise = torch.kron(signs.view(-1, *grid_shape).to(clean_images), tile.to(clean_images))
    extra_height, extra_width = height - noise.shape[2], width - noise.shape[3]
    padding = (extra_width // 2, math.ceil(extra_width / 2), extra_height // 2, math.ceil(extra_height / 2))
    noise = torch.nn.functional.pad(noise, padding).flatten(1)
    if norm != "l1":
        noise = BALLS[norm].scale_to_radius(noise, epsilon)
    return BALLS[norm].project(clean_images + noise, clean_images, epsilon)


@dataclass(frozen=True)
class SquareState(RowState[RunParameters]):
    """The accepted iterate is `outcome.best_images`. `patterns` holds the pattern and its transpose for each row."""

    candidate_images: Tensor
    patterns: Tensor
    step_index: Tensor


@dataclass(frozen=True)
class SquareSolver(RunSolver[SquareState]):
    """The random search at one window size. It evaluates its initial images, and then `step_count` candidates."""

    area_fraction: float

    def _get_window_shape(self, inputs: Inputs) -> tuple[int, int]:
        _, height, width = get_image_layout(inputs.image_shape)
        side = max(round(math.sqrt(self.area_fraction * height * width)), 1)
        if self.norm != "linf":
            side = max(side, 3)
            side += 1 - side % 2
        return min(side, height), min(side, width)

    def initialize_state(self, rows: RowState[RunParameters], oracle: Oracle) -> SquareState:
        images = rows.outcome.best_images
        patterns = images.new_zeros(1)
        if self.norm != "linf":
            height, width = self._get_window_shape(rows.inputs)
            orientations = [
                create_pattern(height, width, self.ball.order),
                create_pattern(width, height, self.ball.order).T,
            ]
            patterns = torch.stack(orientations).flatten(1).to(images)
        return SquareState(
            **vars(rows),
            candidate_images=self.quantize_images(rows, images),
            patterns=patterns.expand(len(rows), *patterns.shape),
            step_index=torch.zeros_like(rows.row_indices),
        )

    def create_query(self, state: SquareState) -> Query:
        return Query(state.candidate_images, loss=None)

    def update_state(self, state: SquareState, logits: Tensor, gradient: Tensor) -> SquareState:
        margins = compute_margin(logits, state.inputs.goal)
        outcome, _ = record_iterate(state.outcome, state.candidate_images, margins, margins)
        state = replace(state, outcome=outcome.mark_done(state.step_index >= self.step_count))

        channel_count, _, _ = get_image_layout(state.inputs.image_shape)
        samples = sample_counter_based_uniform(state.inputs.seeds, state.step_index, 5 + channel_count)
        signs = _convert_to_signs(samples[:, 5:, None].to(margins.dtype))
        window = self._sample_window(state.inputs, samples[:, :2])
        if self.norm == "linf":
            clean_values = state.inputs.clean_images.gather(1, window).view(len(state), channel_count, -1)
            values = (clean_values + state.parameters.epsilon[:, None, None] * signs).clamp(0, 1)
            images = outcome.best_images.scatter(1, window, values.flatten(1))
        else:
            pattern = torch.where(samples[:, 4:5] < 0.5, state.patterns[:, 0], state.patterns[:, 1])
            images = self._move_mass(
                state, window, self._sample_window(state.inputs, samples[:, 2:4]), signs * pattern[:, None]
            )
        return replace(state, candidate_images=self.quantize_images(state, images), step_index=state.step_index + 1)

    def _sample_window(self, inputs: Inputs, uniform_samples: Tensor) -> Tensor:
        """Return the feature indices of a window in every channel, with shape (batch_size, window_feature_count)."""
        channel_count, height, width = get_image_layout(inputs.image_shape)
        window_height, window_width = self._get_window_shape(inputs)
        top = (uniform_samples[:, :1] * (height - window_height + 1)).long()
        left = (uniform_samples[:, 1:] * (width - window_width + 1)).long()
        feature_indices = torch.arange(channel_count * height * width, device=top.device).view(-1, height, width)
        return top * width + left + feature_indices[:, :window_height, :window_width].flatten()

    def _move_mass(self, state: SquareState, window: Tensor, source_window: Tensor, pattern: Tensor) -> Tensor:
        """Clear `source_window`, and give its budget and any unused budget to `window`, channel by channel."""
        order = self.ball.order
        channel_count = pattern.shape[1]
        clean_images = state.inputs.clean_images
        epsilon = state.parameters.epsilon
        perturbation = state.outcome.best_images - clean_images
        unused_mass = (epsilon**order - self.ball.compute_norm(perturbation) ** order).clamp(min=0)

        def take_values(indices: Tensor) -> Tensor:
            values = perturbation.gather(1, indices).view_as(pattern)
            perturbation.scatter_(1, indices, 0.0)
            return values

        def compute_mass(values: Tensor) -> Tensor:
            return values.abs().pow(order).sum(2, keepdim=True)

        old_values = take_values(window)
        mass = compute_mass(old_values) + compute_mass(take_values(source_window))
        mass = mass + unused_mass[:, None, None] / channel_count
        direction = pattern + old_values / (compute_mass(old_values) ** (1 / order) + 1e-12)
        values = direction * (mass / (compute_mass(direction) + 1e-12)) ** (1 / order)
        if self.norm == "l1":
            perturbation.scatter_(1, window, channel_count * values.flatten(1))
            return self.ball.project(clean_images + perturbation, clean_images, epsilon)
        perturbation.scatter_(1, window, values.flatten(1))
        return (clean_images + self.ball.scale_to_radius(perturbation, epsilon)).clamp_(0, 1)


def run_square(
    sequence: RunSequence, norm: BallNorm, indices: Tensor, query_count: int, initial_area: float = _INITIAL_AREA
) -> tuple[Tensor, Tensor]:
    """Run the attack on those rows at `indices` that are not done.

    Returns:
        The final images (len(indices), feature_count) and their margins, which are -inf for rows that were done.
    """
    images = sequence.rows.inputs.clean_images[indices]
    margins = torch.full_like(images[:, 0], -torch.inf)
    boundaries = [count for count in (0, *_HALVING_QUERY_COUNTS) if count < query_count] + [query_count]
    for phase_index, (start, stop) in enumerate(pairwise(boundaries)):
        is_remaining = ~sequence.rows.outcome.is_done[indices]
        if not is_remaining.any():
            break
        solver = SquareSolver(norm, sequence.oracle.levels, stop - start - 1, initial_area / 2**phase_index)
        initial_images = images[is_remaining] if phase_index else partial(create_initial_images, norm=norm)
        outcome = sequence.run(solver, indices[is_remaining], initial_images=initial_images)
        images[is_remaining] = outcome.best_images
        margins[is_remaining] = outcome.best_margin
    return images, margins


@dataclass(frozen=True, kw_only=True)
class Square(MultiRunAttack):
    """Andriushchenko et al. (2020): resample the perturbation in a random square, and keep it if the margin rises.

    It needs no gradient. The window schedule is AutoAttack's, which does not scale with `queries`. Unlike the authors'
    code, each row has its own window positions, and the targeted loss is also the margin.
    """

    name: ClassVar[str] = "square"
    model_access: ClassVar[ModelAccess] = "scores"

    queries: int = define_setting(5000, doc="The maximum number of forward passes per row", at_least=2, at_most=10**7)
    initial_area: float = define_setting(
        _INITIAL_AREA, doc="The first window's fraction of the image", above=0, at_most=1
    )

    def estimate_step_count(self) -> int:
        return self.queries

    def run_sequence(self, sequence: RunSequence) -> None:
        # The clean image is the first query.
        indices = sequence.find_remaining_indices()
        run_square(sequence, self.norm, indices, self.queries - 1, self.initial_area)
        sequence.finish_rows(indices)
