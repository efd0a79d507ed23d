"""The batch sizes that a module from torch.export accepts."""

import sys
from typing import Any

from torch import fx, nn

# The attribute in which a copy of an exported module, which has no graph, keeps its limits.
BATCH_SIZE_LIMITS_ATTRIBUTE = "exported_batch_size_limits"


def is_exported_module(value: Any) -> bool:
    """Return whether `value` is the result of `ExportedProgram.module()`."""
    return isinstance(value, fx.GraphModule) and hasattr(value, "range_constraints")


def find_batch_size_limits(model: Any) -> tuple[int, int] | None:
    """Return the minimum and maximum batch size of the first exported module in `model`, or None if it has no limit."""
    for module in model.modules() if isinstance(model, nn.Module) else []:
        limits = _read_limits(module) if is_exported_module(module) else vars(module).get(BATCH_SIZE_LIMITS_ATTRIBUTE)
        if limits:
            return limits
    return None


def _read_limits(module: Any) -> tuple[int, int] | None:
    input_node = next(node for node in module.graph.nodes if node.op == "placeholder")
    batch_size = input_node.meta["val"].shape[0]
    if isinstance(batch_size, int):
        return batch_size, batch_size
    bounds = module.range_constraints[batch_size.node.expr]
    # torch.export reports a lower bound of 2 for a dimension that also accepts 1.
    minimum = int(bounds.lower) if bounds.lower > 2 else 1
    maximum = int(min(bounds.upper, sys.maxsize))
    return None if (minimum, maximum) == (1, sys.maxsize) else (minimum, maximum)
