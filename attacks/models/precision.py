"""Running the search in a reduced precision, and comparing that precision with float32 before it is used."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from attacks.core.errors import InputError
from attacks.core.goals import Goal
from attacks.core.logits import EnsembleLogits, find_unmasked_classes, select_worst_case_logits
from attacks.core.losses import compute_margin
from attacks.models.autograd import compute_input_gradient
from attacks.models.classifier import Model
from attacks.models.float32_format import use_float32_format

logger = logging.getLogger(__name__)

Precision = Literal["auto", "float32", "tf32", "float16", "bfloat16"]

COMPARISON_ROW_COUNT = 16
# The candidates of `auto` by device type, fastest first. bfloat16 cannot represent a perturbation below one level.
_AUTO_PRECISIONS = {"cuda": ("float16", "tf32")}
_AUTOCAST_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_MIN_TF32_CAPABILITY = (8, 0)
# The limit of the margin error, as a fraction of the median range of the logits.
_MAX_MARGIN_ERROR_FRACTION = 0.01
# The limits of the relative L2 error of the gradients. Rounding changes the state of a few ReLUs in every layer, which
# gives a ResNet an error of 0.05 to 0.25 without harm: the gradient at a neighboring image differs as much.
_MAX_MEDIAN_GRADIENT_ERROR = 0.3
_MAX_GRADIENT_ERROR = 0.6
# float16 overflows at 65,504. The scale brings the input gradient to this magnitude, unless it exceeds its own limit.
_SCALED_GRADIENT_MAGNITUDE = 256.0
_MAX_GRADIENT_SCALE = 1024.0


def check_precision(precision: str) -> None:
    """Raise `InputError` if `precision` is not a value of `Precision`."""
    if precision not in get_args(Precision):
        raise InputError(f"precision must be {' or '.join(get_args(Precision))}, got {precision!r}")


@dataclass(frozen=True)
class ReducedPrecision:
    """A precision below float32, calibrated for one model. The weights and the solver state remain float32.

    Attributes:
        name: `tf32`, `float16` or `bfloat16`.
        gradient_scale: The magnitude to which each row's gradient of the logits is scaled for the backward pass.
        margin_error: The largest measured difference between a margin in this precision and in float32.
    """

    name: str
    gradient_scale: float
    margin_error: float = 0.0

    @contextmanager
    def use_model(self, model: Model) -> Iterator[Model]:
        """Yield a function that runs `model` in this precision. Its backward passes must also be inside the context."""
        if self.name == "tf32":
            with use_float32_format("tf32"):
                yield model
        else:
            yield lambda images: _call_with_autocast(model, images, _AUTOCAST_DTYPES[self.name], self.gradient_scale)


def _call_with_autocast(model: Model, images: Tensor, dtype: torch.dtype, gradient_scale: float) -> Any:
    """Return float32 logits. Each row's gradient is normalized, since that of a confident softmax would underflow."""
    row_magnitudes = []

    def scale_gradient(gradient: Tensor) -> Tensor:
        magnitudes = gradient.abs().amax(-1).reshape(-1, gradient.shape[-2]).amax(0)
        row_magnitudes.append(magnitudes)
        return gradient / magnitudes.masked_fill(magnitudes == 0, 1)[:, None] * gradient_scale

    def unscale_gradient(gradient: Tensor) -> Tensor:
        return gradient * (row_magnitudes.pop() / gradient_scale).view(-1, *[1] * (gradient.ndim - 1))

    # The copy has its own hook, and protects the caller's tensor from a model that modifies its input.
    images = images.clone()
    if images.requires_grad:
        images.register_hook(unscale_gradient)
    # A CUDA graph cannot contain autocast's cache of converted weights.
    with torch.autocast(images.device.type, dtype, cache_enabled=False):
        output = model(images)
    logits = (output.logits if isinstance(output, EnsembleLogits) else output).float()
    if logits.requires_grad:
        logits.register_hook(scale_gradient)
    return EnsembleLogits(logits) if isinstance(output, EnsembleLogits) else logits


def create_float32_model(model: Model) -> Model:
    """Return a function whose forward pass is in full precision even inside `ReducedPrecision.use_model`."""

    def call_model(images: Tensor) -> Any:
        with use_float32_format("ieee"):
            return model(images)

    return call_model


class _Response(NamedTuple):
    logits: Tensor
    margins: Tensor
    gradient: Tensor


