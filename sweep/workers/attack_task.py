"""Attack the rows of one shard, one chunk at a time. Threads read the next chunk and write the previous one."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from analysis.storage.image_codec import convert_to_float
from analysis.storage.schema import CELL_COLUMNS, DISTANCE_COLUMNS, TABLE_SCHEMAS
from attacks import Result, solve
from attacks.core.goals import UNTARGETED
from attacks.evaluation import find_least_likely_classes
from attacks.models.batch_size import choose_attack_batch_size
from attacks.models.evaluation_mode import use_evaluation_mode
from clusters.messages import FetchSharedValue, SendMessage
from sweep.identity import compute_example_id
from sweep.workers.chunks import get_trial_gpu_bytes, split_into_chunks
from sweep.workers.clean_images import DataUnavailableError, load_clean_images
from sweep.workers.columns import convert_to_column
from sweep.workers.device import configure_worker_device, get_device_name
from sweep.workers.log_capture import capture_attack_logs
from sweep.workers.messages import DATASET_KEY, LEAST_LIKELY, AttackTask, CleanImageBatch, DataUnavailable, TaskResult
from sweep.workers.model_cache import ModelCache
from sweep.workers.result_sender import ResultSender
from sweep.workers.scoring_task import ScoringBatch, compute_verdicts

# One thread reads, and one writes.
_BACKGROUND_THREAD_COUNT = 2
# The fields of `Result` that are stored in the `examples` column of the same name.
_RESULT_COLUMNS = (
    "clean_margin",
    "margin",
    "c",
    "gradient_vanished",
    *DISTANCE_COLUMNS,
    "forward_passes",
    "backward_passes",
)


def run_attack_task(task: AttackTask, fetch_shared_value: FetchSharedValue, send_message: SendMessage) -> None:
    """Send a `TaskResult` with the examples, images and verdicts of each chunk of `task`, and `TaskProgress` messages.

    If the task has no images and this node cannot read them, the last message is `DataUnavailable`.

    Args:
        task: The rows to attack.
        fetch_shared_value: Returns the classifier for a model digest, and the dataset for `DATASET_KEY`.
        send_message: Sends a message to the driver.
    """
    step_counts = np.array([cell.attack.estimate_step_count() for cell in task.cells])
    total_step_count = int(step_counts[task.cell_indices].sum())
    with ThreadPoolExecutor(_BACKGROUND_THREAD_COUNT) as thread_pool:
        result_sender = ResultSender(send_message, thread_pool, task.staging_area, total_step_count)
        try:
            try:
                _attack_chunks(task, fetch_shared_value, thread_pool, result_sender)
            finally:
                # The rows of a completed chunk are stored even if the next chunk fails.
                result_sender.send_pending_results()
        except DataUnavailableError as error:
            send_message(DataUnavailable(str(error)))


def _attack_chunks(
    task: AttackTask, fetch_shared_value: FetchSharedValue, thread_pool: Executor, result_sender: ResultSender
) -> None:
    start_time = time.perf_counter()
    device = configure_worker_device(task.resources)
    gpu_bytes = get_trial_gpu_bytes(device, task.resources)
    model_cache = ModelCache(fetch_shared_value, device, gpu_bytes)
    model_cache.evict_other_models([task.source, *task.victims])
    model = model_cache.load_source(task.source)
    row_count = len(task.targets)
    batch_size = choose_task_batch_size(task, model, device)
    chunks = split_into_chunks(row_count, task.sample_image.size, batch_size, gpu_bytes)

    for rows, clean_batch in _prefetch_clean_images(task, chunks, fetch_shared_value, thread_pool):
        with capture_attack_logs() as log_messages:
            result, targets = attack_rows(
                task, rows, clean_batch, model, device, batch_size, result_sender.record_steps
            )
        has_image = result.has_image.cpu()
        is_stored = has_image.numpy() & task.stores_image[rows]
        examples = _create_examples_table(task, rows, clean_batch, result, targets, has_image.numpy() & ~is_stored)

        # An image can have rows in two chunks.
        clean_batch.predictions.add_predictions(task.clean_batch.predictions.select_images(clean_batch.indices))
        scoring_batch = ScoringBatch(examples, result.images, has_image, clean_batch, {task.source.name: task.source})
        verdicts = [compute_verdicts(scoring_batch, victim, model_cache) for victim in task.victims]
        task.clean_batch.predictions.add_predictions(clean_batch.predictions)

        stored_images = result.images[torch.from_numpy(is_stored)].cpu().numpy()
        task_result = TaskResult(
            tables={"examples": examples, "verdicts": pa.concat_tables(verdicts)},
            device_name=get_device_name(device),
            completed_fraction=rows.stop / row_count,
            clean_predictions=clean_batch.predictions,
            elapsed_seconds=time.perf_counter() - start_time,
            batch_size=batch_size,
            log_messages=log_messages,
        )
        result_sender.submit_result(task_result, examples["example_id"].filter(is_stored).to_pylist(), stored_images)
        # The next chunk's attack needs the device memory.
        del result, scoring_batch


def choose_task_batch_size(task: AttackTask, model: nn.Module, device: torch.device) -> int:
    """Return the batch size. It can exceed the rows of this task, so that the driver can enlarge later shards."""
    row_count = len(task.targets)
    if task.batch_size_divisor == 1:
        row_count = max(row_count, task.planned_row_count)
    sample_image = torch.tensor(convert_to_float(task.sample_image), device=device)
    images = sample_image.expand(row_count, *sample_image.shape)
    with use_evaluation_mode(model, images):
        return choose_attack_batch_size(
            model, images, task.batch_size, gpu_fraction=task.resources.gpus, divisor=task.batch_size_divisor
        )


def _prefetch_clean_images(
    task: AttackTask, chunks: list[slice], fetch_shared_value: FetchSharedValue, thread_pool: Executor
) -> Iterator[tuple[slice, CleanImageBatch]]:
    """Yield each chunk with its images, while those of the next chunk are loaded."""
    dataset = fetch_shared_value(DATASET_KEY) if task.clean_batch.images is None else None
    futures = (thread_pool.submit(load_clean_images, task.clean_batch.select_rows(rows), dataset) for rows in chunks)
    future = next(futures)
    for rows in chunks:
        clean_batch = future.result()
        future = next(futures, future)
        yield rows, clean_batch


def attack_rows(
    task: AttackTask,
    rows: slice,
    clean_batch: CleanImageBatch,
    model: nn.Module,
    device: torch.device,
    batch_size: int,
    record_steps: Callable[[int], None],
) -> tuple[Result, Tensor]:
    """Return the result of the chunk `rows`, and the target of each row."""
    batch_indices = torch.from_numpy(clean_batch.batch_indices)
    images = torch.as_tensor(clean_batch.images, device=device)[batch_indices]
    labels = torch.as_tensor(clean_batch.labels, device=device)[batch_indices]
    targets = torch.tensor(task.targets[rows], device=device)
    needs_target = targets == LEAST_LIKELY
    if needs_target.any():
        with use_evaluation_mode(model, images):
            targets[needs_target] = find_least_likely_classes(
                model, images[needs_target], labels[needs_target], batch_size
            )

    cells = [task.cells[cell_index] for cell_index in task.cell_indices[rows]]
    result = solve(
        model,
        [cell.attack for cell in cells],
        images,
        labels,
        targets,
        seeds=[cell.seed for cell in cells],
        levels=task.levels,
        batch_size=batch_size,
        progress=record_steps,
        precision=task.precision,
        planned_row_count=task.planned_row_count,
    )
    return result, targets


def _create_examples_table(
    task: AttackTask, rows: slice, clean_batch: CleanImageBatch, result: Result, targets: Tensor, is_omitted: np.ndarray
) -> pa.Table:
    cell_table = pa.Table.from_pylist([cell.columns for cell in task.cells], pa.schema(CELL_COLUMNS))
    cell_table = cell_table.take(task.cell_indices[rows])
    image_indices = clean_batch.indices[clean_batch.batch_indices]
    image_digests = [clean_batch.digests[offset] for offset in clean_batch.batch_indices]
    # An identifier contains the planned target, which is a placeholder for `least_likely`.
    identities = (cell_table["cell_id"].to_pylist(), image_digests, image_indices.tolist(), task.targets[rows].tolist())
    columns = {
        "example_id": list(map(compute_example_id, *identities)),
        **{name: cell_table[name] for name in CELL_COLUMNS},
        "index": image_indices,
        "label": clean_batch.labels[clean_batch.batch_indices],
        "target": convert_to_column(targets, targets != UNTARGETED),
        "status": result.status,
        "stage": result.stage,
        "precision": result.precision,
        "image_omitted": is_omitted,
        **{name: convert_to_column(getattr(result, name)) for name in _RESULT_COLUMNS},
    }
    return pa.table(columns, TABLE_SCHEMAS["examples"])
