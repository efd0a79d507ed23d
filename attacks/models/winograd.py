"""Wide 3 x 3 convolutions on a CPU by Winograd's algorithm F(4 x 4, 3 x 3), with a quarter of the multiplications.

See Lavin and Gray (2016). The rounding error is about twice that of torch's kernel, but a result that should be exactly
0 is not, so the algorithm serves only gradients whose logits decide nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad
from torch.overrides import TorchFunctionMode

from attacks.core.logits import average_member_logits
from attacks.models.autograd import compute_input_gradient
from attacks.models.classifier import Model
from attacks.models.cpu_kernels import are_operands_supported
from attacks.models.eager_mode import use_eager_mode
from attacks.models.validation import create_noise_images

_KERNEL_SIZE = 3
_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = _OUTPUT_TILE_SIZE + _KERNEL_SIZE - 1
# With fewer channels the tile transforms dominate the time, and with fewer tiles per image reading the weights does.
_MIN_CHANNEL_COUNT = 64
_MIN_TILE_COUNT = 16
# These have less rounding error than the usual 0, 1, -1, 2 and -2.
_INTERPOLATION_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
# Relative to the largest logit magnitude.
_LOGIT_TOLERANCE = 1e-4
# The test image is mostly black, so that a layer without a bias has outputs of exactly 0.
_BLACK_PIXEL_FRACTION = 0.97


def _create_vandermonde_matrix(column_count: int) -> Tensor:
    """Return the powers of the interpolation points, with a last row for the point at infinity."""
    rows = [[point**power for power in range(column_count)] for point in _INTERPOLATION_POINTS]
    return torch.tensor([*rows, [0] * (column_count - 1) + [1]], dtype=torch.float64, device="cpu")


_KERNEL_TRANSFORM = _create_vandermonde_matrix(_KERNEL_SIZE).float()
_INPUT_TRANSFORM = _create_vandermonde_matrix(_INPUT_TILE_SIZE).inverse().T.float().contiguous()
_OUTPUT_TRANSFORM = _create_vandermonde_matrix(_OUTPUT_TILE_SIZE).T.float().contiguous()


def enable_winograd(model: Model, module: nn.Module, image: Tensor) -> Model:
    """Return a function that calls `model` with Winograd's algorithm, or `model` if that is not faster or not equal.

    Args:
        model: A deterministic model inside `use_evaluation_mode`.
        module: The module whose layers `model` runs. Its weights must not change while the result is in use.
        image: Only its shape (1, ...), type and device are used.
    """
    weights: set[Tensor] = {weight for weight in module.parameters() if _is_wide_kernel(weight)}
    if not (weights and image.is_cpu and image.dtype == torch.float32):
        return model
    kernels: dict[Tensor, Tensor] = {}

    def call_model(images: Tensor) -> Any:
        with use_eager_mode(), _WinogradMode(weights, kernels):
            return model(images)

    try:
        with torch.enable_grad():
            image = torch.threshold(create_noise_images(image)[:1], _BLACK_PIXEL_FRACTION, 0).requires_grad_()
            expected_logits = average_member_logits(model(image.clone())).detach()
            logits = average_member_logits(call_model(image.clone()))
            compute_input_gradient(logits, image)
    except Exception:
        # The model uses a function transform or checkpointing. Any other error recurs in the attack.
        return model
    # A binarized or quantized model can depend on exact sums.
    error = (logits - expected_logits).abs().max()
    return call_model if kernels and error <= _LOGIT_TOLERANCE * expected_logits.abs().max() else model


def _is_wide_kernel(weight: Tensor) -> bool:
    return weight.shape[2:] == (_KERNEL_SIZE, _KERNEL_SIZE) and min(weight.shape[:2]) >= _MIN_CHANNEL_COUNT


def _count_tiles(pixel_count: int) -> int:
    return math.ceil(pixel_count / _OUTPUT_TILE_SIZE)


class _WinogradMode(TorchFunctionMode):
    """Replaces the convolutions with `weights`, and caches their transforms in `kernels`."""

    def __init__(self, weights: set[Tensor], kernels: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self._weights = weights
        self._kernels = kernels

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not (function is conv2d and len(args) == 7 and self._is_supported(*args)):
            return function(*args, **kwargs or {})
        features, weight, bias = args[:3]
        if weight not in self._kernels:
            self._kernels[weight] = _transform_kernel(weight)
        output = _WinogradConvolution.apply(features, self._kernels[weight])
        return output if bias is None else output.add_(bias[:, None, None])

    def _is_supported(self, features: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> bool:
        """The `options` are the stride, the padding, the dilation and the number of groups."""
        if weight not in self._weights or any(option not in (1, (1, 1), [1, 1]) for option in options):
            return False
        # A model that flattens with `view` has contiguous weights, and needs a contiguous output.
        if features.ndim != 4 or not weight.is_contiguous(memory_format=torch.channels_last):
            return False
        is_large = math.prod(map(_count_tiles, features.shape[2:])) >= _MIN_TILE_COUNT
        return is_large and features.requires_grad and are_operands_supported(features, weight, bias)


def _transform_kernel(weight: Tensor) -> Tensor:
    """Return one matrix per position in a tile, with shape (36, input_channel_count, output_channel_count)."""
    coefficients = weight.permute(2, 3, 1, 0).reshape(_KERNEL_SIZE**2, -1)
    kernel = torch.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM) @ coefficients
    return kernel.view(-1, weight.shape[1], weight.shape[0])


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Multiply both axes of contiguous `tiles` (6, 6, ...) by `matrix`."""
    rows = matrix @ tiles.view(_INPUT_TILE_SIZE, -1)
    return matrix @ rows.view(len(matrix), _INPUT_TILE_SIZE, -1)


def _convolve(features: Tensor, kernel: Tensor, input_transform: Tensor, output_transform: Tensor) -> Tensor:
    batch_size, channel_count, height, width = features.shape
    row_count, column_count = _count_tiles(height), _count_tiles(width)
    tiled_height, tiled_width = row_count * _OUTPUT_TILE_SIZE, column_count * _OUTPUT_TILE_SIZE
    tiles = pad(features.permute(0, 2, 3, 1), (0, 0, 1, tiled_width - width + 1, 1, tiled_height - height + 1))
    for dimension in (1, 2):
        tiles = tiles.unfold(dimension, _INPUT_TILE_SIZE, _OUTPUT_TILE_SIZE)
    tiles = _transform_tiles(input_transform, tiles.permute(4, 5, 0, 1, 2, 3).contiguous())
    tiles = _transform_tiles(output_transform, tiles.view(len(kernel), -1, channel_count) @ kernel)
    tiles = tiles.view(_OUTPUT_TILE_SIZE, _OUTPUT_TILE_SIZE, batch_size, row_count, column_count, -1)
    output = tiles.permute(2, 3, 0, 4, 1, 5).reshape(batch_size, tiled_height, tiled_width, -1)
    # The output of an autograd function must not be a view, because a model may modify it in place.
    return output[:, :height, :width].permute(0, 3, 1, 2).clone(memory_format=torch.channels_last)


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, kernel: Tensor) -> Any:
        context.kernel = kernel
        return _convolve(features, kernel, _INPUT_TRANSFORM, _OUTPUT_TRANSFORM)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        # Reversing each input and output tile is equivalent to reversing the kernel.
        return _convolve(gradient, context.kernel.mT, _INPUT_TRANSFORM.flip(1), _OUTPUT_TRANSFORM.flip(0)), None
