"""Adapting and validating a model and its inputs. The Python API and sweeps both use this module."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.errors import InputError
from attacks.core.logits import average_member_logits, find_unmasked_classes
from attacks.core.random_state import preserve_random_state, seed_global_generators, serialize_random_state
from attacks.models.autograd import compute_input_gradient
from attacks.models.classifier import MIN_LOGIT, Classifier, Model, find_classifiers
from attacks.models.ensemble import Ensemble
from attacks.models.evaluation_mode import use_evaluation_mode
from attacks.models.gradient_adapters import has_reentrant_checkpoint, use_non_reentrant_checkpoints

# A defence that samples from a few choices can repeat its output, so two calls would not detect it.
_REPEAT_COUNT = 7
# A model that samples from a global generator may apply its transform only rarely, or not at all.
_GENERATOR_REPEAT_COUNT = 200
# Both tolerances are relative to the largest logit magnitude.
_REPEAT_TOLERANCE = 1e-5
_BATCH_TOLERANCE = 0.02
# A logit leaves [0, 1] on inputs of this magnitude, and a probability does not.
_EXTREME_INPUT_SCALE = 100
_IMAGENET_CLASS_COUNT = 1000
_MIN_SHIFTED_CLASS_COUNT = 3

BACKGROUND_CLASS_HINT = (
    "set `background_class` to its index (0 for the first, -1 for the last), in the model's config entry or in"
    " attacks.Classifier"
)


@contextmanager
def use_classifier(model: Model, images: Tensor) -> Iterator[nn.Module]:
    """Yield `model` as a validated classifier in evaluation mode and full precision, and restore it on exit.

    Args:
        model: A module, function, `Classifier` or `Ensemble`. Each ensemble member is validated separately.
        images: Shape (batch_size, ...). The first image is used to test the model.

    Raises:
        InputError: The model does not return logits, is randomized without `draws`, or is batch-dependent.
    """
    adapted_model = model if isinstance(model, Classifier | Ensemble) else Classifier(model)
    for classifier in find_classifiers(adapted_model):
        if not classifier.is_validated:
            classifier.reset_adapters()
    with use_evaluation_mode(adapted_model, images), ExitStack() as stack:
        for classifier in find_classifiers(adapted_model):
            if not classifier.is_validated:
                _validate_classifier(classifier, images[:1])
                classifier.is_validated = True
                stack.callback(setattr, classifier, "is_validated", False)
        yield adapted_model


@contextmanager
def use_gradients(model: nn.Module, images: Tensor) -> Iterator[None]:
    """Prepare `model` for input gradients until exit, with `use_surrogates` and the gradient adapters that it needs.

    Args:
        model: A model inside `use_evaluation_mode`.
        images: Shape (batch_size, ...). Only their shape, type and device are used.

    Raises:
        InputError: A surrogate is invalid.
    """
    with use_surrogates(model, images), ExitStack() as stack:
        # An inner classifier is adapted first, after which the outer one needs no adapter.
        for classifier in reversed(find_classifiers(model)):
            stack.callback(setattr, classifier, "uses_interior_gradient", classifier.uses_interior_gradient)
            # A model may have no gradient. If the attack needs one, the error recurs there.
            with suppress(Exception), preserve_random_state(images.device), torch.enable_grad():
                _select_gradient_adapters(classifier, images, stack)
        yield


def _select_gradient_adapters(classifier: Classifier, images: Tensor, stack: ExitStack) -> None:
    binary_noise = create_noise_images(images)[0].round()
    edge_images = torch.stack([torch.zeros_like(binary_noise), torch.ones_like(binary_noise), binary_noise])
    edge_images.requires_grad_()

    def compute_logits() -> Tensor:
        return average_member_logits(classifier(edge_images.clone()))

    def count_non_finite_gradients(logits: Tensor) -> int:
        gradient = compute_input_gradient(logits.amax(1) + logits.mean(1), edge_images)
        has_finite_gradient = gradient.isfinite().reshape(len(gradient), -1).all(1)
        return int((logits.isfinite().all(1) & ~has_finite_gradient).sum())

    try:
        logits = compute_logits()
    except RuntimeError as error:
        if "Inference tensors cannot be saved" not in str(error):
            raise
        classifier.model_adapter.converts_tensors = classifier.surrogate_adapter.converts_tensors = True
        logits = compute_logits()
    if has_reentrant_checkpoint(logits):
        stack.enter_context(use_non_reentrant_checkpoints())
        logits = compute_logits()
    if edge_count := count_non_finite_gradients(logits):
        classifier.uses_interior_gradient = True
        classifier.uses_interior_gradient = count_non_finite_gradients(compute_logits()) < edge_count


@contextmanager
def use_surrogates(model: nn.Module, images: Tensor) -> Iterator[None]:
    """Validate each surrogate in `model`, and keep it in evaluation mode until exit. Only a gradient requires this.

    Args:
        model: A model inside `use_evaluation_mode`.
        images: Shape (batch_size, ...). The first image is used to test the surrogates.

    Raises:
        InputError: A surrogate fails the checks of `use_classifier`, or has a different class count than its model.
    """
    with ExitStack() as stack:
        for classifier in find_classifiers(model):
            if classifier.surrogate_model is None:
                continue
            surrogate = Classifier(
                classifier.surrogate_model, draws=classifier.draws, timeout=classifier.timeout_seconds
            )
            surrogate.model_adapter = classifier.surrogate_adapter
            stack.enter_context(use_evaluation_mode(surrogate, images))
            try:
                _validate_classifier(surrogate, images[:1])
            except InputError as error:
                raise InputError(f"surrogate: {error}") from None
            _check_surrogate_output(surrogate(images[:1].clone()), classifier(images[:1].clone()))
            stack.enter_context(use_surrogates(surrogate, images))
        yield


def _check_surrogate_output(surrogate_output: Any, model_output: Any) -> None:
    if not (isinstance(surrogate_output, Tensor) and isinstance(model_output, Tensor)):
        raise InputError("an ensemble with the fusion `every` cannot have or be a surrogate; give each member its own")
    if surrogate_output.shape != model_output.shape:
        raise InputError(
            f"the surrogate has {surrogate_output.shape[1]} classes, but the model has {model_output.shape[1]}"
        )


def check_background_class(predictions: Tensor, labels: Tensor, class_count: int) -> None:
    """Check that an ImageNet model has no background class at index 0 that `labels` (row_count,) do not count.

    Raises:
        InputError: There are 1,001 classes, and most clean `predictions` (row_count,) are the label plus 1.
    """
    is_shifted = predictions == labels + 1
    if class_count != _IMAGENET_CLASS_COUNT + 1 or 2 * is_shifted.sum() <= len(labels):
        return
    # A few images of similar classes, which are often adjacent, could be misclassified in this way.
    if len(labels[is_shifted].unique()) >= _MIN_SHIFTED_CLASS_COUNT:
        raise InputError(
            f"the model has {class_count} classes and predicts the label plus 1 for {int(is_shifted.sum())} of"
            f" {len(labels)} images, so it has a background class: {BACKGROUND_CLASS_HINT}"
        )


def check_pixels(images: Tensor) -> Tensor:
    """Return `images` clamped to [0, 1], which removes rounding error.

    Raises:
        InputError: `images` are not float32 or float64, or are outside [0, 1] by more than rounding error.
    """
    if images.dtype not in (torch.float32, torch.float64):
        raise InputError(f"images must be float32 in [0, 1], got {images.dtype}; divide 8-bit pixels by 255")
    min_value, max_value = (float(bound) for bound in images.aminmax())
    if not (min_value >= -1e-5 and max_value <= 1 + 1e-5):
        raise InputError(
            f"pixels must be in [0, 1], got [{min_value:g}, {max_value:g}]. Divide 8-bit pixels by 255, and move"
            " normalization into the model, as `mean` and `std` in its entry"
        )
    return images.clamp(0, 1)


def create_noise_images(images: Tensor) -> Tensor:
    """Return two fixed images, uniform noise and dark noise, with the shape, type and device of those in `images`."""
    noise = torch.rand(2, *images.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu").to(images)
    return torch.stack([noise[0], noise[1] ** 8])


def _validate_classifier(classifier: Classifier, image: Tensor) -> None:
    batch = torch.cat([image, create_noise_images(image)])
    classifier.has_masked_logits = False
    with preserve_random_state(image.device):
        initial_random_state = serialize_random_state(image.device)
        outputs = [_check_logits(classifier(batch.clone()), len(batch))]
        uses_generator = serialize_random_state(image.device) != initial_random_state
        for seed in range(_GENERATOR_REPEAT_COUNT if uses_generator else _REPEAT_COUNT):
            seed_global_generators(seed, image.device)
            outputs.append(_check_logits(classifier(image.clone()), 1))
        if classifier.model_adapter.may_be_probability and _is_one_probability(classifier, batch, outputs[0]):
            raise InputError(
                "the model returns one value in [0, 1] per image, which is a probability, and attacks need a logit:"
                " remove its final sigmoid"
            )
    if _are_probabilities(outputs[0]):
        raise InputError("the model returns probabilities, and attacks need logits: remove its final softmax")
    classifier.has_masked_logits = bool((outputs[0] < MIN_LOGIT).all(0).any())

    logits = torch.cat(outputs).double().clamp(min=MIN_LOGIT).nan_to_num(0, 0, 0)
    logits = logits[:, find_unmasked_classes(logits[: len(batch)])]
    batch_logits, repeated_logits = logits[: len(batch)], logits[len(batch) :]
    scale = float(batch_logits.abs().max())
    difference = float((repeated_logits - repeated_logits[0]).abs().max())
    if difference > _REPEAT_TOLERANCE * scale:
        if classifier.draws:
            raise InputError(
                "the model is random although torch, NumPy and `random` are seeded; it must use their global generators"
            )
        raise InputError(
            f"the model is randomized: the logits of one image differ by {difference:.3g} between calls. Set `draws`"
            " to the number of seeded samples to average, in its config entry or as attacks.Classifier(model, draws=20)"
        )
    difference = float((repeated_logits[0] - batch_logits[0]).abs().max())
    if difference > _BATCH_TOLERANCE * scale:
        raise InputError(
            f"the model is batch-dependent: the logits of one image differ by {difference:.3g} between batch_size=1"
            f" and batch_size={len(batch)}. Check for layers that use the other images in its batch"
        )


def _check_logits(output: Any, batch_size: int) -> Tensor:
    logits = average_member_logits(output)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != batch_size or logits.shape[1] < 2:
        actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"the model must return logits of shape ({batch_size}, classes) with 2 or more classes, got {actual}"
        )
    return logits


def _is_one_probability(classifier: Classifier, images: Tensor, logits: Tensor) -> bool:
    def is_in_unit_interval(values: Tensor) -> bool:
        return not ((values < 0) | (values > 1)).any()

    if not is_in_unit_interval(logits):
        return False
    extreme_images = _EXTREME_INPUT_SCALE * (images - 0.5)
    # A model may reject pixels outside [0, 1].
    with suppress(Exception):
        return is_in_unit_interval(classifier(torch.cat([extreme_images, -extreme_images])))
    return True


def _are_probabilities(values: Tensor) -> bool:
    finite_rows = values[values.isfinite().all(1)]
    return bool(len(finite_rows) and (finite_rows >= 0).all() and ((finite_rows.sum(1) - 1).abs() < 1e-4).all())
