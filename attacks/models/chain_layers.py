"""The layers of a `LayerChain`. Each has an explicit backward pass, which can run on a subset of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import fold

from attacks.models.cpu_kernels import apply_linear

# oneDNN processes blocks of 8 or 16 channels, so its gradient for an image with fewer is mostly padding.
_MAX_FOLDED_CHANNEL_COUNT = 3
_TYPICAL_BATCH_SIZE = 32


class Layer(Protocol):
    """A function that treats each row separately, and modifies none of its arguments."""

    def run_forward(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the tensor with one row per image that the backward pass needs, if any."""

    def run_backward(self, gradient: Tensor, saved: Any) -> Tensor:
        """Return the gradient of the input. `gradient` and `saved` have the same rows."""


@dataclass(frozen=True)
class Affine:
    """An elementwise `function` with a constant derivative, `slope`. None is a slope of 1."""

    function: Callable[[Tensor], Tensor]
    slope: Tensor | float | None

    def run_forward(self, features: Tensor) -> tuple[Tensor, None]:
        return self.function(features), None

    def run_backward(self, gradient: Tensor, saved: None) -> Tensor:
        return gradient if self.slope is None else gradient * self.slope


@dataclass(frozen=True)
class Reshape:
    """Both shapes exclude the row dimension."""

    input_shape: torch.Size
    output_shape: torch.Size

    def run_forward(self, features: Tensor) -> tuple[Tensor, None]:
        return features.reshape(-1, *self.output_shape), None

    def run_backward(self, gradient: Tensor, saved: None) -> Tensor:
        return gradient.reshape(-1, *self.input_shape)


class ReLU:
    def run_forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        output = features.relu()
        return output, output

    def run_backward(self, gradient: Tensor, saved: Tensor) -> Tensor:
        return _mask_inactive_units(gradient, saved)


def _mask_inactive_units(gradient: Tensor, output: Tensor) -> Tensor:
    masked_gradient: Tensor = torch.ops.aten.threshold_backward.default(gradient, output, 0)
    return masked_gradient


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    def run_forward(self, features: Tensor) -> tuple[Tensor, None]:
        return apply_linear(features, self.weight, self.bias), None

    def run_backward(self, gradient: Tensor, saved: None) -> Tensor:
        return apply_linear(gradient, self.weight.t(), None)


@dataclass(frozen=True)
class MaxPool:
    """`arguments` are the kernel size, stride, padding, dilation and ceil mode."""

    input_shape: torch.Size
    arguments: tuple[Any, ...]

    def run_forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        output, indices = torch.ops.aten.max_pool2d_with_indices.default(features, *self.arguments)
        return output, indices

    def run_backward(self, gradient: Tensor, saved: Tensor) -> Tensor:
        # The kernel reads only the shape and the layout of its input.
        shape = (len(gradient), *self.input_shape)
        features = torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=torch.channels_last)
        compute_gradient = torch.ops.aten.max_pool2d_with_indices_backward.default
        input_gradient: Tensor = compute_gradient(gradient, features, *self.arguments, saved)
        return input_gradient


class Convolution:
    """A convolution with stride, dilation and group count 1, in the channels-last layout.

    Attributes:
        has_relu: Whether the kernel also applies a ReLU.
    """

    def __init__(self, input_shape: torch.Size, weight: Tensor, bias: Tensor | None, padding: list[int]) -> None:
        self.has_relu = False
        self._convolve = _bind_convolution(input_shape, weight, bias, padding)
        self._patch_weight = weight.flatten(1).t() if weight.shape[1] <= _MAX_FOLDED_CHANNEL_COUNT else None
        self._fold_arguments: tuple[Any, ...] = (input_shape[1:], weight.shape[2:], 1, padding)
        # The gradient is a convolution with the transposed kernel, and oneDNN's forward kernel is the faster one.
        transposed_padding = [size - 1 - amount for size, amount in zip(weight.shape[2:], padding, strict=True)]
        output_shape = self._convolve(weight.new_zeros(1, *input_shape), "none").shape[1:]
        transposed_weight = weight.flip(2, 3).transpose(0, 1)
        self._convolve_transposed = _bind_convolution(output_shape, transposed_weight, None, transposed_padding)

    def run_forward(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        output = self._convolve(features, "relu" if self.has_relu else "none")
        return output, output if self.has_relu else None

    def run_backward(self, gradient: Tensor, saved: Tensor | None) -> Tensor:
        if saved is not None:
            gradient = _mask_inactive_units(gradient, saved)
        if self._patch_weight is None:
            return self._convolve_transposed(gradient, "none")
        return fold(self._patch_weight @ gradient.flatten(2), *self._fold_arguments)


def _bind_convolution(
    input_shape: Sequence[int], weight: Tensor, bias: Tensor | None, padding: list[int]
) -> Callable[[Tensor, str], Tensor]:
    # oneDNN would otherwise copy the weight to its blocked layout in every call.
    weight = weight.clone(memory_format=torch.channels_last)
    batch_shape = [_TYPICAL_BATCH_SIZE, *input_shape]
    weight = torch.ops.mkldnn._reorder_convolution_weight(weight, padding, [1, 1], [1, 1], 1, batch_shape)
    bias = None if bias is None else bias.contiguous()
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return lambda features, activation: convolve(features, weight, bias, padding, [1, 1], [1, 1], 1, activation, [], "")
