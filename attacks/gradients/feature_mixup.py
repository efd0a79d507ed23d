"""Clean feature mixup, or CFM (Byun et al., 2023), with the features of a reference pool."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor, nn

from attacks.core.errors import InputError
from attacks.core.host_shortcuts import masked_update
from attacks.gradients.layer_calls import CallHandler, CallKey, Invocation, Trace, intercept_calls, run_with_gradient
from attacks.gradients.sampling import RowSampler

_MIXING_PROBABILITY = 0.1
_MAX_MIXING_RATIO = 0.75
# A convolution is mixed if its output has at most a quarter of the image's side length.
_MIN_AREA_REDUCTION = 16


def select_mixed_calls(trace: Trace, image_shape: tuple[int, ...]) -> list[CallKey]:
    """Return the linear layers and the low-resolution convolutions of `trace` whose first dimension is the batch.

    Raises:
        InputError: The model is randomized.
    """
    if trace.classifier.draws:
        raise InputError("cfm does not support a model with `draws`, which processes one image at a time")
    height, width = trace.classifier.size or image_shape[1:]
    max_pixel_count = height * width // _MIN_AREA_REDUCTION
    return [
        call.key
        for call in trace.calls
        if call.output_shape[0] == 1
        and (call.kind == "linear" or (call.kind == "convolution" and call.pixel_count <= max_pixel_count))
    ]


def create_mixing_handlers(
    trace: Trace, keys: list[CallKey], module: nn.Module, reference_images: Tensor
) -> dict[CallKey, CallHandler]:
    """Record the outputs of the calls `keys` for `reference_images`, and return handlers that mix them in.

    Args:
        trace: The trace of `module`, or of one of its members.
        keys: The result of `select_mixed_calls`.
        module: The attacked model.
        reference_images: Shape (reference_count, ...).
    """
    outputs = defaultdict(list)

    def record_output(key: CallKey, invocation: Invocation, _: RowSampler) -> Tensor:
        output: Tensor = invocation.run()
        outputs[key].append(output.detach().clone())
        return output

    unused_sampler = RowSampler(*torch.zeros(2, 1, dtype=torch.long))
    with intercept_calls(trace, {key: partial(record_output, key) for key in keys}, unused_sampler):
        for image in reference_images.split(1):
            run_with_gradient(module, image)
    return {key: partial(_mix_randomly, torch.cat(outputs.pop(key)), key[0] == "convolution") for key in keys}


def _mix_randomly(references: Tensor, has_channels_first: bool, invocation: Invocation, sampler: RowSampler) -> Tensor:
    channel_dimension = 1 if has_channels_first else -1
    is_mixed = sampler.sample_range(0, 1) < _MIXING_PROBABILITY
    reference_indices = sampler.sample_index(len(references))
    ratios = (sampler.sample_noise(references.shape[channel_dimension]) + 1) * (_MAX_MIXING_RATIO / 2)
    ratio_shape = [len(ratios)] + [1] * (references.ndim - 1)
    ratio_shape[channel_dimension] = -1
    ratios = (ratios * is_mixed[:, None]).view(ratio_shape)
    return _mix_features(invocation.run(), is_mixed, references, reference_indices, ratios)


@masked_update
def _mix_features(features: Tensor, _: Tensor, references: Tensor, reference_indices: Tensor, ratios: Tensor) -> Tensor:
    return features.lerp(references[reference_indices].to(features.dtype), ratios.to(features.dtype))
