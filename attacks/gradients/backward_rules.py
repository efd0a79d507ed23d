"""Rules that change the backward pass of a model, and leave its logits unchanged.

Each rule maps a trace to the handlers of the calls that it changes. No handlers means that it does not fit the model.
"""

import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad
from torch.nn.modules.utils import _pair

from attacks.gradients.layer_calls import CallHandler, CallKey, Invocation, LayerCall, Trace
from attacks.gradients.sampling import RowSampler

Handlers = dict[CallKey, CallHandler]

_POOLING_INVERSE_TEMPERATURE = 10
# Lower exponents would produce denormal numbers, which are slow.
_MIN_EXPONENT = -30


class _SiLUDerivative(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, invocation: Invocation, input_scale: float) -> Any:
        context.save_for_backward(features * input_scale)
        output = invocation.run(features)
        if output is features:
            context.mark_dirty(features)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.silu_backward(gradient, *context.saved_tensors), None, None


def _apply_silu_derivative(invocation: Invocation, _: RowSampler, input_scale: float = 1) -> Any:
    return _SiLUDerivative.apply(invocation.args[0], invocation, input_scale)


class _SoftmaxPoolingDerivative(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, invocation: Invocation) -> Any:
        options = dict(zip(("kernel_size", "stride", "padding", "dilation"), invocation.args[1:], strict=False))
        options |= invocation.kwargs
        context.kernel_size = _pair(options["kernel_size"])
        context.stride = _pair(options.get("stride") or options["kernel_size"])
        context.padding = _pair(options.get("padding", 0))
        context.dilation = _pair(options.get("dilation", 1))
        context.save_for_backward(features)
        return invocation.run(features)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (features,) = context.saved_tensors
        height, width = features.shape[-2:]
        row_count, column_count = gradient.shape[-2:]
        top, left = context.padding
        row_stride, column_stride = context.stride
        # The authors pad with zeros. The additional stride contains the last window of `ceil_mode`.
        padded = pad(features, (left, left + column_stride, top, top + row_stride)).mul_(_POOLING_INVERSE_TEMPERATURE)
        maxima = max_pool2d(padded, context.kernel_size, context.stride, 0, context.dilation)
        maxima = maxima[..., :row_count, :column_count]

        def select_offset(values: Tensor, row: int, column: int) -> Tensor:
            first_row, first_column = row * context.dilation[0], column * context.dilation[1]
            return values[..., first_row::row_stride, first_column::column_stride][..., :row_count, :column_count]

        offsets = list(itertools.product(*map(range, context.kernel_size)))
        weights = [(select_offset(padded, *offset) - maxima).clamp_(min=_MIN_EXPONENT).exp_() for offset in offsets]
        gradient = gradient / sum(weights)
        input_gradient = torch.zeros_like(padded)
        for offset, weight in zip(offsets, weights, strict=True):
            select_offset(input_gradient, *offset).addcmul_(weight, gradient)
        return input_gradient[..., top : top + height, left : left + width], None


def _apply_softmax_pooling_derivative(invocation: Invocation, _: RowSampler) -> Any:
    return _SoftmaxPoolingDerivative.apply(invocation.args[0], invocation)


def _select_last_stages(calls: list[LayerCall], stage_count: int) -> list[LayerCall]:
    """Return the calls from the first ReLU at one of the lowest resolutions. Without feature maps, the later half."""
    pixel_counts = sorted({call.pixel_count for call in calls if call.kind == "relu"} - {1})
    if not pixel_counts:
        return calls[len(calls) // 2 :]
    is_late = [call.kind == "relu" and call.pixel_count in pixel_counts[:stage_count] for call in calls]
    return calls[is_late.index(True) :]


def smooth_late_relus(trace: Trace, stage_count: int = 2, input_scale: float = 1) -> Handlers:
    """Give the ReLUs of the last `stage_count` stages the derivative of SiLU at `input_scale` times their input."""
    handler = partial(_apply_silu_derivative, input_scale=input_scale)
    return {call.key: handler for call in _select_last_stages(trace.calls, stage_count) if call.kind == "relu"}


def smooth_max_pooling(trace: Trace) -> Handlers:
    """Distribute the gradient of each max pooling window by a softmax of its inputs."""
    return {call.key: _apply_softmax_pooling_derivative for call in trace.calls if call.kind == "max_pool"}


def smooth_resnet(trace: Trace) -> Handlers:
    """BPA (Wang et al., 2023): smooth max pooling, and the ReLUs after the first block of the last two stages."""
    calls = _select_last_stages(trace.calls, stage_count=2)
    block_ends = [
        index for index, call in enumerate(calls) if call.kind == "addition" and call.branch_index is not None
    ]
    if not block_ends:
        return {}
    # The call after the addition is the last ReLU of the first block.
    handlers: Handlers = {
        call.key: _apply_silu_derivative for call in calls[block_ends[0] + 2 :] if call.kind == "relu"
    }
    return handlers | smooth_max_pooling(trace) if handlers else {}


def _scale_branch_gradient(branch_index: int, factor: float, invocation: Invocation, _: RowSampler) -> Any:
    branch = invocation.get_operands()[branch_index]
    branch.register_hook(lambda gradient: gradient * factor)
    return invocation.run()


def scale_residual_branches(trace: Trace, factor: float) -> Handlers:
    """SGM (Wu et al., 2020): multiply the gradient through residual and dense branches by `factor`.

    As in the authors' code, the first residual block of each stage is unchanged.
    """
    handlers: Handlers = {}
    previous_size = None
    for call in trace.calls:
        if call.branch_index is None:
            continue
        if call.kind == "concatenation" or math.prod(call.output_shape) == previous_size:
            handlers[call.key] = partial(_scale_branch_gradient, call.branch_index, factor)
        previous_size = math.prod(call.output_shape)
    return handlers


def _detach_queries_and_keys(invocation: Invocation, _: RowSampler) -> Any:
    return invocation.run(*(operand.detach() for operand in invocation.args[:2]))


def _detach_output(invocation: Invocation, _: RowSampler) -> Any:
    return invocation.run().detach()


def skip_attention_weights(trace: Trace) -> Handlers:
    """PNA (Wei et al., 2022): treat attention weights as constants, so the gradient passes only through the values."""
    handlers: Handlers = {}
    for call in trace.calls:
        shape = call.output_shape
        if call.kind == "attention":
            handlers[call.key] = _detach_queries_and_keys
        elif call.kind == "softmax" and len(shape) == 4 and shape[2] == shape[3] > 1:
            handlers[call.key] = _detach_output
    return handlers
