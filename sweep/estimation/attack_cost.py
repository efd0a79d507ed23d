"""The passes and the time of each group of rows, from samples that share a time limit."""

import logging
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attacks.algorithms.fixed_budget.runs import MultiRunAttack
from attacks.runtime.batch_loop import get_block_step_count
from sweep.estimation.attack_groups import AttackGroup
from sweep.estimation.calibration import Calibration, ModelTimes
from sweep.estimation.records import MIN_RELIABLE_SAMPLE_SIZE, Basis
from sweep.estimation.sample_run import SampleRun, SampleRunner, is_user_attack
from sweep.planning.shards import get_min_shard_seconds
from sweep.workers.chunks import get_trial_gpu_bytes, split_into_chunks

logger = logging.getLogger(__name__)

# The time limit is divided between this many groups at a time, so that each gets enough for a measurement.
_MAX_SHARING_GROUP_COUNT = 6
# A sample must be able to take this many steps within its time limit.
_MIN_STEP_COUNT = 4
# The fraction of a group's time limit after which a full batch that cannot finish gives way to a few rows.
_PROBE_FRACTION = 0.15
_MIN_SMALL_SAMPLE_SIZE = 3
# With one row, a randomized user attack would not repeat its rows.
_MIN_USER_SAMPLE_SIZE = 2
_RETRY_TIME_FRACTION = 0.5
# A few rows are tried if they would finish with this fraction of their steps.
_MIN_STEP_FRACTION = 0.3
# The fraction of the remaining time that another sample is sized to take.
_PLANNED_TIME_FRACTION = 0.6
# A shorter first run is dominated by the costs that a worker has only once.
_MIN_WARM_SECONDS = 1.0
# The clean image and the example are evaluated on the source.
_EVALUATION_PASS_COUNT = 2


@dataclass(frozen=True, kw_only=True)
class GroupCost:
    """The cost of all rows of a group, without their scoring.

    Attributes:
        pass_counts: The forward and backward passes, with shape (2,).
        seconds: The duration in one trial.
        chunk_size: The number of rows that a worker attacks in one call.
        sample_size: The number of rows that were attacked.
        finished_run: A sample that ran to completion, if there is one.
    """

    pass_counts: np.ndarray
    seconds: float
    basis: Basis
    chunk_size: int
    sample_size: int = 0
    finished_run: SampleRun | None = None


def estimate_attack_costs(
    calibration: Calibration, groups: Sequence[AttackGroup], time_limit_seconds: float
) -> dict[AttackGroup, GroupCost]:
    """Return the cost of each of `groups`. The groups that get none of `time_limit_seconds` are extrapolated."""
    model_times = {group: calibration.measure_model_times(group.cells[0].source) for group in groups}
    nominal_seconds = {group: _compute_nominal_seconds(group, model_times[group]) for group in groups}
    queue = sorted(groups, key=nominal_seconds.__getitem__, reverse=True)
    # The most expensive group of every attack precedes the other groups, which can be extrapolated from it.
    first_groups = set({group.attack.name: group for group in reversed(queue)}.values())
    queue.sort(key=lambda group: group not in first_groups)

    costs = {}
    deadline = time.perf_counter() + time_limit_seconds
    for index, group in enumerate(queue):
        remaining_seconds = deadline - time.perf_counter()
        if remaining_seconds <= 0:
            break
        # The square root leaves time for the cheap groups, whose nominal step counts can be far too low.
        weights = [math.sqrt(nominal_seconds[other]) for other in queue[index : index + _MAX_SHARING_GROUP_COUNT]]
        group_seconds = remaining_seconds * weights[0] / sum(weights)
        try:
            cost = _measure_cost(calibration, group, model_times[group], group_seconds, remaining_seconds)
        except Exception as error:
            # A run would store the rows of the other cells, so this does not reject the sweep.
            logger.warning("A sample of %s failed: %s: %s", group.cells[0], type(error).__name__, error)
            continue
        if cost:
            costs[group] = cost
    return {
        group: costs.get(group) or _extrapolate_cost(calibration, group, costs, nominal_seconds) for group in groups
    }


