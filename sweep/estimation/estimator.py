"""Combine the costs of training, attacking and scoring, and reject a run that cannot fit on the disk."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

import numpy as np

from attacks.core.errors import InputError
from clusters.resources import TrialResources
from sweep.console.units import format_size
from sweep.estimation.attack_cost import GroupCost, estimate_attack_costs
from sweep.estimation.attack_groups import AttackGroup, create_attack_groups
from sweep.estimation.calibration import Calibration, open_calibration
from sweep.estimation.disk_space import compute_max_bytes, estimate_disk_space, get_free_bytes
from sweep.estimation.machine import estimate_startup_seconds, measure_cpu_contention
from sweep.estimation.records import Basis, SweepEstimate, WorkEstimate
from sweep.estimation.sample_run import SampleRun
from sweep.estimation.stored_costs import apply_stored_passes, estimate_stored_gpu_hours, read_pass_totals
from sweep.estimation.training_cost import estimate_training_costs
from sweep.execution.sweep_driver import should_score_in_process
from sweep.execution.training_driver import TrainingPlan
from sweep.planning.plan import Plan, count_rows
from sweep.planning.shards import count_useful_workers
from sweep.workers.device import get_device_name, get_local_resources

logger = logging.getLogger(__name__)

_DISK_CALIBRATION_SECONDS = 4.0
# Creating, sending, writing and summarizing one example or verdict, and one byte of the files.
_TABLE_ROW_SECONDS = 1.5e-5
_DISK_BYTE_SECONDS = 1e-8


def estimate_sweep(
    plan: Plan,
    training_plan: TrainingPlan,
    resources: TrialResources,
    calibration_seconds: float,
    planning_seconds: float,
) -> SweepEstimate:
    """Return the cost of the missing work. Nothing is written, and Ray is not started.

    Args:
        plan: The sweep.
        training_plan: Its untrained models.
        resources: The resources of each trial. Those of a cluster are limited to this machine's.
        calibration_seconds: The time for attacking samples of rows.
        planning_seconds: The time that it took to create the two plans.
    """
    output_directory = plan.config.execution.output_directory
    resources = _limit_to_local_node(plan, resources)
    groups = create_attack_groups(plan)
    rescoring_counts = _count_missing_verdicts(plan)
    verdict_counts = _count_new_verdicts(plan) + rescoring_counts
    with open_calibration(plan, resources) as calibration:
        training_items = estimate_training_costs(calibration, training_plan)
        costs = estimate_attack_costs(calibration, groups, calibration_seconds)
        if groups and plan.stored_index.row_count:
            pass_totals = read_pass_totals(output_directory)
            costs = {group: apply_stored_passes(group, cost, pass_totals) for group, cost in costs.items()}
        items = _merge_attack_costs(costs)
        if verdict_counts:
            items.append(_estimate_scoring_cost(calibration, costs, verdict_counts))
        row_seconds = sum(item.trial_seconds for item in items)
        trial_count = count_useful_workers(resources.concurrent_trial_count, row_seconds)
        trial_count = min(trial_count, max(count_rows(plan.missing_rows), rescoring_counts.total(), 1))
        training_trial_count = min(resources.concurrent_trial_count, len(training_items))
        wall_seconds = row_seconds / _measure_speedup(resources, trial_count)
        device = get_device_name(calibration.device)
        if training_items:
            training_seconds = [item.trial_seconds for item in training_items]
            contention = training_trial_count / _measure_speedup(resources, training_trial_count)
            wall_seconds += contention * _compute_makespan(training_seconds, training_trial_count)

    finished_runs = {group: cost.finished_run for group, cost in costs.items()}
    disk_bytes = estimate_disk_space(plan, training_plan, verdict_counts.total(), finished_runs).expected_bytes
    wall_seconds += _TABLE_ROW_SECONDS * (count_rows(plan.missing_rows) + verdict_counts.total())
    wall_seconds += _DISK_BYTE_SECONDS * disk_bytes / trial_count
    startup_seconds = estimate_startup_seconds(_count_ray_batches(plan, training_plan, resources, rescoring_counts))
    # A run plans again after it has trained.
    startup_seconds += planning_seconds * (2 if training_items else 1)

    items = [*training_items, *items]
    trial_hours = sum(item.trial_seconds for item in items) / 3600
    # Stored shard times say nothing about training, or about new victims.
    gpu_hours = {} if training_items or rescoring_counts else estimate_stored_gpu_hours(output_directory, groups)
    if resources.gpus:
        gpu_hours[device] = trial_hours
    return SweepEstimate(
        row_count=count_rows(plan.missing_rows),
        forward_pass_count=sum(item.forward_pass_count for item in items),
        backward_pass_count=sum(item.backward_pass_count for item in items),
        seconds=startup_seconds + wall_seconds,
        startup_seconds=startup_seconds,
        device=device,
        trial_count=max(trial_count, training_trial_count),
        cpu_hours=None if resources.gpus else trial_hours * max(resources.cpus, 1),
        gpu_hours=gpu_hours,
        disk_bytes=disk_bytes,
        free_disk_bytes=get_free_bytes(output_directory),
        items=items,
    )


def check_disk_space(plan: Plan, training_plan: TrainingPlan) -> None:
    """Check that the missing work of `plan` and `training_plan` can fit in the output directory.

    Samples are attacked only if the uncompressed results would not fit, so an ordinary run starts no later.

    Raises:
        InputError: Even a low estimate exceeds the free space.
    """
    output_directory = plan.config.execution.output_directory
    free_bytes = get_free_bytes(output_directory)
    if free_bytes is None:
        return
    victim_count = len(plan.model_registry.victims)
    max_verdict_count = victim_count * (count_rows(plan.missing_rows) + plan.stored_index.row_count)
    if compute_max_bytes(plan, training_plan, max_verdict_count) <= free_bytes:
        return
    verdict_count = _count_new_verdicts(plan).total() + _count_missing_verdicts(plan).total()
    estimate = estimate_disk_space(plan, training_plan, verdict_count, _sample_examples(plan))
    message = describe_disk_shortage(estimate.expected_bytes, free_bytes)
    if estimate.min_bytes > free_bytes:
        raise InputError(f"output {output_directory.format_path()} is too small: {message}")
    if estimate.expected_bytes > free_bytes:
        logger.warning("The output may not fit: %s.", message)


def describe_disk_shortage(required_bytes: int, free_bytes: int) -> str:
    """Return the part of a message that compares `required_bytes` with `free_bytes`, and names the remedies."""
    return (
        f"the sweep needs about {format_size(required_bytes)} of disk space, and {format_size(free_bytes)} is free."
        " Set store_images to a number or to none, reduce data.count, or choose another output"
    )


def _sample_examples(plan: Plan) -> dict[AttackGroup, SampleRun | None]:
    """Return every group of missing rows, with a finished sample if its images are stored and the CPU completes one."""
    groups = create_attack_groups(plan)
    if not (groups and len(plan.stored_image_indices)):
        return dict.fromkeys(groups)
    # On the GPU, the driver would keep memory that the workers need.
    resources = TrialResources(cpus=get_local_resources().cpu_count, gpus=0, concurrent_trial_count=1)
    try:
        with open_calibration(plan, resources) as calibration:
            costs = estimate_attack_costs(calibration, groups, _DISK_CALIBRATION_SECONDS)
    except Exception as error:
        # The workers may succeed, as when a model's timeout is too short only for this CPU.
        logger.debug("The disk check simulates the images, because the calibration failed: %s", error)
        return dict.fromkeys(groups)
    return {group: cost.finished_run for group, cost in costs.items()}


def _limit_to_local_node(plan: Plan, resources: TrialResources) -> TrialResources:
    if not plan.config.execution.cluster:
        return resources
    node = get_local_resources()
    resources = replace(resources, cpus=min(resources.cpus, node.cpu_count), gpus=resources.gpus * bool(node.gpu_count))
    return replace(resources, concurrent_trial_count=resources.compute_trial_capacity([node]))


def _count_new_verdicts(plan: Plan) -> Counter[str]:
    """Return the number of verdicts of the missing rows, by victim name."""
    row_counts: Counter[str] = Counter()
    for rows in plan.missing_rows:
        row_counts[rows.cell.source.name] += len(rows.indices)
    verdict_counts: Counter[str] = Counter()
    for source_name, row_count in row_counts.items():
        verdict_counts.update({victim.name: row_count for victim in plan.get_victims(source_name)})
    return verdict_counts


def _count_missing_verdicts(plan: Plan) -> Counter[str]:
    """Return the number of verdicts that the stored rows lack, by victim name."""
    unscored_ids = plan.stored_index.find_unscored_examples(plan.sources_by_victim)
    return Counter({name: len(example_ids) for name, example_ids in unscored_ids.items()})


def _merge_attack_costs(costs: Mapping[AttackGroup, GroupCost]) -> list[WorkEstimate]:
    """Return one item for each attack and source. It has the least reliable basis of its groups."""
    costs_by_label = defaultdict(list)
    for group, cost in costs.items():
        costs_by_label[f"{group.attack.name} from {group.cells[0].source.name}"].append(cost)
    items = []
    for label, group_costs in costs_by_label.items():
        forward_pass_count, backward_pass_count = np.sum([cost.pass_counts for cost in group_costs], 0).tolist()
        item = WorkEstimate(
            label=label,
            forward_pass_count=round(forward_pass_count),
            backward_pass_count=round(backward_pass_count),
            trial_seconds=sum(cost.seconds for cost in group_costs),
            basis=max((cost.basis for cost in group_costs), key=get_args(Basis).index),
            sample_size=sum(cost.sample_size for cost in group_costs),
        )
        items.append(item)
    return items


def _estimate_scoring_cost(
    calibration: Calibration, costs: Mapping[AttackGroup, GroupCost], verdict_counts: Counter[str]
) -> WorkEstimate:
    plan = calibration.plan
    chunk_counts: Counter[str] = Counter()
    for group, cost in costs.items():
        chunk_count = math.ceil(group.row_counts.sum() / cost.chunk_size)
        chunk_counts.update({victim.name: chunk_count for victim in plan.get_victims(group.cells[0].source.name)})
    stored_counts = plan.stored_index.verdict_counts
    total_pass_count = 0
    seconds = 0.0
    for victim in plan.model_registry.victims:
        if verdict_count := verdict_counts[victim.name]:
            # A victim also classifies each clean image once.
            known_image_count = len(plan.stored_index.image_digests) if victim.name in stored_counts else 0
            pass_count = verdict_count + min(max(len(plan.image_store.digests) - known_image_count, 0), verdict_count)
            times = calibration.measure_model_times(victim)
            seconds += pass_count * times.forward_seconds + max(chunk_counts[victim.name], 1) * times.validation_seconds
            total_pass_count += pass_count
    return WorkEstimate(
        label="scoring",
        forward_pass_count=total_pass_count,
        backward_pass_count=0,
        trial_seconds=seconds,
        basis="sample",
    )


def _measure_speedup(resources: TrialResources, trial_count: int) -> float:
    """Return the throughput of `trial_count` concurrent trials, relative to the calibration."""
    if resources.gpus:
        # The calibration had a whole GPU.
        return math.ceil(trial_count * resources.gpus)
    return trial_count / measure_cpu_contention(trial_count)


def _compute_makespan(task_seconds: list[float], worker_count: int) -> float:
    """Return the time until the last task ends, if each of `worker_count` workers takes the longest remaining task."""
    worker_seconds = [0.0] * worker_count
    for seconds in sorted(task_seconds, reverse=True):
        worker_seconds[worker_seconds.index(min(worker_seconds))] += seconds
    return max(worker_seconds)


def _count_ray_batches(
    plan: Plan, training_plan: TrainingPlan, resources: TrialResources, rescoring_counts: Counter[str]
) -> int:
    if plan.config.execution.is_in_process:
        return 0
    scores_in_workers = not should_score_in_process(plan, resources, rescoring_counts.total())
    return sum(map(bool, (training_plan.pending, rescoring_counts and scores_in_workers, plan.missing_rows)))
