"""Score adversarial examples on the victims."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from analysis.storage.image_codec import decode_images
from analysis.storage.schema import TABLE_SCHEMAS
from attacks import Verdict
from attacks.core.goals import UNTARGETED
from attacks.evaluation import evaluate_images
from attacks.models.validation import use_classifier
from clusters.messages import FetchSharedValue, SendMessage
from sweep.models.groups import ResolvedModelGroup
from sweep.workers.chunks import get_trial_gpu_bytes
from sweep.workers.clean_images import load_clean_images
from sweep.workers.columns import convert_to_column
from sweep.workers.device import configure_worker_device, get_device_name
from sweep.workers.messages import UNKNOWN_CLASS, CleanImageBatch, ScoringTask, TaskResult
from sweep.workers.model_cache import ModelCache


class ScoringBatch(NamedTuple):
    """Examples to score.

    Attributes:
        examples: Has at least the columns `example_id`, `source`, `target` and `status`.
        images: Floats with shape (row_count, ...). They are stored losslessly, so a verdict is valid for the file.
        has_image: False for the rows whose entry in `images` is a placeholder, with shape (row_count,), on the CPU.
        clean_batch: The clean images, as floats.
        sources: The source of each example, by name.
    """

    examples: pa.Table
    images: Tensor
    has_image: Tensor
    clean_batch: CleanImageBatch
    sources: Mapping[str, ResolvedModelGroup]


def run_scoring_task(task: ScoringTask, fetch_classifier: FetchSharedValue, send_message: SendMessage) -> None:
    """Send a `TaskResult` with the verdicts of `task`.

    Args:
        task: The examples to score.
        fetch_classifier: Returns the classifier for a model digest.
        send_message: Sends a message to the driver.
    """
    start_time = time.perf_counter()
    device = configure_worker_device(task.resources)
    model_cache = ModelCache(fetch_classifier, device, get_trial_gpu_bytes(device, task.resources))
    model_cache.evict_other_models(victim for victim, _ in task.victim_masks)
    clean_batch = load_clean_images(task.clean_batch, dataset=None)
    assert clean_batch.images is not None
    example_ids = task.examples["example_id"].to_pylist()
    images_by_id = dict(zip(task.images["example_id"].to_pylist(), decode_images(task.images), strict=True))
    has_image = torch.tensor([example_id in images_by_id for example_id in example_ids])
    images = np.stack([images_by_id.get(example_id, clean_batch.images[0]) for example_id in example_ids])
    batch = ScoringBatch(task.examples, torch.as_tensor(images, device=device), has_image, clean_batch, task.sources)
    verdicts = [compute_verdicts(batch, victim, model_cache).filter(mask) for victim, mask in task.victim_masks]
    result = TaskResult(
        tables={"verdicts": pa.concat_tables(verdicts)},
        device_name=get_device_name(device),
        clean_predictions=clean_batch.predictions,
        elapsed_seconds=time.perf_counter() - start_time,
    )
    send_message(result)


def compute_verdicts(batch: ScoringBatch, victim: ResolvedModelGroup, model_cache: ModelCache) -> pa.Table:
    """Return the rows of the `verdicts` table for `batch` and `victim`, and complete the batch's clean predictions.

    Args:
        batch: The examples, with their images on the device of `model_cache`.
        victim: The model or ensemble to evaluate.
        model_cache: Provides the victim's classifiers.
    """
    clean_batch = batch.clean_batch
    statuses = batch.examples["status"].to_numpy()
    is_skipped = torch.from_numpy(statuses == "skipped")
    has_attack_error = torch.from_numpy(statuses == "error")
    targets = torch.tensor(batch.examples["target"].fill_null(UNTARGETED).to_numpy())
    labels = torch.from_numpy(clean_batch.labels[clean_batch.batch_indices])

    assert clean_batch.images is not None
    clean_classes = clean_batch.predictions.classes_by_victim[victim.name]
    first_image = torch.tensor(clean_batch.images[:1], device=model_cache.device)
    with model_cache.use_victim(victim) as module, use_classifier(module, first_image) as classifier:
        if (is_unknown := clean_classes == UNKNOWN_CLASS).any():
            clean_images = torch.as_tensor(clean_batch.images[is_unknown], device=model_cache.device)
            clean_verdict = _evaluate_images(classifier, clean_images, torch.from_numpy(clean_batch.labels[is_unknown]))
            clean_classes[is_unknown] = clean_verdict.prediction.where(clean_verdict.finite, UNKNOWN_CLASS).numpy()
        verdict = _evaluate_images(classifier, batch.images, labels, targets)

    clean_predictions = torch.from_numpy(clean_classes[clean_batch.batch_indices])
    is_clean_finite = clean_predictions != UNKNOWN_CLASS
    is_scored = batch.has_image & verdict.finite
    has_error = (has_attack_error | ~is_clean_finite | (batch.has_image & ~verdict.finite)) & ~is_skipped
    is_white_box_by_source = {
        name: not set(source.model_digests).isdisjoint(victim.model_digests) for name, source in batch.sources.items()
    }
    columns = {
        "example_id": batch.examples["example_id"],
        "victim": pa.repeat(victim.name, len(labels)),
        "white_box": [is_white_box_by_source[name] for name in batch.examples["source"].to_pylist()],
        "counted": convert_to_column((clean_predictions == labels) & ~is_skipped & ~has_error),
        "clean_prediction": convert_to_column(clean_predictions, is_clean_finite),
        "prediction": convert_to_column(verdict.prediction, is_scored),
        "margin": convert_to_column(verdict.margin, is_scored),
        "fooled": convert_to_column(verdict.fooled & is_scored),
        "hit_target": convert_to_column(verdict.hit_target & is_scored, targets != UNTARGETED),
        "error": convert_to_column(has_error),
    }
    return pa.table(columns, TABLE_SCHEMAS["verdicts"])


def _evaluate_images(classifier: nn.Module, images: Tensor, labels: Tensor, targets: Tensor | None = None) -> Verdict:
    """Evaluate `images` on their device, and return the verdict on the CPU."""
    if targets is not None:
        targets = targets.to(images.device)
    verdict = evaluate_images(classifier, images, labels.to(images.device), targets)
    return Verdict(**{name: values.cpu() for name, values in vars(verdict).items()})
