"""Skipping work based on tensor values. This is free on a CPU, but would synchronize with an accelerator.

No shortcut changes a result, and all are disabled on accelerators and under torch.compile.
"""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate

import torch
from torch import Tensor

_HOST_DEVICE_TYPES = ("cpu",)


def is_host_tensor(tensor: Tensor) -> bool:
    """Return whether reading `tensor` causes neither a device synchronization nor a graph break."""
    return not torch.compiler.is_compiling() and tensor.device.type in _HOST_DEVICE_TYPES


def masked_update[Value, **Arguments](
    update: Callable[Concatenate[Value, Tensor, Arguments], Value],
) -> Callable[Concatenate[Value, Tensor, Arguments], Value]:
    """Declare that `update(value, row_mask, ...)` affects only the rows in `row_mask`, so an empty mask can skip it."""

    @wraps(update)
    def update_if_needed(value: Value, row_mask: Tensor, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        if is_host_tensor(row_mask) and not row_mask.any():
            return value
        return update(value, row_mask, *args, **kwargs)

    return update_if_needed


def estimate_max_true_count(mask: Tensor) -> int:
    """Return an upper bound on the number of True values in any row of `mask` (batch_size, column_count)."""
    return int(mask.sum(1).max()) if is_host_tensor(mask) else mask.shape[1]
