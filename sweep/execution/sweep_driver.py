"""Execute a plan: run and store the missing rows and verdicts, in rounds, until none is missing."""

import importlib
import itertools
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from attacks.models.batch_size import estimate_batch_size
from clusters.messages import TaskBatch, TaskFailure, TaskFunction
from clusters.resources import TrialResources
from sweep.config.execution import ResourceSettings
from sweep.console.progress import show_progress
from sweep.execution.executors import Executor, InProcessExecutor
from sweep.execution.input_writer import store_inputs
from sweep.execution.result_writer import ResultWriter, format_failures
from sweep.execution.retry_policy import RetryPolicy
from sweep.execution.shard_log import create_cell_log_rows
from sweep.planning.cells import CellRows
from sweep.planning.clean_predictions import read_clean_predictions
from sweep.planning.manifest import create_manifest
from sweep.planning.model_registry import serialize_models
from sweep.planning.plan import Plan, count_rows
from sweep.planning.shards import RowGroup, ShardQueue
from sweep.planning.tasks import create_attack_task, iterate_scoring_tasks
from sweep.storage.run_log import may_contain_secrets
from sweep.storage.staging import MIN_STAGED_BYTES
from sweep.storage.stored_index import read_stored_index
from sweep.storage.writer import OutputWriter
from sweep.user_code.serialization import deserialize_object, serialize_object
from sweep.workers.attack_task import run_attack_task
from sweep.workers.messages import DATASET_KEY, AttackTask, CleanPredictions, Task, TaskResult
from sweep.workers.scoring_task import run_scoring_task

logger = logging.getLogger(__name__)

# Up to this many pixels, scoring in the driver takes less time than starting Ray.
_MAX_IN_PROCESS_SCORING_PIXEL_COUNT = 20_000_000
_MEMORY_SAFETY_FACTOR = 2
# The driver sends the clean images if they are smaller than this, or if there are fewer CPU workers than this.
_MIN_WORKER_READ_BYTES = 256 * 2**20
_MIN_READING_CPU_WORKER_COUNT = 16


def allocate_plan_resources(plan: Plan, executor: Executor, *, connect: bool = True) -> TrialResources:
    """Return the resources of each trial, with memory for the weights of all models and one batch of activations.

    Args:
        plan: Provides the memory use of the models.
        executor: Allocates the resources.
        connect: Whether the executor may connect to a cluster.
    """
    row_bytes = max(plan.source_profile.row_bytes.values(), default=1)
    batch_size = plan.config.execution.resources.batch_size or estimate_batch_size(row_bytes)
    model_bytes = plan.model_registry.weight_bytes + batch_size * row_bytes
    return executor.allocate_resources(_MEMORY_SAFETY_FACTOR * model_bytes, connect=connect)


def should_workers_read_images(plan: Plan, resources: TrialResources) -> bool:
    """Return whether workers with `resources` would consume the images of `plan` faster than the driver sends them."""
    collection = plan.dataset.collection
    has_random_access = collection.locate_image is not None and not collection.is_sequential
    is_large = len(plan.dataset.indices) * plan.model_registry.sample_images.nbytes >= _MIN_WORKER_READ_BYTES
    is_fast = resources.gpus > 0 or resources.concurrent_trial_count >= _MIN_READING_CPU_WORKER_COUNT
    return has_random_access and is_large and is_fast


def should_score_in_process(plan: Plan, resources: TrialResources, verdict_count: int) -> bool:
    """Return whether the driver adds `verdict_count` verdicts of `plan` sooner than workers with `resources` would."""
    pixel_count = verdict_count * plan.model_registry.sample_images.size
    return pixel_count <= _MAX_IN_PROCESS_SCORING_PIXEL_COUNT and not resources.gpus


