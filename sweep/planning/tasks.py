"""Create the tasks that workers run. A task's images are read only when its trial can start."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import TABLE_SCHEMAS
from clusters.resources import TrialResources
from sweep.planning.plan import Plan
from sweep.planning.shards import Shard, compute_max_task_image_count
from sweep.storage.staging import StagingArea
from sweep.workers.messages import AttackTask, CleanImageBatch, CleanPredictions, ScoringTask

_SCORING_COLUMNS = ("example_id", "source", "index", "target", "status", "l2")
# A worker holds the images of a scoring task as floats.
_MAX_SCORING_PIXEL_COUNT = 32 * 2**20
_MAX_SCORING_ROW_COUNT = 8192


def create_attack_task(
    plan: Plan,
    shard: Shard,
    *,
    task_id: int,
    planned_row_count: int,
    resources: TrialResources,
    clean_predictions: CleanPredictions,
    sends_images: bool,
    batch_size_divisor: int,
    staging_area: StagingArea | None,
) -> AttackTask:
    """Return the task for a shard. Its progress weight is the cost of its rows.

    Args:
        plan: Provides the images and the victims.
        shard: The rows to attack.
        task_id: Unique within the task batch.
        planned_row_count: The number of rows like these that a worker is expected to attack in all its tasks.
        resources: The resources of each trial.
        clean_predictions: The predictions that are known so far.
        sends_images: If False, the worker reads the clean images.
        batch_size_divisor: Reduces the batch size of the worker.
        staging_area: Receives the worker's large parts.

    Raises:
        InputError: An image has changed since it was planned.
    """
    distinct_cell_indices, cell_indices = np.unique(shard.cell_indices, return_inverse=True)
    cells = [shard.cells[cell_index] for cell_index in distinct_cell_indices]
    return AttackTask(
        task_id=task_id,
        progress_weight=float(shard.costs.sum()),
        resources=resources,
        clean_batch=_create_clean_batch(plan, shard.indices, clean_predictions, sends_images),
        cells=[cell.task_cell for cell in cells],
        cell_indices=cell_indices,
        targets=shard.targets,
        stores_image=np.isin(shard.indices, plan.stored_image_indices),
        sample_image=plan.model_registry.sample_images[0],
        source=cells[0].source,
        victims=plan.get_victims(cells[0].source.name),
        levels=cells[0].levels,
        precision=plan.config.precision,
        planned_row_count=planned_row_count,
        batch_size=plan.config.execution.resources.batch_size,
        batch_size_divisor=batch_size_divisor,
        staging_area=staging_area,
    )


def iterate_scoring_tasks(
    plan: Plan,
    unscored_ids: Mapping[str, pa.ChunkedArray],
    resources: TrialResources,
    clean_predictions: CleanPredictions,
) -> Iterator[ScoringTask]:
    """Yield the tasks that compute the missing verdicts of stored examples. Their progress weights sum to 1.

    Args:
        plan: Provides the images, sources and victims.
        unscored_ids: The identifiers of the examples that lack a verdict, by victim name. It must not be empty.
        resources: The resources of each trial.
        clean_predictions: The predictions that are known so far.

    Raises:
        InputError: An image has changed since it was planned.
    """
    ids_by_victim = {victim_name: set(ids.to_pylist()) for victim_name, ids in unscored_ids.items()}
    all_ids = set().union(*ids_by_victim.values())
    total_verdict_count = sum(map(len, ids_by_victim.values()))
    victims = [victim for victim in plan.model_registry.victims if victim.name in ids_by_victim]
    rows_per_trial = math.ceil(len(all_ids) / resources.concurrent_trial_count)
    rows_per_worker_memory = max(_MAX_SCORING_PIXEL_COUNT // plan.model_registry.sample_images.size, 1)
    chunk_size = min(
        rows_per_trial, rows_per_worker_memory, compute_max_task_image_count(plan, resources), _MAX_SCORING_ROW_COUNT
    )

    chunks = _iterate_example_chunks(plan.config.execution.output_directory, all_ids, chunk_size)
    for task_id, (examples, images) in enumerate(chunks):
        example_ids = examples["example_id"].to_pylist()
        victim_masks = [
            (victim, np.array([example_id in ids_by_victim[victim.name] for example_id in example_ids]))
            for victim in victims
        ]
        verdict_count = sum(int(mask.sum()) for _, mask in victim_masks)
        yield ScoringTask(
            task_id=task_id,
            progress_weight=verdict_count / total_verdict_count,
            resources=resources,
            clean_batch=_create_clean_batch(plan, examples["index"].to_numpy(), clean_predictions, sends_images=True),
            examples=examples,
            images=images,
            sources={name: plan.model_registry.groups[name] for name in examples["source"].unique().to_pylist()},
            victim_masks=[(victim, mask) for victim, mask in victim_masks if mask.any()],
        )


def _iterate_example_chunks(
    output_directory: OutputDirectory, example_ids: Collection[str], chunk_size: int
) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Yield stored examples with their images, one part of `images` at a time, and then those without an image."""
    examples = output_directory.read_table("examples", _SCORING_COLUMNS)
    examples = examples.filter(pc.is_in(examples["example_id"], pa.array(example_ids))).combine_chunks()
    row_indices_by_id = {
        example_id: row_index for row_index, example_id in enumerate(examples["example_id"].to_pylist())
    }
    unread_ids = set(row_indices_by_id)
    for images in output_directory.iterate_matching_rows("images", "example_id", row_indices_by_id):
        # Files that were restored after `redo` repeat the identifiers of the new images.
        image_ids = images["example_id"].to_pylist()
        images = images.filter([example_id in unread_ids for example_id in image_ids])
        unread_ids.difference_update(image_ids)
        for start in range(0, len(images), chunk_size):
            # `take` copies the rows, whereas a slice would be pickled with the buffers of the whole part.
            image_chunk = images.take(np.arange(start, min(start + chunk_size, len(images))))
            row_indices = [row_indices_by_id[example_id] for example_id in image_chunk["example_id"].to_pylist()]
            yield examples.take(row_indices), image_chunk

    row_indices_without_image = np.flatnonzero(examples["l2"].is_null())
    for start in range(0, len(row_indices_without_image), chunk_size):
        row_indices_chunk = row_indices_without_image[start : start + chunk_size]
        yield examples.take(row_indices_chunk), TABLE_SCHEMAS["images"].empty_table()


def _create_clean_batch(
    plan: Plan, row_image_indices: np.ndarray, clean_predictions: CleanPredictions, sends_images: bool
) -> CleanImageBatch:
    indices, batch_indices = np.unique(row_image_indices, return_inverse=True)
    return CleanImageBatch(
        indices=indices,
        images=plan.image_store.read_images(indices) if sends_images else None,
        labels=plan.dataset.get_labels(indices),
        digests=[plan.image_store.digests[index] for index in indices.tolist()],
        predictions=clean_predictions.select_images(indices),
        batch_indices=batch_indices,
    )
