"""The training loop: standard, distilled or adversarial, and resumable after any epoch."""

import copy
import math
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from analysis.storage.image_codec import convert_to_float
from attacks.core.random_state import seed_global_generators
from attacks.geometry.linf import compute_linf_bounds, take_signed_step
from sweep.training.augmentation import crop_randomly, flip_randomly
from sweep.training.settings import TrainingRecipe

_INFERENCE_BATCH_SIZE = 128
_SGD_MOMENTUM = 0.9
_WARMUP_FRACTION = 0.1


class TrainingCheckpoint(TypedDict, total=False):
    """The state after an epoch. The keys are stored in checkpoint files.

    Attributes:
        epochs_done: The number of completed epochs, over all stages.
        targets: The labels (image_count,), or the teacher's probabilities (image_count, class_count) for the student.
        start: While the teacher trains, the state dict from which the student will start.
        loss: The mean loss of the last epoch.
        model, optimizer: Their state dicts.
    """

    epochs_done: int
    targets: Tensor
    start: dict[str, Any]
    loss: float
    model: dict[str, Any]
    optimizer: dict[str, Any]


def train_model(
    model: nn.Module,
    recipe: TrainingRecipe,
    images: np.ndarray,
    labels: Tensor,
    checkpoint: TrainingCheckpoint | None = None,
) -> Iterator[TrainingCheckpoint]:
    """Train `model` in place. Each epoch has its own seed, so resuming does not change the final weights.

    Args:
        model: Maps pixels in [0, 1] to logits.
        recipe: The training settings.
        images: Shape (image_count, ...), uint8 or float32.
        labels: Shape (image_count,).
        checkpoint: The state from which to resume.

    Yields:
        The state after each epoch. It shares memory with the model, so save it before the next iteration.

    Raises:
        FloatingPointError: The loss is not finite.
    """
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
    else:
        checkpoint = {"epochs_done": 0, "targets": labels}
    epochs = [(stage, epoch) for stage, epoch_count in recipe.stages for epoch in range(epoch_count)]
    for overall_epoch in range(checkpoint["epochs_done"], len(epochs)):
        stage, epoch = epochs[overall_epoch]
        seed = int(np.random.SeedSequence([recipe.seed, overall_epoch]).generate_state(1)[0])
        seed_global_generators(seed, _get_device(model))
        temperature = 1.0 if stage == "initialization" else recipe.temperature or 1.0
        if stage == "teacher" and epoch == 0:
            checkpoint["start"] = copy.deepcopy(model.state_dict())
        if stage == "student" and epoch == 0:
            checkpoint["targets"] = (_compute_logits(model, images) / temperature).softmax(1)
            model.load_state_dict(checkpoint.pop("start"))
        optimizer = _create_optimizer(model, recipe)
        if epoch > 0:
            optimizer.load_state_dict(checkpoint["optimizer"])
        loss = _run_epoch(model, optimizer, recipe, images, checkpoint["targets"], temperature, epoch)
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss is {loss} in epoch {overall_epoch + 1}; reduce learning_rate ({recipe.learning_rate:g})"
            )
        checkpoint["epochs_done"] = overall_epoch + 1
        checkpoint["loss"] = loss
        checkpoint["model"] = model.state_dict()
        checkpoint["optimizer"] = optimizer.state_dict()
        yield checkpoint


def _get_device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def _convert_to_input(images: np.ndarray, model: nn.Module) -> Tensor:
    return torch.tensor(convert_to_float(images), device=_get_device(model))


@torch.no_grad()
def _compute_logits(model: nn.Module, images: np.ndarray) -> Tensor:
    model.eval()
    batches = np.split(images, range(_INFERENCE_BATCH_SIZE, len(images), _INFERENCE_BATCH_SIZE))
    return torch.cat([model(_convert_to_input(batch, model)).cpu() for batch in batches])


def _create_optimizer(model: nn.Module, recipe: TrainingRecipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "adam":
        return torch.optim.Adam(model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)
    return torch.optim.SGD(
        model.parameters(), recipe.learning_rate, _SGD_MOMENTUM, weight_decay=recipe.weight_decay, nesterov=True
    )


def _run_epoch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    recipe: TrainingRecipe,
    images: np.ndarray,
    targets: Tensor,
    temperature: float,
    epoch: int,
) -> float:
    """Train for one epoch of a stage, and return the mean loss."""
    batches = torch.randperm(len(images)).split(recipe.batch_size)
    if len(batches) > 1 and len(batches[-1]) == 1 and recipe.batch_size > 1:
        # Batch normalization cannot train on one image.
        batches = batches[:-1]
    losses = []
    for batch_index, image_indices in enumerate(batches):
        elapsed_epochs = epoch + (batch_index + 0.5) / len(batches)
        if recipe.schedule == "triangle":
            optimizer.param_groups[0]["lr"] = _compute_triangular_learning_rate(recipe, elapsed_epochs)
        inputs = _convert_to_input(images[image_indices.numpy()], model)
        if recipe.crop_padding:
            inputs = crop_randomly(inputs, recipe.crop_padding)
        if recipe.flip:
            inputs = flip_randomly(inputs)
        batch_targets = targets[image_indices].to(inputs.device)
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=recipe.bfloat16):
            if recipe.epsilon:
                epsilon = _compute_epsilon(recipe, elapsed_epochs)
                model.eval()
                inputs = _create_adversarial_examples(model, recipe, inputs, batch_targets, temperature, epsilon)
            model.train()
            loss = cross_entropy(model(inputs) / temperature, batch_targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return float(torch.stack(losses).mean())


def _compute_triangular_learning_rate(recipe: TrainingRecipe, elapsed_epochs: float) -> float:
    elapsed_fraction = elapsed_epochs / recipe.epochs
    warmup_factor = elapsed_fraction / _WARMUP_FRACTION
    decay_factor = (1 - elapsed_fraction) / (1 - _WARMUP_FRACTION)
    return recipe.learning_rate * min(warmup_factor, decay_factor)


def _compute_epsilon(recipe: TrainingRecipe, elapsed_epochs: float) -> float:
    if not recipe.ramp_epochs:
        return recipe.epsilon
    return min(1.0, elapsed_epochs / recipe.ramp_epochs) * recipe.epsilon


def _create_adversarial_examples(
    model: nn.Module, recipe: TrainingRecipe, images: Tensor, targets: Tensor, temperature: float, epsilon: float
) -> Tensor:
    """Run Linf PGD on the training loss, from a random start."""
    lower_bound, upper_bound = compute_linf_bounds(images, epsilon)
    step_size = recipe.pgd_relative_step_size * epsilon
    noise = 2 * torch.rand_like(images) - 1
    iterate = (images + epsilon * noise).clamp(lower_bound, upper_bound)
    for _ in range(recipe.pgd_steps):
        iterate.requires_grad_()
        loss = cross_entropy(model(iterate) / temperature, targets, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, iterate)
        iterate = take_signed_step(iterate.detach(), gradient, step_size, lower_bound, upper_bound)
    return iterate