def execute_plan(
    plan: Plan, output_writer: OutputWriter, executor: Executor, poll_callback: Callable[[], None] | None = None
) -> str | None:
    """Compute and store the missing rows and verdicts of a plan. Only the stored rows determine what is missing.

    Args:
        plan: The sweep. Its superseded rows must already be archived.
        output_writer: Must hold the lock.
        executor: Runs the tasks.
        poll_callback: Called periodically while attack tasks run.

    Returns:
        None if the plan is complete. Otherwise a message with the missing counts and the errors of the last round.
    """
    stored_index = read_stored_index(output_writer.output_directory)
    output_writer.write_manifest(create_manifest(plan, output_writer.manifest))
    output_writer.run_log.omits_messages = may_contain_secrets(plan.config.redacted_values)
    if plan.missing_rows:
        output_writer.run_log.write_cells(create_cell_log_rows(output_writer.run_log.run_id, plan))
        output_writer.run_log.start_activity("storing inputs")
    store_inputs(plan, output_writer, stored_index)
    retry_policy = RetryPolicy()
    failures: dict[str, TaskFailure] = {}
    is_data_shared = True
    while True:
        missing_rows = plan.find_missing_rows(stored_index)
        unscored_ids = stored_index.find_unscored_examples(plan.sources_by_victim)
        row_count = count_rows(missing_rows)
        verdict_count = _count_verdicts(unscored_ids)
        if not (row_count or verdict_count):
            return None
        if retry_policy.is_exhausted:
            summary = f"{row_count:,} rows and {verdict_count:,} verdicts of stored rows are missing."
            return "\n".join([f"{summary} Rerun the command to resume.", *format_failures(failures)])
        if failures:
            logger.warning("Retrying failed tasks: %s", next(iter(failures.values())).summary)

        failures = {}
        data_error = None
        resources = retry_policy.limit_concurrency(allocate_plan_resources(plan, executor))
        current_round = _Round(plan, output_writer, read_clean_predictions(plan), poll_callback)
        if verdict_count:
            failures |= current_round.score_examples(executor, resources, unscored_ids).failures
        if row_count:
            sends_images = not (is_data_shared and should_workers_read_images(plan, resources))
            result_writer = current_round.attack_rows(executor, resources, missing_rows, retry_policy, sends_images)
            failures |= result_writer.failures
            data_error = result_writer.data_error
        output_writer.flush()

        previous_counts = (stored_index.row_count, stored_index.verdict_counts)
        stored_index = read_stored_index(output_writer.output_directory)
        if data_error:
            logger.info("The driver will send the images, because a worker cannot read them: %s", data_error)
            is_data_shared = False
            continue
        retry_policy.record_round(
            made_progress=previous_counts != (stored_index.row_count, stored_index.verdict_counts),
            worker_crashed=any(failure.worker_crashed for failure in failures.values()),
        )


def _count_verdicts(unscored_ids: Mapping[str, pa.ChunkedArray]) -> int:
    return sum(len(example_ids) for example_ids in unscored_ids.values())


