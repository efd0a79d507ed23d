"""The evaluator. Attacks only propose images; success is decided here, by a new full-precision forward pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.core.errors import InputError
from attacks.core.goals import UNTARGETED, Goal, create_goal
from attacks.core.logits import EnsembleLogits, average_member_logits, find_unmasked_classes, select_worst_case_logits
from attacks.core.losses import compute_margin
from attacks.models.batch_size import choose_scoring_batch_size, retry_with_smaller_batch
from attacks.models.classifier import EVALUATION_STREAM, Model, use_sample_stream
from attacks.models.validation import check_pixels, create_noise_images, use_classifier


@dataclass(frozen=True)
class Verdict:
    """The evaluation of a batch. Every tensor has shape (batch_size,). A tie is not a success.

    Attributes:
        finite: Whether all logits are finite. If not, `fooled` and `hit_target` are False.
        prediction: The class with the largest logit.
        margin: The target logit minus the largest other logit; untargeted, the largest wrong logit minus the true one.
        fooled: Whether a wrong class has a larger logit than the label.
        hit_target: Whether the row is targeted and its margin is positive.
    """

    finite: Tensor
    prediction: Tensor
    margin: Tensor
    fooled: Tensor
    hit_target: Tensor

    def meets(self, kappa: Tensor) -> Tensor:
        """Return the mask of rows that meet their goal with a sufficient margin.

        Args:
            kappa: The required margins, with shape (batch_size,).
        """
        return self.finite & (self.margin > 0) & (self.margin >= kappa)


def judge(
    model: Model, images: Tensor, labels: Tensor, targets: Tensor | None = None, *, batch_size: int | None = None
) -> Verdict:
    """Evaluate images on a model in full precision.

    Args:
        model: Returns logits. It is validated and adapted as for an attack.
        images: Floats in [0, 1], with shape (batch_size, ...).
        labels: Class indices, with shape (batch_size,).
        targets: Class indices, where -1 marks an untargeted row. By default all rows are untargeted.
        batch_size: Images per forward pass.

    Returns:
        The prediction, margin and success of each image.

    Raises:
        InputError: The model, pixels or class indices are invalid.
    """
    images, goal = check_inputs(images, labels, targets)
    with use_classifier(model, images) as classifier:
        return evaluate_images(classifier, images, goal.labels, goal.targets, batch_size)


def check_inputs(images: Tensor, labels: Tensor, targets: Tensor | None) -> tuple[Tensor, Goal]:
    """Return the validated images, and the goal on their device. See `judge` for the arguments."""
    if not len(images):
        raise InputError("images must contain at least one image")
    images = check_pixels(torch.as_tensor(images).detach())
    labels = _check_class_indices("labels", labels, images)
    if targets is not None:
        targets = _check_class_indices("targets", targets, images)
    return images, create_goal(labels, targets)


def _check_class_indices(name: str, class_indices: Tensor, images: Tensor) -> Tensor:
    class_indices = torch.as_tensor(class_indices, device=images.device)
    if class_indices.shape != (len(images),) or class_indices.is_floating_point():
        raise InputError(
            f"{name} must be {len(images)} class indices, one for each image,"
            f" got {class_indices.dtype} of shape {tuple(class_indices.shape)}"
        )
    return class_indices.long()


def compute_output(
    classifier: Model, images: Tensor, batch_size: int | None = None, stream_index: int = EVALUATION_STREAM
) -> Tensor | EnsembleLogits:
    """Return the logits of `images` (row_count, ...), computed in batches. See `evaluate_images` for the arguments."""

    def compute_batches(current_batch_size: int) -> Tensor | EnsembleLogits:
        outputs = [classifier(batch.clone()) for batch in images.split(current_batch_size)]
        if isinstance(outputs[0], EnsembleLogits):
            return EnsembleLogits(torch.cat([output.logits for output in outputs], 1))
        return torch.cat(outputs)

    batch_size = min(batch_size or choose_scoring_batch_size(images), len(images))
    with use_sample_stream(stream_index):
        return retry_with_smaller_batch(compute_batches, batch_size)


def create_verdict(output: Tensor | EnsembleLogits, goal: Goal) -> Verdict:
    """Return the verdict for a model's `output`.

    Raises:
        InputError: A label or target is not a class of the model.
    """
    class_count = average_member_logits(output).shape[1]
    for name, class_indices, min_index in (("labels", goal.labels, 0), ("targets", goal.targets, UNTARGETED)):
        invalid_indices = class_indices[(class_indices < min_index) | (class_indices >= class_count)]
        if len(invalid_indices):
            raise InputError(
                f"{name} contain {int(invalid_indices[0])}, but the model's classes are 0 to {class_count - 1}"
            )
    logits = select_worst_case_logits(output, goal)
    is_finite = logits.isfinite().all(1)
    margins = compute_margin(logits, goal)
    untargeted_goal = create_goal(goal.labels)
    untargeted_margins = compute_margin(select_worst_case_logits(output, untargeted_goal), untargeted_goal)
    return Verdict(
        finite=is_finite,
        prediction=logits.argmax(1),
        margin=margins,
        fooled=is_finite & (untargeted_margins > 0),
        hit_target=is_finite & (goal.targets != UNTARGETED) & (margins > 0),
    )


def evaluate_images(
    classifier: Model,
    images: Tensor,
    labels: Tensor,
    targets: Tensor | None = None,
    batch_size: int | None = None,
    stream_index: int = EVALUATION_STREAM,
) -> Verdict:
    """As `judge`, for valid inputs inside `use_classifier`. `stream_index` selects a randomized model's samples."""
    return create_verdict(compute_output(classifier, images, batch_size, stream_index), create_goal(labels, targets))


def find_least_likely_classes(model: Model, images: Tensor, labels: Tensor, batch_size: int) -> Tensor:
    """Return the wrong class with the lowest logit for each image, excluding masked classes, with shape (row_count,).

    Args:
        model: A model inside `use_evaluation_mode`.
        images: Shape (row_count, ...).
        labels: Shape (row_count,).
        batch_size: Images per forward pass.
    """

    def compute_logits(current_batch_size: int) -> Tensor:
        return torch.cat([average_member_logits(model(batch.clone())) for batch in images.split(current_batch_size)])

    logits = retry_with_smaller_batch(compute_logits, batch_size)
    # One image cannot distinguish a masked class from a confident prediction, and a row must not depend on the other
    # rows, so each row is examined together with fixed noise images.
    noise_logits = average_member_logits(model(create_noise_images(images)))
    is_unmasked = torch.stack([find_unmasked_classes(torch.cat([row, noise_logits])) for row in logits.split(1)])
    logits = logits.masked_fill(~is_unmasked, torch.finfo(logits.dtype).max)
    return logits.scatter(1, labels[:, None], torch.inf).argmin(1)


def compute_distances(images: Tensor, clean_images: Tensor) -> dict[str, Tensor]:
    """Return the `l0`, `l1`, `l2` and `linf` norm of each perturbation. L0 counts a pixel once for all its channels."""
    magnitudes = (images - clean_images).abs()
    flat_magnitudes = magnitudes.reshape(len(magnitudes), -1)
    pixel_magnitudes = magnitudes.amax(1).flatten(1) if magnitudes.ndim == 4 else flat_magnitudes
    return {
        "l0": (pixel_magnitudes > 0).sum(1).to(magnitudes.dtype),
        "l1": flat_magnitudes.sum(1),
        "l2": flat_magnitudes.square().sum(1).sqrt(),
        "linf": flat_magnitudes.amax(1),
    }
