"""Gradients with respect to a model's input."""

from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from attacks.core.errors import InputError
from attacks.models.timeout import call_with_timeout, get_last_timeout

MISSING_GRADIENT_HINT = (
    "For BPDA, declare the non-differentiable step as `preprocess` or a differentiable model as `surrogate`, in the"
    " model's config entry or in attacks.Classifier. Or use the attack `square`, which needs no gradient"
)


def create_missing_gradient_error(
    subject: str = "the model", cause: str = "check for no_grad, detach or an operation outside torch"
) -> InputError:
    """Return the error for a model, described by `subject`, that is not differentiable because of `cause`."""
    return InputError(
        f"{subject} has no gradient with respect to its input, and the attack needs one ({cause})."
        f" {MISSING_GRADIENT_HINT}"
    )


def compute_input_gradient(values: Tensor, images: Tensor, retain_graph: bool = False) -> Tensor:
    """Return the gradient of each row of `values` with respect to its row of `images`, with the shape of `images`.

    Raises:
        InputError: `values` is not differentiable with respect to `images`.
    """
    if not values.requires_grad:
        raise create_missing_gradient_error()
    differentiate = partial(torch.autograd.grad, values.sum(), images, allow_unused=True, retain_graph=retain_graph)
    try:
        (gradient,) = call_with_timeout(differentiate, "the model's backward pass", get_last_timeout())
    except RuntimeError as error:
        # A torch operation without a derivative raises the base type, and an `autograd.Function` the subtype.
        if isinstance(error, NotImplementedError) or "is not implemented" in str(error):
            raise create_missing_gradient_error(cause=str(error).rstrip(".")) from error
        raise
    if gradient is None:
        raise create_missing_gradient_error()
    return gradient


def find_graph_nodes(values: Tensor) -> set[Node]:
    """Return the autograd nodes from which `values` was computed."""
    nodes: set[Node] = set()
    pending_nodes = [values.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending_nodes += [parent for parent, _ in node.next_functions]
    return nodes
