"""Faster CPU kernels for two operations. They equal torch's kernels up to the summation order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, fold, linear
from torch.overrides import TorchFunctionMode

from attacks.core.logits import average_member_logits
from attacks.models.autograd import compute_input_gradient
from attacks.models.classifier import Model

# Below these multiplication counts, the Python dispatch costs more than the kernel saves.
_MIN_LINEAR_OPERATION_COUNT = 2**23
_MIN_CONVOLUTION_OPERATION_COUNT = 2**20
_MIN_LINEAR_WEIGHT_COUNT = 2**19
_MIN_STEM_CHANNEL_COUNT = 16


def enable_cpu_kernels(model: Model, images: Tensor) -> Model:
    """Return a function that calls `model` with the faster kernels, or `model` if it cannot benefit from them.

    Args:
        model: A model inside `use_evaluation_mode`.
        images: Shape (batch_size, ...). The first is used to test the kernels.
    """
    layers = list(model.modules()) if isinstance(model, nn.Module) else []
    if not (images.is_cpu and images.dtype == torch.float32 and any(map(_has_faster_kernel, layers))):
        return model
    try:
        with torch.enable_grad():
            image = images[:1].clone().requires_grad_()
            with _KernelOverrideMode(ignores_size=True):
                output = model(image.clone())
            compute_input_gradient(average_member_logits(output), image)
    except Exception:
        # This torch build lacks oneDNN, or the model uses a function transform. Any other error recurs in the attack.
        return model

    def call_model(batch: Tensor) -> Any:
        with _KernelOverrideMode():
            return model(batch)

    return call_model


def _has_faster_kernel(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Linear):
        return layer.in_features * layer.out_features >= _MIN_LINEAR_WEIGHT_COUNT
    return isinstance(layer, nn.Conv2d) and _is_input_convolution(layer.in_channels, layer.out_channels, layer.stride)


def _is_input_convolution(input_channel_count: int, output_channel_count: int, stride: Any) -> bool:
    """Return whether a convolution has one input channel, or is the strided first layer of a model of RGB images."""
    is_stem = stride not in (1, (1, 1), [1, 1]) and output_channel_count >= _MIN_STEM_CHANNEL_COUNT
    return input_channel_count == 1 or (input_channel_count == 3 and is_stem)


class _KernelOverrideMode(TorchFunctionMode):
    def __init__(self, ignores_size: bool = False) -> None:
        super().__init__()
        self._ignores_size = ignores_size

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is linear and len(args) == 3 and are_operands_supported(*args):
            features, weight, _ = args
            is_large = weight.ndim == 2 and features.numel() * len(weight) >= _MIN_LINEAR_OPERATION_COUNT
            if is_large or (weight.ndim == 2 and self._ignores_size):
                return _OneDnnLinear.apply(*args)
        elif function is conv2d and len(args) == 7 and are_operands_supported(*args[:3]):
            images, weight, _, stride, padding, _, group_count = args
            is_supported = images.ndim == 4 and group_count == 1 and not isinstance(padding, str)
            is_supported = is_supported and _is_input_convolution(images.shape[1], len(weight), stride)
            is_large = images.numel() * weight.numel() >= _MIN_CONVOLUTION_OPERATION_COUNT
            if is_supported and images.requires_grad and (is_large or self._ignores_size):
                return _InputConvolution.apply(*args[:6])
        return function(*args, **kwargs or {})


def are_operands_supported(features: Tensor, *optional_parameters: Tensor | None) -> bool:
    """Return whether all operands are ordinary float32 tensors, and no parameter needs a gradient."""
    parameters = [parameter for parameter in optional_parameters if parameter is not None]
    if torch.is_autocast_enabled("cpu") or any(parameter.requires_grad for parameter in parameters):
        return False
    operands = [features, *parameters]
    return all(is_dense_tensor(operand) and operand.dtype == torch.float32 for operand in operands)


def is_dense_tensor(tensor: Tensor) -> bool:
    """Return whether oneDNN can read `tensor`: it is not sparse, and has no subclass that overrides its operations."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def apply_linear(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `linear(features, weight, bias)` from the kernel that is faster at this size. Operands must be float32."""
    if features.numel() * len(weight) < _MIN_LINEAR_OPERATION_COUNT:
        return linear(features, weight, bias)
    output: Tensor = _OneDnnLinear.apply(features, weight, bias)
    return output


class _OneDnnLinear(torch.autograd.Function):
    """A linear layer through oneDNN, which is more than twice as fast as MKL on AMD processors."""

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        context.weight = weight
        bias = None if bias is None else bias.contiguous()
        # oneDNN supports only row-major and column-major strides.
        weight = weight if weight.t().is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(features, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _OneDnnLinear.apply(gradient, context.weight.t(), None), None, None


class _InputConvolution(torch.autograd.Function):
    """oneDNN processes blocks of 16 channels, so its gradient for 1 or 3 input channels is mostly padding."""

    @staticmethod
    def forward(
        context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any
    ) -> Any:
        context.weight = weight
        context.fold_arguments = (images.shape[2:], weight.shape[2:], dilation, padding, stride)
        return conv2d(images, weight, bias, stride, padding, dilation)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        patch_gradients = context.weight.flatten(1).t() @ gradient.flatten(2)
        return fold(patch_gradients, *context.fold_arguments), None, None, None, None, None