def _compute_nominal_seconds(group: AttackGroup, times: ModelTimes) -> float:
    forward_pass_count, backward_pass_count = group.row_counts @ group.nominal_pass_counts
    forward_pass_count += _EVALUATION_PASS_COUNT * group.row_counts.sum()
    return float(times.compute_pass_seconds(forward_pass_count, backward_pass_count))


def _extrapolate_cost(
    calibration: Calibration,
    group: AttackGroup,
    measured_costs: dict[AttackGroup, GroupCost],
    nominal_seconds: dict[AttackGroup, float],
) -> GroupCost:
    """Correct the nominal cost of `group` by the ratios that were measured for the same attack, if there are any."""
    pass_counts = group.row_counts @ group.nominal_pass_counts
    seconds = nominal_seconds[group]
    if similar_groups := [other for other in measured_costs if other.attack.name == group.attack.name]:
        seconds *= statistics.median(measured_costs[other].seconds / nominal_seconds[other] for other in similar_groups)
        pass_counts = pass_counts * statistics.median(
            measured_costs[other].pass_counts.sum() / (other.row_counts @ other.nominal_pass_counts).sum()
            for other in similar_groups
        )
    chunk_size = _estimate_chunk_size(calibration, group, seconds / group.row_counts.sum(), batch_size=1)
    return GroupCost(pass_counts=pass_counts, seconds=seconds, basis="extrapolated", chunk_size=chunk_size)


def _measure_cost(
    calibration: Calibration, group: AttackGroup, times: ModelTimes, limit_seconds: float, max_seconds: float
) -> GroupCost | None:
    """Return the cost from samples that take about `limit_seconds`, or None if one row needs over `max_seconds`."""
    step_seconds = times.compute_pass_seconds(*group.attack.count_passes_per_step())
    if 2 * times.validation_seconds + _MIN_STEP_COUNT * step_seconds > max_seconds:
        return None
    runner = SampleRunner(calibration, group)
    deadline = time.perf_counter() + limit_seconds
    step_count = float(
        np.average([cell.attack.estimate_step_count() for cell in group.cells], weights=group.row_counts)
    )
    min_step_count = 2 * step_count if is_user_attack(group) else _MIN_STEP_COUNT
    row_count = min(runner.batch_size, max(int(limit_seconds / (min_step_count * step_seconds)), 1))
    # The rows that remain in these attacks are the expensive ones, so a full batch is the better sample.
    stops_at_success = isinstance(group.attack, MultiRunAttack) or getattr(group.attack, "stop_early", False)
    run = runner.run_sample(row_count, limit_seconds, None if stops_at_success else _PROBE_FRACTION * limit_seconds)
    if not run.result and is_user_attack(group) and row_count > _MIN_USER_SAMPLE_SIZE:
        # A stopped sample of user code gives no speed, so a smaller one gets additional time.
        retry_seconds = _RETRY_TIME_FRACTION * limit_seconds
        deadline = time.perf_counter() + retry_seconds
        run = runner.run_sample(_MIN_USER_SAMPLE_SIZE, retry_seconds)

    if run.result:
        run = _enlarge_sample(calibration, group, runner, run, deadline)
    elif not run.has_speed:
        return None
    batching_factor = 1.0
    if not run.result and (small_run := _run_small_sample(runner, run, step_count, deadline)):
        batching_factor = _compute_batching_factor(small_run, run)
        run = small_run

    runs = [run, *_run_further_samples(group, runner, run, deadline)]
    completed_runs = [_complete_run(calibration, group, sample_run) for sample_run in runs]
    setup_times = [_estimate_setup_seconds(group, sample_run, times) for sample_run in runs]
    setup_seconds = statistics.mean(setup_times)
    scale = group.total_cost / sum(sample_run.rows.costs.sum() for sample_run in runs)
    pass_counts = np.sum([run_pass_counts for run_pass_counts, _ in completed_runs], 0)
    seconds = (sum(run_seconds for _, run_seconds in completed_runs) - sum(setup_times)) * batching_factor * scale
    total_row_count = int(group.row_counts.sum())
    chunk_size = _estimate_chunk_size(calibration, group, seconds / total_row_count, runner.batch_size)
    return GroupCost(
        pass_counts=pass_counts * scale,
        seconds=float(seconds + setup_seconds * math.ceil(total_row_count / chunk_size)),
        basis="sample" if run.result else "partial sample",
        chunk_size=chunk_size,
        sample_size=sum(len(sample_run.rows.indices) for sample_run in runs),
        finished_run=run if run.result else None,
    )


