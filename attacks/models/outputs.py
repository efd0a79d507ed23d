"""Finding the logits in a model's output."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from attacks.core.errors import InputError
from attacks.core.logits import EnsembleLogits
from attacks.models.autograd import find_graph_nodes

# The autograd nodes of layers with weights. A checkpointed segment hides the layers that it contains.
_LAYER_NODE_PATTERN = re.compile(r"Addmm|Mm|Bmm|Addmv|Mv|Convolution|Linear|Cdist|CheckpointFunction")
_LINEAR_NODE_PATTERN = re.compile(r"(Select|Slice|Squeeze|Unsqueeze|View|UnsafeView|Add|Sub|Clone|ToCopy)Backward")
# In a smaller image, the pixel count can equal the class count by coincidence.
_MIN_RECONSTRUCTION_SIZE = 64


def select_logits(output: Any, logits_key: str, batch_size: int) -> Any:
    """Return the part of `output` at the dotted `logits_key`, with shape (batch_size, width) if it has such a form.

    Raises:
        InputError: `output` has no tensor at a non-empty `logits_key`.
    """
    logits = output
    if logits_key:
        tensors = _list_tensors(output)
        if logits_key not in tensors:
            raise InputError(f"logits_key is {logits_key!r}, but the model returns {_describe_tensors(tensors)}")
        logits = tensors[logits_key]
    return _reshape_logits(logits, batch_size) if isinstance(logits, Tensor) else logits


def find_named_logits_key(output: Any) -> str | None:
    """Return the key of the logits if `output` is or names them, and otherwise None."""
    if isinstance(output, Tensor | EnsembleLogits):
        return ""
    return "logits" if isinstance(_get_children(output).get("logits"), Tensor) else None


def infer_logits_key(output: Any, images: Tensor) -> str:
    """Return the dotted key of the logits in `output`, or "" if it contains no candidate.

    Args:
        output: The model's output. With an autograd graph, features are recognized as the inputs of further layers.
        images: The model's input, with shape (batch_size, ...).

    Raises:
        InputError: Several tensors could be the logits.
    """
    if (named_key := find_named_logits_key(output)) is not None:
        return named_key
    tensors = _list_tensors(output)
    candidates = {key: _reshape_logits(tensor, len(images)) for key, tensor in tensors.items()}
    candidates = {
        key: tensor
        for key, tensor in candidates.items()
        if tensor.is_floating_point() and tensor.ndim == 2 and len(tensor) == len(images)
    }
    if not candidates:
        return next(iter(tensors), "")
    if len(candidates) > 1:
        candidates = _remove_other_outputs(candidates, images[0].numel())
    named_keys = [key for key in candidates if "logit" in key.lower() and "aux" not in key.lower()]
    if len(named_keys) == 1:
        return named_keys[0]
    first_key = next(iter(candidates))
    is_narrowest = candidates[first_key].shape[1] == min(tensor.shape[1] for tensor in candidates.values())
    # By convention, the main head of a model precedes its auxiliary heads and embeddings.
    if len(candidates) == 1 or (isinstance(output, tuple | list) and is_narrowest):
        return first_key
    raise InputError(
        f"the model returns {_describe_tensors(tensors)}, and several of them could be the logits. Set `logits_key` to"
        f" {' or '.join(candidates)}, in its config entry or in attacks.Classifier"
    )


def is_layer_output(values: Tensor) -> bool:
    """Return whether the autograd graph shows that no activation function follows the last layer of `values`."""
    node = values.grad_fn
    while node is not None and _LINEAR_NODE_PATTERN.match(node.name()):
        node = node.next_functions[0][0]
    return node is not None and bool(_LAYER_NODE_PATTERN.match(node.name()))


def _remove_other_outputs(candidates: dict[str, Tensor], pixel_count: int) -> dict[str, Tensor]:
    """Remove reconstructions, embeddings, features, and values computed from the logits. At least one remains."""
    candidates = {key: tensor for key, tensor in candidates.items() if not _has_unit_rows(tensor)} or candidates
    if pixel_count >= _MIN_RECONSTRUCTION_SIZE:
        candidates = {key: tensor for key, tensor in candidates.items() if tensor.shape[1] != pixel_count} or candidates
    layers = {
        key: {node for node in find_graph_nodes(tensor) if _LAYER_NODE_PATTERN.match(node.name())}
        for key, tensor in candidates.items()
    }
    remaining = dict(candidates)
    for key, tensor in reversed(candidates.items()):
        for other_key, other in remaining.items():
            is_feature = layers[key] < layers[other_key]
            is_statistic = (
                bool(layers[key]) and layers[key] == layers[other_key] and tensor.shape[1] < 2 <= len(other.T)
            )
            if other_key != key and (is_feature or is_statistic or _is_normalized_copy(tensor, other)):
                del remaining[key]
                break
    return remaining


def _has_unit_rows(values: Tensor) -> bool:
    return values.shape[1] > 1 and bool(((values.detach().float().norm(dim=1) - 1).abs() < 1e-5).all())


def _is_normalized_copy(values: Tensor, logits: Tensor) -> bool:
    if values.shape != logits.shape:
        return False
    logits = logits.detach().to(values)
    copies = (logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid())
    return any(torch.allclose(values, copy, atol=1e-6) for copy in copies)


def _reshape_logits(logits: Tensor, batch_size: int) -> Tensor:
    """Restore a dimension that `squeeze` removed, and remove those that a final convolution left."""
    if logits.ndim == 2 or not logits.numel():
        return logits
    if batch_size > 1 and logits.shape[:1] != (batch_size,):
        return logits
    row_shape = logits.shape[1:] if batch_size > 1 else logits.shape
    return logits.reshape(batch_size, -1) if sum(size > 1 for size in row_shape) <= 1 else logits


def _get_children(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): child for key, child in value.items()}
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or map(str, range(len(value)))
        return dict(zip(names, value, strict=True))
    if hasattr(value, "logits"):
        return getattr(value, "__dict__", {}) | {"logits": value.logits}
    return getattr(value, "__dict__", {}) if is_dataclass(value) or isinstance(value, SimpleNamespace) else {}


def _list_tensors(value: Any, prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors inside `value` by dotted key."""
    tensors: dict[str, Tensor] = {}
    for name, child in _get_children(value).items():
        tensors |= {prefix + name: child} if isinstance(child, Tensor) else _list_tensors(child, f"{prefix}{name}.")
    return tensors


def _describe_tensors(tensors: Mapping[str, Tensor]) -> str:
    descriptions = [f"{key} of shape {tuple(tensor.shape)}" for key, tensor in tensors.items()]
    return f"the items {', '.join(descriptions)}" if descriptions else "no tuple or mapping of tensors"
