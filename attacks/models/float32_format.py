"""Selecting the format in which torch computes float32 convolutions and matrix products."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch


@contextmanager
def use_float32_format(cuda_format: Literal["ieee", "tf32"]) -> Iterator[None]:
    """Use `cuda_format` on CUDA and IEEE float32 on the CPU, in forward and backward passes. Restore both on exit.

    torch has an older and a newer set of flags, and reading an older flag raises an error unless the two sets agree.
    Models and torch.compile read the older ones, so both sets are written.
    """
    backends: Any = torch.backends
    cuda_operations = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    cpu_operations = (backends.mkldnn.matmul, backends.mkldnn.conv)
    # If the caller has set only the newer flags, the older ones are unreadable and still have these defaults.
    matmul_precision = "highest"
    allows_cudnn_tf32 = True
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        allows_cudnn_tf32 = backends.cudnn.allow_tf32

    with ExitStack() as stack:
        # Writing an older flag overwrites the newer ones, so those are restored last.
        for operation in (*cuda_operations, *cpu_operations):
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        stack.callback(torch.set_float32_matmul_precision, matmul_precision)
        stack.callback(setattr, backends.cudnn, "allow_tf32", allows_cudnn_tf32)
        torch.set_float32_matmul_precision("high" if cuda_format == "tf32" else "highest")
        backends.cudnn.allow_tf32 = cuda_format == "tf32"
        for operation in cuda_operations:
            operation.fp32_precision = cuda_format
        for operation in cpu_operations:
            operation.fp32_precision = "ieee"
        yield