def choose_reduced_precision(
    model: Model, images: Tensor, goal: Goal, precision: Precision, row_count: int = COMPARISON_ROW_COUNT
) -> ReducedPrecision | None:
    """Return the precision for the search, or None for full precision. Each fallback is logged with its reason.

    Args:
        model: A deterministic, differentiable model inside `use_evaluation_mode`.
        images: The rows to attack, with shape (row_count, ...).
        goal: The goal of each row.
        precision: `auto` selects the fastest precision whose margins and gradients agree with float32. Any other is
            used unless the device lacks it, or the model fails or overflows in it.
        row_count: The number of images that the comparison passes through the model at once.
    """
    names = _get_candidate_names(images, precision)
    if not names:
        return None
    indices = torch.linspace(0, len(images) - 1, row_count, device=images.device).round().long()
    # The noise breaks the ties in uniform regions, as the first step of an attack does.
    noise = torch.rand(row_count, *images.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    images = (images[indices] + (2 * noise.to(images) - 1) / 255).clamp(0, 1)
    goal = goal[indices]
    expected = _evaluate_margins(model, images, goal)
    is_finite = expected.logits.isfinite().all(1) & expected.gradient.isfinite().all(1)
    if not is_finite.any():
        logger.info("Searching in float32: the model has no finite logits and gradients to compare")
        return None
    expected = _Response(*(values[is_finite] for values in expected))
    gradient_scale = (_SCALED_GRADIENT_MAGNITUDE / expected.gradient.abs().max()).clamp(max=_MAX_GRADIENT_SCALE)

    for name in names:
        candidate = ReducedPrecision(name, float(gradient_scale))
        try:
            with candidate.use_model(model) as reduced_model:
                actual = _Response(*(values[is_finite] for values in _evaluate_margins(reduced_model, images, goal)))
        except Exception as error:
            # The float32 pass has just succeeded, so the error is specific to this precision.
            logger.warning("Not searching in %s: the model raised %r", name, error)
            continue
        if not all(values.isfinite().all() for values in actual):
            logger.warning("Not searching in %s: the logits or gradients overflow", name)
            continue
        if disagreement := _describe_disagreement(actual, expected):
            if precision == "auto":
                logger.info("Not searching in %s: %s", name, disagreement)
                continue
            logger.warning("Searching in %s as requested, although %s; `auto` would not use it", name, disagreement)
        return replace(candidate, margin_error=float((actual.margins - expected.margins).abs().max()))
    return None


def _get_candidate_names(images: Tensor, precision: Precision) -> list[str]:
    if precision == "float32":
        return []
    names = []
    for name in _AUTO_PRECISIONS.get(images.device.type, ()) if precision == "auto" else [precision]:
        has_tf32 = images.is_cuda and torch.cuda.get_device_capability(images.device) >= _MIN_TF32_CAPABILITY
        if images.dtype != torch.float32:
            logger.info("Not searching in %s: the images are %s", name, images.dtype)
        elif name == "tf32" and not has_tf32:
            logger.info("Not searching in tf32: the device %s does not support it", images.device)
        else:
            names.append(name)
    return names


def _evaluate_margins(model: Model, images: Tensor, goal: Goal) -> _Response:
    """Differentiate the logit of the goal class minus the mean logit, which unlike the margin has no ties."""
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        logits = select_worst_case_logits(model(images.clone()), goal).float()
        goal_logits = logits.gather(1, goal.class_indices[:, None])[:, 0]
        gradient = compute_input_gradient(goal_logits - logits.mean(1), images)
    return _Response(logits.detach(), compute_margin(logits.detach(), goal), gradient.flatten(1))


def _describe_disagreement(actual: _Response, expected: _Response) -> str | None:
    logits = expected.logits[:, find_unmasked_classes(expected.logits)]
    max_margin_error = _MAX_MARGIN_ERROR_FRACTION * float((logits.amax(1) - logits.amin(1)).median())
    margin_error = float((actual.margins - expected.margins).abs().max())
    if margin_error > max_margin_error:
        return f"a margin differs from float32 by {margin_error:.3g} (limit {max_margin_error:.3g})"
    # The squares of small gradients would underflow in float32. The ratio is NaN if both gradients are 0.
    differences = (actual.gradient - expected.gradient).double().norm(dim=1)
    errors = (differences / expected.gradient.double().norm(dim=1)).nan_to_num(nan=0.0)
    if errors.median() > _MAX_MEDIAN_GRADIENT_ERROR or errors.max() > _MAX_GRADIENT_ERROR:
        return (
            f"the gradients differ from float32 by a relative error with median {errors.median():.3g} and maximum"
            f" {errors.max():.3g} (limits {_MAX_MEDIAN_GRADIENT_ERROR} and {_MAX_GRADIENT_ERROR})"
        )
    return None
