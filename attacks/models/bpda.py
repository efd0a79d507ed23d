"""Backward pass differentiable approximation (BPDA), by Athalye, Carlini and Wagner (arXiv:1802.00420).

The forward pass has the exact values of a defence, and the backward pass the gradient of an approximation.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attacks.core.errors import InputError

# Maps a batch of images, and keyword arguments, to a tensor or NumPy array of the same shape.
PreprocessingStep = Callable[..., Any]


def apply_preprocessing_step(step: PreprocessingStep, images: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    """Return `step(images, **arguments)`, with the dtype and device of `images` and the gradient of the identity.

    Raises:
        InputError: `step` does not return floats with the shape of `images`.
    """
    with torch.no_grad():
        output = step(images.detach().clone(), **arguments)
    if not isinstance(output, Tensor):
        if not hasattr(output, "__array_interface__") or not hasattr(output, "shape"):
            raise InputError(f"preprocess must return a tensor or a NumPy array, got a {type(output).__name__}")
        # torch rejects the negative strides of a flipped array.
        output = torch.as_tensor(output.copy())
    if output.shape != images.shape or not output.is_floating_point():
        raise InputError(
            f"preprocess must return floats on the scale [0, 1] with the shape of its input, {tuple(images.shape)},"
            f" got {output.dtype} of shape {tuple(output.shape)}"
        )
    output = output.to(images)
    return substitute_gradient(output, images) if images.requires_grad else output


def substitute_gradient(exact_values: Tensor, approximation: Tensor) -> Tensor:
    """Return `exact_values` with the gradient of `approximation`, which has the same shape."""
    # The difference is exactly 0, except for NaN at a non-finite value such as a masked logit.
    zeros = (approximation - approximation.detach()).nan_to_num(0.0)
    return exact_values.detach() + zeros.to(exact_values.dtype)