@dataclass(frozen=True)
class _Round:
    """One attempt at the missing rows and verdicts. Each public method returns the writer of its results."""

    plan: Plan
    output_writer: OutputWriter
    clean_predictions: CleanPredictions
    attack_poll_callback: Callable[[], None] | None

    def score_examples(
        self, executor: Executor, resources: TrialResources, unscored_ids: Mapping[str, pa.ChunkedArray]
    ) -> ResultWriter:
        verdict_count = _count_verdicts(unscored_ids)
        label = f"Scoring {verdict_count:,} verdicts"
        with show_progress(label, 1, is_animated=executor.allows_animation) as advance_progress:
            if should_score_in_process(self.plan, resources, verdict_count):
                executor = InProcessExecutor(ResourceSettings(gpus=0))
                resources = executor.allocate_resources()
            self.output_writer.run_log.start_activity("scoring", resources.concurrent_trial_count)
            result_writer = ResultWriter(self.output_writer, advance_progress, self._record_predictions)
            tasks = iterate_scoring_tasks(self.plan, unscored_ids, resources, self.clean_predictions)
            self._run_tasks(executor, resources, run_scoring_task, tasks, result_writer, shares_dataset=False)
        return result_writer

    def attack_rows(
        self,
        executor: Executor,
        resources: TrialResources,
        missing_rows: Sequence[CellRows],
        retry_policy: RetryPolicy,
        sends_images: bool,
    ) -> ResultWriter:
        plan = self.plan
        shards = ShardQueue(
            plan, missing_rows, resources, sends_images=sends_images, isolate_cells=retry_policy.isolates_cells
        )
        # Adversarial images are float32 unless they are quantized.
        max_image_bytes = count_rows(missing_rows) * plan.model_registry.sample_images.astype("float32").nbytes
        has_large_parts = len(plan.stored_image_indices) > 0 and max_image_bytes >= MIN_STAGED_BYTES
        task_groups: list[RowGroup] = []

        def iterate_tasks() -> Iterator[AttackTask]:
            for task_id, (group, shard) in enumerate(shards):
                if result_writer.data_error:
                    return
                task_groups.append(group)
                yield create_attack_task(
                    plan,
                    shard,
                    task_id=task_id,
                    planned_row_count=math.ceil(len(group.rows.indices) / resources.concurrent_trial_count),
                    resources=resources,
                    clean_predictions=self.clean_predictions,
                    sends_images=sends_images,
                    batch_size_divisor=retry_policy.batch_size_divisor,
                    staging_area=self.output_writer.staging_area if has_large_parts else None,
                )

        def record_measurements(task: Task, result: TaskResult) -> None:
            self._record_predictions(task, result)
            completed_cost = task.progress_weight * result.completed_fraction
            task_groups[task.task_id].record_speed(completed_cost, result.elapsed_seconds, result.batch_size)

        self.output_writer.run_log.start_activity("attacking", resources.concurrent_trial_count, shards.total_cost)
        label = f"Attacking {count_rows(missing_rows):,} rows"
        with show_progress(label, shards.total_cost, is_animated=executor.allows_animation) as advance_progress:
            result_writer = ResultWriter(self.output_writer, advance_progress, record_measurements)
            self._run_tasks(
                executor, resources, run_attack_task, iterate_tasks(), result_writer, shares_dataset=not sends_images
            )
        return result_writer

    def _record_predictions(self, task: Task, result: TaskResult) -> None:
        if result.clean_predictions:
            self.clean_predictions.add_predictions(result.clean_predictions)

    def _run_tasks(
        self,
        executor: Executor,
        resources: TrialResources,
        task_function: TaskFunction,
        tasks: Iterable[Task],
        result_writer: ResultWriter,
        shares_dataset: bool,
    ) -> None:
        shared_values = serialize_models(self.plan.model_registry)
        if shares_dataset:
            shared_values[DATASET_KEY] = serialize_object(self.plan.dataset)
        # Deserializing the attack classes makes the source files of user attacks importable in the worker.
        attack_classes = serialize_object(list({type(attack) for attack in self.plan.config.attacks}))
        poll_counter = itertools.count()

        def run_periodic_work() -> None:
            self.output_writer.flush_if_due()
            if self.attack_poll_callback and task_function is run_attack_task:
                self.attack_poll_callback()
            if next(poll_counter) == 1:
                # The summary needs matplotlib, and at the second poll the driver is waiting for the workers to start.
                importlib.import_module("analysis.figures")

        task_batch = TaskBatch(
            task_function=task_function,
            tasks=tasks,
            shared_values=shared_values,
            resources=resources,
            message_callback=result_writer.handle_message,
            worker_setup=partial(deserialize_object, attack_classes),
            poll_callback=run_periodic_work,
            deserializer=deserialize_object,
            get_task_group=_get_task_group,
        )
        executor.run_tasks(task_batch)


def _get_task_group(task: Task) -> Hashable:
    return (task.source.name, task.cells[0].attack.name) if isinstance(task, AttackTask) else "scoring"
