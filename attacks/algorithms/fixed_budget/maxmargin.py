"""advsweep's own attack for robust accuracy. docs/robustness.md describes its stages."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor

from attacks.algorithms.fixed_budget.linear_screen import LinearScreen, screen_rows
from attacks.algorithms.fixed_budget.margin_ascent import MarginAscentSolver
from attacks.algorithms.fixed_budget.runs import (
    MultiRunAttack,
    RunParameters,
    RunSequence,
    define_eot_samples_setting,
)
from attacks.algorithms.fixed_budget.square import run_square
from attacks.algorithms.minimum_norm.minnorm import MinNorm
from attacks.core.random_numbers import sample_rows
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.geometry.balls import BALLS
from attacks.geometry.blocks import COARSE_GRID_SIZE, FINE_GRID_SIZE, get_image_layout
from attacks.geometry.linf import sample_linf_ball

_STAGE_NAMES = ("clean", "linear", "targeted", "restart", "minnorm", "square")
_CANDIDATE_CLASS_COUNT = 32
_MAX_TARGET_COUNT = 9
_MAX_NONLINEAR_TARGET_COUNT = 3
_TARGETED_STEP_COUNT = 6
_RESTART_STEP_COUNT = 20
_MAX_RESTART_COUNT = 36
_MAX_LINEAR_RESTART_COUNT = 9
_MIN_NONLINEAR_RESTART_COUNT = 2
# The spread of a row's restarts before it is measured, as a fraction of the margin gained so far.
_LINEAR_SPREAD = 0.01
_NONLINEAR_SPREAD = 0.17
_SPREAD_MULTIPLIER = 6
# Below this linearity, the gradients at the clean image say little about the rest of the ball.
_MIN_LINEARITY = 0.35
_SQUARE_START_QUERY_COUNT = 200
_FULL_SQUARE_QUERY_COUNT = 5000
_UNRELIABLE_DISTANCE_RATIO = 0.25
# The queries of each Square attack, and the fraction of the gradients' gain that it must reach for the next to run.
_SQUARE_ESCALATION = ((20, 0.6), (200, 1.15), (_FULL_SQUARE_QUERY_COUNT, math.inf))
# The first radius of an exploring restart, as a multiple of epsilon. A large one escapes a flat region.
_RADIUS_MULTIPLIERS = {"linf": 1.0, "l2": 12.0, "l1": 12.0}
# On a linear model, the true distance is assumed to be at least this fraction of the linear estimate.
_MIN_DISTANCE_RATIOS = {"linf": 0.75, "l2": 0.75, "l1": 0.5}

# A restart begins at the best image plus noise, at a random corner with blocks of one of three sizes, at the best image
# with some coarse or fine blocks resampled, or, in Linf, at the result of a short Square attack.
Start = Literal["best", "pixels", "fine", "coarse", "coarse_patches", "fine_patches", "square"]
_GRID_SIZES = {"fine": FINE_GRID_SIZE, "coarse": COARSE_GRID_SIZE}
_LINEAR_CYCLE: tuple[Start, ...] = ("best", "pixels", "fine")
_NONLINEAR_CYCLE: tuple[Start, ...] = (
    *("fine", "pixels", "best", "coarse", "coarse_patches", "square"),
    *("coarse_patches", "fine_patches", "fine", "coarse_patches", "best", "fine_patches"),
)
# After this many restarts, a new corner rarely exceeds the best image, so most restarts resample its blocks.
_LATE_RESTART_INDEX = 72
_LATE_CYCLE: tuple[Start, ...] = ("fine", *("coarse_patches", "fine_patches") * 3)
# The grid size, the magnitude above which a block's Gaussian sample selects it, and the first step size.
_PATCH_SETTINGS = {"coarse_patches": (COARSE_GRID_SIZE, 1.15, 1.0), "fine_patches": (FINE_GRID_SIZE, 1.75, 0.4)}
_L2_PATCH_MAGNITUDE = 1.0
_REFINEMENT_STEP_COUNT = 40
# A row is refined if its remaining margin is less than this fraction of the margin gained.
_REFINEMENT_DEFICIT_FRACTION = 0.01


@dataclass(frozen=True, kw_only=True)
class MaxMargin(MultiRunAttack):
    """advsweep's own attack for robust accuracy. It spends passes on a row according to how close the row comes.

    It estimates the distance to each class from the clean gradients, and tests that linear model at the nearest
    boundary. A row on which the model holds, and whose boundaries are all far outside the budget, needs nothing more.
    The others get a short ascent towards each near class, and then restarts for as long as the remaining margin is
    comparable to their spread. Where random search does as well as the gradients, a full Square attack follows.
    """

    name: ClassVar[str] = "maxmargin"

    effort: float = define_setting(
        1.0, doc="Multiplies the number of restarts, and widens the set of rows that get them", above=0, at_most=10**4
    )
    eot_samples: int = define_eot_samples_setting()

    def get_stage_names(self) -> tuple[str, ...]:
        return _STAGE_NAMES

    def estimate_step_count(self) -> int:
        # A typical row of a model with partly masked gradients.
        return math.ceil(100 * self.effort)

    def run_sequence(self, sequence: RunSequence) -> None:
        indices = sequence.find_remaining_indices()
        if not len(indices):
            return
        clean_margins = sequence.rows.outcome.best_margin[indices]
        candidate_count = math.ceil(_CANDIDATE_CLASS_COUNT * math.sqrt(self.effort))
        screen = screen_rows(sequence, indices, BALLS[self.norm], candidate_count)
        sequence.stage_index = _STAGE_NAMES.index("linear")
        sequence.record_images(indices, screen.probe_images, screen.probe_margin, screen.oracle_state)

        min_distance = screen.distances[:, 0] * screen.linearity * _MIN_DISTANCE_RATIOS[self.norm] / self.effort**0.25
        is_pruned = (screen.linearity > 0) & (min_distance > sequence.rows.parameters.epsilon[indices])
        sequence.finish_rows(indices[is_pruned])
        sequence.stage_index = _STAGE_NAMES.index("targeted")
        self._attack_near_classes(sequence, indices, screen)
        sequence.stage_index = _STAGE_NAMES.index("restart")
        self._run_restarts(sequence, indices, screen.linearity, clean_margins)
        self._refine_close_rows(sequence, indices, clean_margins)
        if self.norm == "l1":
            sequence.stage_index = _STAGE_NAMES.index("minnorm")
            self._minimize_l1_norm(sequence)
        sequence.stage_index = _STAGE_NAMES.index("square")
        # A gradient that is zero, or that predicts a boundary which no run has reached, is unreliable.
        has_unreliable_gradient = (
            screen.distances[:, 0] < _UNRELIABLE_DISTANCE_RATIO * sequence.rows.parameters.epsilon[indices]
        )
        has_unreliable_gradient |= sequence.rows.outcome.has_vanished_gradient[indices]
        run_square(sequence, self.norm, indices[has_unreliable_gradient], _FULL_SQUARE_QUERY_COUNT)
        sequence.finish_rows(indices[has_unreliable_gradient])
        is_tested = (screen.linearity < _MIN_LINEARITY) & ~has_unreliable_gradient
        self._attack_without_gradients(sequence, indices[is_tested], clean_margins[is_tested])

    def _attack_near_classes(self, sequence: RunSequence, indices: Tensor, screen: LinearScreen) -> None:
        solver = MarginAscentSolver(self.norm, sequence.oracle.levels, _TARGETED_STEP_COUNT, step_multiplier=1.0)
        epsilon = sequence.rows.parameters.epsilon[indices]
        max_distance = torch.maximum(epsilon / _MIN_DISTANCE_RATIOS[self.norm], screen.distances[:, 0])
        max_distance = 1.25 * max_distance * self.effort**0.25
        for rank in range(min(screen.classes.shape[1], math.ceil(_MAX_TARGET_COUNT * math.sqrt(self.effort)))):
            is_selected = ~sequence.rows.outcome.is_done[indices]
            if rank:
                is_selected &= screen.distances[:, rank] < max_distance
            if rank >= _MAX_NONLINEAR_TARGET_COUNT * self.effort:
                # The ranking is unreliable in these rows, and their restarts cover all classes.
                is_selected &= screen.linearity >= _MIN_LINEARITY
            if not is_selected.any():
                return
            sequence.run(solver, indices[is_selected], screen.classes[is_selected, rank])

    def _run_restarts(self, sequence: RunSequence, indices: Tensor, linearity: Tensor, clean_margins: Tensor) -> None:
        """Restart each row while its remaining margin, times its restart count, is within its expected spread."""
        is_nonlinear = linearity < _MIN_LINEARITY
        run_margins = [sequence.rows.outcome.best_margin[indices]]
        is_active = torch.ones_like(is_nonlinear)
        for restart_index in range(math.ceil(_MAX_RESTART_COUNT * self.effort)):
            outcome = sequence.rows.outcome[indices]
            gain = outcome.best_margin - clean_margins
            prior_spread = gain * (_LINEAR_SPREAD + _NONLINEAR_SPREAD * (1 - linearity) ** 2)
            spread = torch.stack(run_margins).std(0, correction=0) + prior_spread
            deficit = outcome.margin_threshold - outcome.best_margin
            is_within_spread = (restart_index + 1) * deficit < _SPREAD_MULTIPLIER * self.effort * spread
            is_required = is_nonlinear & (restart_index < _MIN_NONLINEAR_RESTART_COUNT * self.effort)
            is_allowed = is_nonlinear | (restart_index < _MAX_LINEAR_RESTART_COUNT * self.effort)
            is_active &= ~outcome.is_done & is_allowed & (is_within_spread | is_required)
            if not is_active.any():
                return
            margins = outcome.best_margin
            nonlinear_cycle = _NONLINEAR_CYCLE if restart_index < _LATE_RESTART_INDEX else _LATE_CYCLE
            for cycle, is_member in ((_LINEAR_CYCLE, ~is_nonlinear), (nonlinear_cycle, is_nonlinear)):
                is_selected = is_member & is_active
                if is_selected.any():
                    start = cycle[restart_index % len(cycle)]
                    margins[is_selected] = self._restart_rows(sequence, indices[is_selected], start)
            run_margins.append(margins)

    def _restart_rows(self, sequence: RunSequence, indices: Tensor, start: Start) -> Tensor:
        """Run one restart, and return the margin that it reaches in each row."""
        solver = MarginAscentSolver(self.norm, sequence.oracle.levels, _RESTART_STEP_COUNT, 1.0, temperature=0.02)
        if start == "best":
            return sequence.run(solver, indices, None, partial(_perturb_best_images, solver=solver)).best_margin
        if start in _PATCH_SETTINGS and self.norm != "l1":
            grid_size, min_magnitude, step_multiplier = _PATCH_SETTINGS[start]
            solver = replace(solver, step_multiplier=step_multiplier)
            if self.norm == "l2":
                # The patches must be large enough to leave a flat region, as a corner does.
                min_magnitude = _L2_PATCH_MAGNITUDE
                solver = replace(solver, step_multiplier=2.0, radius_multiplier=_RADIUS_MULTIPLIERS["l2"])
            sample_images = partial(_resample_patches, solver=solver, grid_size=grid_size, min_magnitude=min_magnitude)
            return sequence.run(solver, indices, None, sample_images).best_margin
        if start == "square" and self.norm == "linf":
            # The random search only initializes this restart, so its stage remains `restart`.
            images, margins = run_square(sequence, self.norm, indices, _SQUARE_START_QUERY_COUNT)
            is_remaining = ~sequence.rows.outcome.is_done[indices]
            if is_remaining.any():
                outcome = sequence.run(solver, indices[is_remaining], None, images[is_remaining])
                margins[is_remaining] = outcome.best_margin
            return margins
        solver = replace(
            solver, step_multiplier=2.0, temperature=0.07, radius_multiplier=_RADIUS_MULTIPLIERS[self.norm]
        )
        sample_images = partial(_sample_corners, solver=solver, grid_size=_GRID_SIZES.get(start))
        return sequence.run(solver, indices, None, sample_images).best_margin

    def _refine_close_rows(self, sequence: RunSequence, indices: Tensor, clean_margins: Tensor) -> None:
        """Continue from the best image with small steps, since a short restart ends slightly below its maximum."""
        outcome = sequence.rows.outcome[indices]
        max_deficit = _REFINEMENT_DEFICIT_FRACTION * (outcome.best_margin - clean_margins)
        is_close = ~outcome.is_done & (outcome.margin_threshold - outcome.best_margin < max_deficit)
        if is_close.any():
            step_count = math.ceil(_REFINEMENT_STEP_COUNT * math.sqrt(self.effort)) + 1
            solver = MarginAscentSolver(self.norm, sequence.oracle.levels, step_count, 0.15, temperature=0.001)
            sequence.run(solver, indices[is_close], None, outcome.best_images[is_close])

    def _minimize_l1_norm(self, sequence: RunSequence) -> None:
        """Continue from the result of `minnorm`, whose preconditioned steps select sparse features more reliably."""
        indices = sequence.find_remaining_indices()
        if len(indices):
            images = sequence.run_attack(MinNorm(norm="l1", steps=math.ceil(200 * math.sqrt(self.effort))), indices)
            solver = MarginAscentSolver(self.norm, sequence.oracle.levels, _RESTART_STEP_COUNT, 0.1, temperature=0.02)
            sequence.run(solver, indices, None, images)

    def _attack_without_gradients(self, sequence: RunSequence, indices: Tensor, clean_margins: Tensor) -> None:
        """Run ever longer Square attacks on the rows where they gain about as much margin as the gradients did."""
        gradient_gain = sequence.rows.outcome.best_margin[indices] - clean_margins
        needs_longer_search = torch.ones_like(indices, dtype=torch.bool)
        for query_count, min_gain_ratio in _SQUARE_ESCALATION:
            _, margins = run_square(sequence, self.norm, indices[needs_longer_search], query_count)
            square_gain = margins - clean_margins[needs_longer_search]
            needs_longer_search[needs_longer_search.clone()] = (
                square_gain >= min_gain_ratio * gradient_gain[needs_longer_search]
            )


def _get_noise_amplitude(rows: RowState[RunParameters], solver: MarginAscentSolver) -> Tensor:
    """Return the magnitude (batch_size, 1) that has a norm of the solver's first radius if every feature has it."""
    feature_count = rows.inputs.clean_images.shape[1]
    amplitude: Tensor = solver.radius_multiplier * rows.parameters.epsilon / feature_count ** (1 / solver.ball.order)
    return amplitude[:, None]


