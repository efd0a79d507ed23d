"""The restarts of `minnorm`: where each begins, and how many a row gets. docs/minnorm.md gives the reasons."""

from dataclasses import replace

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.minnorm_schedules import StepSchedule
from attacks.algorithms.minimum_norm.minnorm_state import MinNormParameters, MinNormState, Phase
from attacks.core.host_shortcuts import masked_update
from attacks.core.records import select_by_row
from attacks.geometry.blocks import COARSE_GRID_SIZE, FINE_GRID_SIZE, expand_blocks, get_image_layout

# This restart begins at the clean image. It fails or ends far away if the model is flat there.
LOCAL_RESTART_INDEX = 1
# The fraction of the blocks that a restart from the best perturbation replaces with noise.
_RESAMPLED_FRACTION = 0.3
# Every second pair of restarts multiplies its noise by this factor, since the size of the flat region is unknown.
_SMALL_NOISE_FACTOR = 0.8
# Undefended models rarely exceed this flatness.
_MIN_FLATNESS = 3.6
_MAX_LOCAL_DISTANCE_RATIO = 1.4
_UNSOLVED_RESTART_COUNT = 4


def compute_phase(parameters: MinNormParameters, step_index: Tensor, step_count: Tensor) -> Phase:
    """Return the phase of step `step_index` in rows that take `step_count` steps."""
    refinement_step_index = step_index - (step_count - parameters.refinement_step_count)
    is_refining = refinement_step_index >= 0
    phase_length = torch.where(is_refining, parameters.refinement_step_count.clamp(min=1), parameters.steps_per_restart)
    phase_step_index = torch.where(is_refining, refinement_step_index, step_index % parameters.steps_per_restart)
    return Phase(
        is_refining=is_refining,
        is_first_step=phase_step_index == 0,
        restart_index=step_index // parameters.steps_per_restart,
        progress=(phase_step_index.to(parameters.kappa.dtype) / phase_length).clamp(max=1),
    )


def advance_phase(state: MinNormState, schedule: StepSchedule, distance_exponent: int) -> MinNormState:
    """Move to the next step, and finish the rows that have taken their last.

    Args:
        state: The rows after a step.
        schedule: The constants of their norm.
        distance_exponent: The power of a length with which the distances grow.
    """
    step_index = state.step_index + 1
    is_last_restart_over = step_index == state.step_count - state.parameters.refinement_step_count
    step_count = _add_restart(state.step_count, is_last_restart_over, state, schedule, distance_exponent)
    return replace(
        state,
        outcome=state.outcome.mark_done(step_index >= step_count),
        step_index=step_index,
        step_count=step_count,
        phase=compute_phase(state.parameters, step_index, step_count),
    )


@masked_update
def _add_restart(
    step_count: Tensor, row_mask: Tensor, state: MinNormState, schedule: StepSchedule, distance_exponent: int
) -> Tensor:
    """Return `step_count` with one more restart in the rows that are unsolved, or flat around their clean image."""
    parameters = state.parameters
    local_distance_ratio = (state.local_distance / state.outcome.best_distance) ** (1 / distance_exponent)
    gradient_ratio = state.max_gradient_norm / state.clean_gradient_norm
    flatness = gradient_ratio * local_distance_ratio.clamp(max=_MAX_LOCAL_DISTANCE_RATIO) ** 2
    extra_restart_count = schedule.restarts_per_log_flatness * (flatness / _MIN_FLATNESS).log()
    extra_restart_count = torch.where(state.outcome.has_solution, extra_restart_count, _UNSOLVED_RESTART_COUNT).round()
    required_step_count = parameters.steps + extra_restart_count * parameters.steps_per_restart
    is_extended = row_mask & (step_count < required_step_count) & (step_count < parameters.max_step_count)
    return step_count + is_extended * parameters.steps_per_restart


@masked_update
def initialize_phase(state: MinNormState, row_mask: Tensor, schedule: StepSchedule) -> MinNormState:
    """Begin a restart, or the refinement of the best perturbation, in the rows of `row_mask`."""
    is_restarting = row_mask & ~state.phase.is_refining
    # Rotating the row's noise gives new noise without a generator, which a step cannot hold per row.
    state = replace(state, noise=select_by_row(is_restarting, -state.noise.roll(37, 1), state.noise))
    best_perturbation = state.outcome.best_images - state.inputs.clean_images
    perturbation = _sample_starts(best_perturbation, is_restarting, state, schedule)
    weight_factor = torch.where(is_restarting, schedule.restart_weight_factor, 1.0)
    is_reset = is_restarting | (row_mask & state.outcome.has_solution)
    return replace(
        state,
        perturbation=select_by_row(is_reset, perturbation, state.perturbation),
        penalty_weight=torch.where(is_reset, weight_factor * state.best_penalty_weight, state.penalty_weight),
    )


@masked_update
def _sample_starts(best_perturbation: Tensor, row_mask: Tensor, state: MinNormState, schedule: StepSchedule) -> Tensor:
    """Return the first iterate of a restart in the rows of `row_mask`, and `best_perturbation` in the others."""
    restart_index = state.phase.restart_index
    image_shape = state.inputs.image_shape
    grid_sizes = torch.where(restart_index % 3 == 1, COARSE_GRID_SIZE, FINE_GRID_SIZE)
    grid_sizes = grid_sizes.masked_fill(restart_index % 3 == 0, max(get_image_layout(image_shape)))
    noise = expand_blocks(state.noise, image_shape, grid_sizes)

    amplitude = state.scale_per_pixel(schedule.noise_multiplier, schedule.max_noise)
    amplitude = torch.where(restart_index % 4 < 2, amplitude, _SMALL_NOISE_FACTOR * amplitude)
    # Each magnitude is between half of the amplitude and all of it.
    start = (noise + noise.sign()) * (amplitude[:, None] / 2) + schedule.warm_start_fraction * best_perturbation
    is_local = restart_index == LOCAL_RESTART_INDEX
    start = start.clamp(state.lower_bound, state.upper_bound) * ~is_local[:, None]

    is_partial = (restart_index % 2 == 1) & ~is_local & state.outcome.has_solution
    is_replaced = (noise.abs() > 1 - _RESAMPLED_FRACTION) | ~is_partial[:, None]
    return torch.where(is_replaced & row_mask[:, None], start, best_perturbation)
