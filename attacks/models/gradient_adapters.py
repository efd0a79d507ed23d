"""Input gradients for models on which `torch.autograd.grad` fails or is not finite."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from attacks.models.autograd import find_graph_nodes
from attacks.models.bpda import substitute_gradient

# At this distance from 0, the derivative of a square root equals its mean over the first 8-bit level.
_EDGE_DISTANCE = 1e-3


def has_reentrant_checkpoint(logits: Tensor) -> bool:
    """Return whether the graph of `logits` has a segment that supports only `backward`, and not `autograd.grad`."""
    return any(node.name() == "CheckpointFunctionBackward" for node in find_graph_nodes(logits))


@contextmanager
def use_non_reentrant_checkpoints() -> Iterator[None]:
    """Inside the block, `checkpoint(..., use_reentrant=True)` runs the form that `autograd.grad` supports."""

    def run_segment(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    # The class inherits `apply`, so deleting the attribute restores it.
    CheckpointFunction.apply = staticmethod(run_segment)
    try:
        yield
    finally:
        del CheckpointFunction.apply


def disable_recomputation() -> None:
    """Make the rest of the current checkpoint segment, if there is one, save its activations.

    A function mode that changes the forward pass must call this before each operation, because a checkpoint would
    recompute the segment without that mode.
    """
    autograd = torch._C._autograd
    hooks = autograd._top_saved_tensors_default_hooks(True)
    if hooks and getattr(hooks[0], "__module__", None) == CheckpointFunction.__module__:
        # The checkpoint removes the replacement at the end of its segment.
        autograd._pop_saved_tensors_default_hooks()
        autograd._push_saved_tensors_default_hooks(Tensor.detach, lambda tensor: tensor)


def attach_interior_gradient(exact_logits: Tensor, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Return `exact_logits` with the gradient of `model` at the nearest point that is strictly inside [0, 1]."""
    interior_images = substitute_gradient(images.clamp(_EDGE_DISTANCE, 1 - _EDGE_DISTANCE), images)
    return substitute_gradient(exact_logits, model(interior_images))
