"""Checks that a classifier is compatible with the data. They run before any attack starts."""

import math
from contextlib import AbstractContextManager, suppress

import numpy as np
import torch
from torch import Tensor, nn

from attacks import Classifier, judge
from attacks.core.errors import InputError
from attacks.core.logits import find_unmasked_classes
from attacks.evaluation import evaluate_images
from attacks.models.autograd import MISSING_GRADIENT_HINT, compute_input_gradient
from attacks.models.batch_size import choose_scoring_batch_size, measure_row_bytes
from attacks.models.evaluation_mode import use_evaluation_mode
from attacks.models.validation import BACKGROUND_CLASS_HINT, use_classifier, use_gradients
from sweep.data.dataset import Dataset
from sweep.models.preprocessing import read_input_images
from sweep.user_code.importer import wrap_user_errors

_CLASS_ORDER_IMAGE_COUNT = 32
_ABOVE_CHANCE_SIGNIFICANCE = 0.01
_LOW_ACCURACY_SIGNIFICANCE = 0.001


def wrap_forward_errors(images: Tensor) -> AbstractContextManager[None]:
    """Report an exception in the block as a failure of the model on `images` (batch_size, ...)."""
    return wrap_user_errors(f"the forward pass failed on images of shape {tuple(images.shape[1:])}")


def select_evenly_spaced(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced elements of `values`, including the first and the last."""
    if len(values) <= max_count:
        return values
    selected_values: np.ndarray = values[np.linspace(0, len(values) - 1, max_count).astype(int)]
    return selected_values


def validate_classifier(classifier: Classifier, images: Tensor) -> int:
    """Validate `classifier` on the first of `images` (batch_size, ...), and return its class count.

    Raises:
        InputError: It fails, does not return logits, is randomized without `draws`, or is batch-dependent.
    """
    with wrap_forward_errors(images), use_classifier(classifier, images):
        class_count: int = classifier(images[:1].clone()).shape[1]
    return class_count


def validate_gradient(model: nn.Module, images: Tensor) -> None:
    """Check that `model` is differentiable at `images` (batch_size, ...).

    Raises:
        InputError: The input gradient cannot be computed.
    """
    message = f"the model's gradient cannot be computed. {MISSING_GRADIENT_HINT}. The error was"
    with (
        wrap_user_errors(message),
        use_evaluation_mode(model, images),
        use_gradients(model, images),
        torch.enable_grad(),
    ):
        inputs = images[:2].clone().requires_grad_()
        compute_input_gradient(model(inputs.clone())[:, 0], inputs)


def measure_attack_row_bytes(model: nn.Module, images: Tensor) -> int:
    """Return the bytes per row of an attack on `model` at `images` (batch_size, ...), with or without a gradient."""
    with use_evaluation_mode(model, images):
        return measure_row_bytes(model, images)


def measure_logit_size(model: nn.Module, images: Tensor) -> float:
    """Return the mean absolute value of the finite logits of `images` (batch_size, ...), without masked classes."""
    with wrap_forward_errors(images), use_evaluation_mode(model, images):
        logits = torch.cat([model(batch.clone()) for batch in images.split(choose_scoring_batch_size(images))])
    logits = logits[:, find_unmasked_classes(logits)]
    return float(logits[logits.isfinite()].double().abs().mean().nan_to_num())


def compute_binomial_tail(min_count: int, trial_count: int, probability: float) -> float:
    """Return the probability of at least `min_count` successes in `trial_count` trials that each have `probability`."""
    # SciPy has this function, but importing it would delay every run.
    return sum(
        math.comb(trial_count, count) * probability**count * (1 - probability) ** (trial_count - count)
        for count in range(min_count, trial_count + 1)
    )


def check_accuracy(model: nn.Module, images: Tensor, labels: Tensor, class_count: int) -> None:
    """Check the clean accuracy of `model` on `images` (image_count, ...) with `labels` (image_count,).

    Raises:
        InputError: The accuracy is not significantly above chance, and is significantly below the midpoint between
            chance and 1. Both are binomial tests, so a small sample is never rejected.
    """
    with wrap_forward_errors(images):
        verdict = judge(model, images, labels)
    image_count = len(labels)
    correct_count = int((verdict.finite & (verdict.prediction == labels)).sum())
    chance_accuracy = 1 / class_count
    shifted_count = int((verdict.prediction == labels + 1).sum())
    # With two classes, every error on the first class would count as shifted.
    is_shifted = class_count > 2 and shifted_count > max(2 * correct_count, image_count / 2)
    if is_shifted and compute_binomial_tail(shifted_count, image_count, chance_accuracy) < _LOW_ACCURACY_SIGNIFICANCE:
        raise InputError(
            f"it predicts the label plus 1 for {shifted_count} of {image_count} images, and the label for"
            f" {correct_count}. If its first class is a background class, {BACKGROUND_CLASS_HINT}. To attack it"
            " unchanged, set `data.allow_chance: true`"
        )
    # With imbalanced classes, always predicting the most frequent one exceeds `chance_accuracy`.
    baseline_accuracy = min(1.5 * chance_accuracy, chance_accuracy + 0.05)
    if compute_binomial_tail(correct_count, image_count, baseline_accuracy) < _ABOVE_CHANCE_SIGNIFICANCE:
        return
    if (
        1 - compute_binomial_tail(correct_count + 1, image_count, (1 + chance_accuracy) / 2)
        > _LOW_ACCURACY_SIGNIFICANCE
    ):
        return
    raise InputError(
        f"its clean accuracy is at chance: {correct_count} of {image_count} images, with {class_count} classes. Likely"
        " causes: missing or wrong `weights`; wrong `mean` and `std`; labels in a different order than the model's"
        " (`data.classes`); wrong image size or channel count. To attack it anyway, set `data.allow_chance: true`"
    )


def check_class_order(model: nn.Module, dataset: Dataset, class_count: int) -> None:
    """Check that `model` uses the names of the numeric class directories of `dataset` as class indices.

    Raises:
        InputError: Its predictions match the lexicographic order of the names, which ImageFolder uses.
    """
    lexicographic_labels = dataset.get_lexicographic_labels()
    if lexicographic_labels is None or lexicographic_labels.max() >= class_count:
        return
    numeric_labels = dataset.get_labels(np.arange(dataset.split_size))
    indices = select_evenly_spaced(np.flatnonzero(lexicographic_labels != numeric_labels), _CLASS_ORDER_IMAGE_COUNT)
    predictions = {}
    with use_classifier(model, read_input_images(dataset, dataset.indices[:1])) as classifier:
        for index in indices.tolist():
            # Images outside the selection may have other sizes, or be unreadable.
            with suppress(InputError, RuntimeError):
                image = read_input_images(dataset, np.array([index]))
                predictions[index] = int(evaluate_images(classifier, image, torch.tensor([0])).prediction)
    lexicographic_count = sum(lexicographic_labels[index] == prediction for index, prediction in predictions.items())
    numeric_count = sum(numeric_labels[index] == prediction for index, prediction in predictions.items())
    if lexicographic_count > 2 * numeric_count and lexicographic_count > len(predictions) / 4:
        raise InputError(
            f"it classifies {lexicographic_count} of {len(predictions)} images correctly if the class directories are"
            f" numbered in lexicographic order (10 before 2, as in ImageFolder), and {numeric_count} if their names are"
            " class indices. Set `data.classes: sorted` for lexicographic order, or list the names in the model's order"
        )