def _sample_grid(rows: RowState[RunParameters], grid_size: int | None) -> Tensor:
    """Return flat Gaussian noise that is constant on each block of a grid, or on each pixel without `grid_size`."""
    channel_count, height, width = get_image_layout(rows.inputs.image_shape)
    grid_shape = (min(grid_size or height, height), min(grid_size or width, width))
    samples = sample_rows(torch.randn, rows.inputs.seeds, channel_count * math.prod(grid_shape))
    samples = samples.to(rows.inputs.clean_images).view(-1, channel_count, *grid_shape)
    return torch.nn.functional.interpolate(samples, (height, width)).flatten(1)


def _sample_corners(rows: RowState[RunParameters], solver: MarginAscentSolver, grid_size: int | None) -> Tensor:
    return rows.inputs.clean_images + _get_noise_amplitude(rows, solver) * _sample_grid(rows, grid_size).sign()


def _resample_patches(
    rows: RowState[RunParameters], solver: MarginAscentSolver, grid_size: int, min_magnitude: float
) -> Tensor:
    """Return the best images with the blocks whose sample exceeds `min_magnitude` moved to a random corner."""
    samples = _sample_grid(rows, grid_size)
    corners = rows.inputs.clean_images + _get_noise_amplitude(rows, solver) * samples.sign()
    return torch.where(samples.abs() > min_magnitude, corners, rows.outcome.best_images)


def _perturb_best_images(rows: RowState[RunParameters], solver: MarginAscentSolver) -> Tensor:
    noise = sample_linf_ball(rows.inputs.seeds, rows.inputs.clean_images)
    return rows.outcome.best_images + 2 * _get_noise_amplitude(rows, solver) * noise
