"""The passes and the time of the pending training, from a few updates of each architecture."""

import time
from collections.abc import Hashable

import numpy as np
import torch

from analysis.storage.image_codec import convert_to_float
from attacks import Classifier
from attacks.models.evaluation_mode import convert_to_channels_last
from attacks.models.timing import wait_for_device
from sweep.estimation.calibration import Calibration, get_architecture_key
from sweep.estimation.records import WorkEstimate
from sweep.execution.training_driver import PendingTraining, TrainingPlan
from sweep.training.loop import train_model
from sweep.training.settings import TrainingRecipe
from sweep.workers.training_task import count_test_passes

_MAX_TIMED_PGD_STEP_COUNT = 3
# An update also computes the gradient of the weights, so it costs about this many steps of PGD.
_UPDATE_COST = 1.5
_SAMPLE_GROWTH_FACTOR = 4
_MAX_SAMPLE_SECONDS = 1.5


def estimate_training_costs(calibration: Calibration, training_plan: TrainingPlan) -> list[WorkEstimate]:
    """Return one item for each pending model of `training_plan`, including the test of its accuracy."""
    registry = calibration.plan.model_registry
    image_seconds_by_key: dict[Hashable, float] = {}
    items = []
    for name, training in training_plan.pending.items():
        recipe = training.recipe
        digest = registry.records[name].digest
        images, labels = training_plan.datasets[training.train_data_digest]
        timed_recipe = _shorten_recipe(recipe)
        key = (get_architecture_key(registry.classifiers[digest]), images.shape[1:], repr(timed_recipe))
        if key not in image_seconds_by_key:
            classifier = calibration.copy_classifier(digest)
            image_seconds_by_key[key] = _time_training(classifier, timed_recipe, images, labels, calibration.device)
        image_seconds = image_seconds_by_key[key]
        image_seconds *= (_count_pgd_steps(recipe) + _UPDATE_COST) / (_count_pgd_steps(timed_recipe) + _UPDATE_COST)
        test_image_count = len(training_plan.datasets[training.test_data_digest][1])
        items.append(_create_item(calibration, name, training, len(images), test_image_count, image_seconds))
    return items


def _create_item(
    calibration: Calibration,
    name: str,
    training: PendingTraining,
    image_count: int,
    test_image_count: int,
    image_seconds: float,
) -> WorkEstimate:
    recipe = training.recipe
    trained_image_count = training.remaining_epoch_count * image_count
    pass_count = trained_image_count * (1 + _count_pgd_steps(recipe))
    forward_pass_count, backward_pass_count = count_test_passes(recipe, test_image_count)
    if recipe.temperature:
        # The teacher labels the training images.
        forward_pass_count += image_count
    times = calibration.measure_classifier_times(calibration.plan.model_registry.records[name].digest)
    test_seconds = (forward_pass_count + backward_pass_count) * times.forward_seconds
    return WorkEstimate(
        label=f"training {name}",
        forward_pass_count=pass_count + forward_pass_count,
        backward_pass_count=pass_count + backward_pass_count,
        trial_seconds=trained_image_count * image_seconds + test_seconds,
        basis="sample",
    )


def _count_pgd_steps(recipe: TrainingRecipe) -> int:
    return recipe.pgd_steps if recipe.epsilon else 0


def _shorten_recipe(recipe: TrainingRecipe) -> TrainingRecipe:
    """Return one epoch with the settings of `recipe` that determine the time per image."""
    return TrainingRecipe(
        epochs=1,
        batch_size=recipe.batch_size,
        optimizer=recipe.optimizer,
        # The loss must stay finite, whatever the recipe's schedule.
        learning_rate=1e-6,
        epsilon=0.01 if recipe.epsilon else 0.0,
        pgd_steps=min(recipe.pgd_steps, _MAX_TIMED_PGD_STEP_COUNT),
        bfloat16=recipe.bfloat16,
    )


def _time_training(
    classifier: Classifier, recipe: TrainingRecipe, images: np.ndarray, labels: np.ndarray, device: torch.device
) -> float:
    """Return the seconds per image of an epoch. The sample grows until it is long enough, or has all images."""
    classifier.draws = None
    convert_to_channels_last(classifier, torch.tensor(convert_to_float(images[:1]), device=device))

    def time_epoch(image_count: int) -> float:
        start_time = time.perf_counter()
        list(train_model(classifier, recipe, images[:image_count], torch.tensor(labels[:image_count])))
        wait_for_device(device)
        return time.perf_counter() - start_time

    image_count = min(2, len(images))
    # The first update of a process also imports and initializes libraries.
    time_epoch(image_count)
    while True:
        image_count = min(_SAMPLE_GROWTH_FACTOR * image_count, len(images))
        seconds = time_epoch(image_count)
        if image_count == len(images) or _SAMPLE_GROWTH_FACTOR * seconds > _MAX_SAMPLE_SECONDS:
            return seconds / image_count
