"""The task that trains one model on a worker, and its messages."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from analysis.storage.image_codec import convert_to_float
from attacks import PGD, Classifier, judge
from attacks.models.evaluation_mode import convert_to_channels_last
from clusters.messages import FetchSharedValue, SendMessage
from clusters.resources import TrialResources
from sweep.training.loop import train_model
from sweep.training.settings import TrainingRecipe
from sweep.user_code.serialization import SerializedObject, deserialize_object
from sweep.workers.device import configure_worker_device, get_device_name

# Robust accuracy is measured on the first chunk only.
_TEST_CHUNK_SIZE = 1000
_TEST_PGD_STEP_COUNT = 40
_TEST_PGD_STEPS_PER_EPSILON = 30


@dataclass(frozen=True)
class TrainingTask:
    """One model to train.

    Attributes:
        train_data_key, test_data_key: The keys of shared `(images, labels)` arrays.
        checkpoint: A serialized `TrainingCheckpoint` from which to resume.
    """

    model_name: str
    classifier: SerializedObject
    recipe: TrainingRecipe
    train_data_key: str
    test_data_key: str
    checkpoint: bytes | None
    resources: TrialResources


@dataclass(frozen=True)
class EpochResult:
    """The message after each epoch. `checkpoint` is a serialized `TrainingCheckpoint`."""

    completed_epoch_count: int
    checkpoint: bytes


@dataclass(frozen=True)
class TrainingResult:
    """The final message. `metadata` has the measured accuracy and the device name, under their stored keys."""

    state_dict: dict[str, Tensor]
    metadata: dict[str, object]


def run_training_task(task: TrainingTask, fetch_shared_value: FetchSharedValue, send_message: SendMessage) -> None:
    """Train and test the model of `task`. Send an `EpochResult` after each epoch, and then a `TrainingResult`."""
    device = configure_worker_device(task.resources)
    classifier: Classifier = deserialize_object(task.classifier).to(device)
    # Training uses one new random sample per pass. Only attacks and evaluation average over seeded samples.
    random_sample_count = classifier.draws
    classifier.draws = None
    images, labels = fetch_shared_value(task.train_data_key)
    initial_checkpoint = None
    if task.checkpoint:
        initial_checkpoint = torch.load(io.BytesIO(task.checkpoint), "cpu", weights_only=True)
    convert_to_channels_last(classifier, torch.tensor(convert_to_float(images[:1]), device=device))
    for checkpoint in train_model(classifier, task.recipe, images, torch.tensor(labels), initial_checkpoint):
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        send_message(EpochResult(checkpoint["epochs_done"], buffer.getvalue()))

    state_dict = {
        name: (tensor.half() if task.recipe.half and tensor.is_floating_point() else tensor).cpu()
        for name, tensor in classifier.model.state_dict().items()
    }
    # The accuracy is that of the stored weights, after any rounding to float16.
    classifier.model.load_state_dict(state_dict)
    classifier.draws = random_sample_count
    classifier.eval()
    test_images, test_labels = fetch_shared_value(task.test_data_key)
    metrics = _measure_accuracy(classifier, task.recipe.epsilon, device, test_images, test_labels)
    send_message(TrainingResult(state_dict, metrics | {"device": get_device_name(device)}))


def count_test_passes(recipe: TrainingRecipe, image_count: int) -> tuple[int, int]:
    """Return the forward and backward passes that test a model with `recipe` on `image_count` images."""
    gradient_count = _TEST_PGD_STEP_COUNT * min(image_count, _TEST_CHUNK_SIZE) if recipe.epsilon else 0
    return image_count + gradient_count, gradient_count


def _measure_accuracy(
    classifier: Classifier, epsilon: float, device: torch.device, images: np.ndarray, labels: np.ndarray
) -> dict[str, object]:
    """Return the clean accuracy and, if `epsilon` is positive, the accuracy under PGD."""
    correct_count = 0
    robust_metrics: dict[str, object] = {}
    for start in range(0, len(labels), _TEST_CHUNK_SIZE):
        chunk = slice(start, start + _TEST_CHUNK_SIZE)
        chunk_images = torch.tensor(convert_to_float(images[chunk]), device=device)
        chunk_labels = torch.tensor(labels[chunk], device=device)
        verdict = judge(classifier, chunk_images, chunk_labels)
        is_correct = verdict.finite & (verdict.prediction == chunk_labels)
        correct_count += int(is_correct.sum())
        if epsilon and start == 0:
            attack = PGD(epsilon=epsilon, steps=_TEST_PGD_STEP_COUNT, step_size=epsilon / _TEST_PGD_STEPS_PER_EPSILON)
            result = attack(classifier, chunk_images, chunk_labels)
            is_robust = is_correct & ~result.success & ~result.error
            robust_metrics = {"pgd_accuracy": float(is_robust.double().mean()), "pgd_images": len(is_robust)}
    return {"accuracy": correct_count / len(labels), "images": len(labels), **robust_metrics}