def _estimate_setup_seconds(group: AttackGroup, run: SampleRun, times: ModelTimes) -> float:
    """Return the part of the first block that validates and adapts the model, which a worker does once per chunk."""
    if not run.block_end_seconds:
        return 0.0
    step_seconds = times.compute_pass_seconds(*group.attack.count_passes_per_step())
    work_seconds = len(run.rows.indices) * times.forward_seconds + run.block_row_steps[0] * step_seconds
    return max(run.block_end_seconds[0] - work_seconds, 0.0)


def _run_further_samples(group: AttackGroup, runner: SampleRunner, run: SampleRun, deadline: float) -> list[SampleRun]:
    """Attack other rows until `deadline`, unless the finished `run` shows that all rows take the same passes."""
    row_count = len(run.rows.indices)
    if not run.result or (row_count >= MIN_RELIABLE_SAMPLE_SIZE and len(run.result.forward_passes.unique()) == 1):
        return []
    runs = []
    for sample_index in range(1, group.row_counts.sum() // row_count):
        remaining_seconds = deadline - time.perf_counter()
        if remaining_seconds < run.seconds:
            break
        # A stopped sample is kept, because omitting it would omit the slowest rows.
        next_run = runner.run_sample(row_count, remaining_seconds + run.seconds, sample_index=sample_index)
        if next_run.result or next_run.has_speed:
            runs.append(next_run)
    return runs


def _run_small_sample(
    runner: SampleRunner, batch_run: SampleRun, step_count: float, deadline: float
) -> SampleRun | None:
    """Attack fewer rows than `batch_run`, if they may finish their `step_count` steps before `deadline`."""
    remaining_seconds = deadline - time.perf_counter()
    affordable_row_count = remaining_seconds / (step_count * batch_run.compute_row_step_seconds())
    row_count = max(int(_PLANNED_TIME_FRACTION * affordable_row_count), _MIN_SMALL_SAMPLE_SIZE)
    row_count = min(row_count, len(batch_run.rows.indices) // 2 or 1)
    if affordable_row_count < _MIN_STEP_FRACTION * row_count:
        return None
    run = runner.run_sample(row_count, remaining_seconds)
    return run if run.has_speed else None


def _enlarge_sample(
    calibration: Calibration, group: AttackGroup, runner: SampleRunner, run: SampleRun, deadline: float
) -> SampleRun:
    """Return a finished run that is as close to a worker's chunk as the time until `deadline` allows."""
    for _ in range(2):
        row_count = len(run.rows.indices)
        row_seconds = run.seconds / row_count
        remaining_seconds = deadline - time.perf_counter()
        next_row_count = min(
            _estimate_chunk_size(calibration, group, row_seconds, runner.batch_size),
            int(_PLANNED_TIME_FRACTION * remaining_seconds / row_seconds),
        )
        if next_row_count < (row_count if run.seconds < _MIN_WARM_SECONDS else 1.5 * row_count):
            break
        next_run = runner.run_sample(next_row_count, remaining_seconds)
        if not next_run.result:
            break
        run = next_run
        if next_row_count == row_count:
            break
    return run


def _complete_run(calibration: Calibration, group: AttackGroup, run: SampleRun) -> tuple[np.ndarray, float]:
    """Return the passes (2,) and the seconds of `run`, with an estimate for the rows that it did not finish."""
    if run.result:
        return np.array([run.result.forward_passes.sum().item(), run.result.backward_passes.sum().item()]), run.seconds
    block_step_count = get_block_step_count(calibration.create_sample_image())
    elapsed_step_count = block_step_count * len(run.block_row_steps)
    active_row_count = run.block_row_steps[-1] // block_step_count
    cell_step_counts = np.array([cell.attack.estimate_step_count() for cell in group.cells])
    step_counts = cell_step_counts[run.rows.cell_indices]
    # The active rows are those with the most steps. One that has exceeded its steps is assumed to need as many again.
    active_step_counts = np.sort(step_counts)[-active_row_count:]
    is_overdue = active_step_counts < elapsed_step_count
    remaining_row_steps = np.where(is_overdue, elapsed_step_count, active_step_counts - elapsed_step_count).sum()

    passes_per_step = group.nominal_pass_counts[run.rows.cell_indices].sum(0) / step_counts.sum()
    row_step_seconds = run.compute_row_step_seconds()
    if isinstance(group.attack, MultiRunAttack):
        # The later stages of a cascade have other passes per step than the first, which was timed.
        times = calibration.measure_model_times(group.cells[0].source)
        timed_seconds = times.compute_pass_seconds(*group.attack.count_passes_per_step())
        row_step_seconds *= times.compute_pass_seconds(*passes_per_step) / timed_seconds
    total_row_steps = run.row_step_count + remaining_row_steps
    return passes_per_step * total_row_steps, float(run.seconds + remaining_row_steps * row_step_seconds)


def _compute_batching_factor(small_run: SampleRun, batch_run: SampleRun) -> float:
    """Return the time per row in the batch of `batch_run`, relative to that in the batch of `small_run`.

    A step has a fixed cost, which lasts until the slowest row of a batch is done, and a cost per active row.
    """
    block_count = min(len(small_run.block_row_steps), len(batch_run.block_row_steps))
    small_size, batch_size = small_run.block_row_steps[0], batch_run.block_row_steps[0]
    if batch_size <= small_size:
        return 1.0
    small_seconds = small_size * small_run.compute_row_step_seconds(block_count)
    batch_seconds = batch_size * batch_run.compute_row_step_seconds(block_count)
    seconds_per_row = np.clip(
        (batch_seconds - small_seconds) / (batch_size - small_size), 0, batch_seconds / batch_size
    )
    fixed_seconds = batch_seconds - batch_size * seconds_per_row
    occupancy = np.mean(small_run.block_row_steps) / small_size
    batch_row_seconds = fixed_seconds / batch_size + seconds_per_row * occupancy
    small_row_seconds = (small_seconds - small_size * seconds_per_row) / small_size + seconds_per_row * occupancy
    return float(batch_row_seconds / small_row_seconds) if small_row_seconds > 0 else 1.0


def _estimate_chunk_size(calibration: Calibration, group: AttackGroup, row_seconds: float, batch_size: int) -> int:
    resources = calibration.resources
    shard_size = calibration.plan.config.execution.resources.shard_size
    shard_size = shard_size or max(int(get_min_shard_seconds(resources) / row_seconds), batch_size)
    shard_size = min(shard_size, group.count_rows_per_trial(resources.concurrent_trial_count))
    pixel_count = calibration.plan.model_registry.sample_images.size
    gpu_bytes = get_trial_gpu_bytes(calibration.device, resources)
    chunk_size: int = split_into_chunks(shard_size, pixel_count, batch_size, gpu_bytes)[0].stop
    return chunk_size
