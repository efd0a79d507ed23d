"""Running a compiled model without torch.compile."""

import sys
from contextlib import AbstractContextManager, nullcontext

import torch


def use_eager_mode() -> AbstractContextManager[None]:
    """Return a context in which compiled models run eagerly, since a hook or a function mode would recompile them."""
    # Setting the stance imports the compiler, which takes seconds. Without that import, no model is compiled.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
