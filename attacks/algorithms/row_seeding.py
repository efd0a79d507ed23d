"""Per-row randomness for user attacks, so that a row's result does not depend on its shard or batch."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attacks.base import Attack
from attacks.core.random_state import preserve_random_state, seed_global_generators, serialize_random_state
from attacks.core.records import concatenate_records
from attacks.core.state import RowState
from attacks.models.oracle import Oracle
from attacks.runtime.solver import ProgressCallback

# For each sampling function: the function that allocates its output, if any, and the method that fills one row.
_SAMPLERS: dict[Any, tuple[Any, Any]] = {
    torch.rand: (torch.empty, Tensor.uniform_),
    torch.randn: (torch.empty, Tensor.normal_),
    torch.rand_like: (torch.empty_like, Tensor.uniform_),
    torch.randn_like: (torch.empty_like, Tensor.normal_),
    Tensor.uniform_: (None, Tensor.uniform_),
    Tensor.normal_: (None, Tensor.normal_),
}


class RowNoiseMode(TorchFunctionMode):
    """Samples torch noise that has the shape of the batch from one generator per row, which keeps an attack batched."""

    def __init__(self, seeds: Tensor, batch_shape: torch.Size) -> None:
        super().__init__()
        # The complement separates these streams from the global generators, which get the row's own seed.
        self._generators = [torch.Generator().manual_seed(seed ^ (2**56 - 1)) for seed in seeds.tolist()]
        self._batch_shape = batch_shape
        self.is_enabled = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_enabled or function not in _SAMPLERS or "generator" in kwargs:
            return function(*args, **kwargs)
        allocate_output, fill_row = _SAMPLERS[function]
        output = allocate_output(*args, **kwargs) if allocate_output else args[0]
        if output.shape != self._batch_shape:
            return function(*args, **kwargs)
        distribution_args, distribution_kwargs = ((), {}) if allocate_output else (args[1:], kwargs)
        noise = torch.empty(output.shape, dtype=output.dtype, device="cpu")
        for row, generator in zip(noise, self._generators, strict=True):
            fill_row(row, *distribution_args, **distribution_kwargs, generator=generator)
        with torch.no_grad():
            return output.copy_(noise)


class RowSeededAttack(Attack):
    """Runs one row at a time, with that row's seed, if the attack uses a global random generator."""

    @property
    def supports_reduced_precision(self) -> bool:
        # Gradients in 16 bits are scaled at the logits, which a loss on hooked features would bypass.
        return False

    def seed_generators(self, seed: int, device: torch.device) -> None:
        """Seed every generator that the attack may use."""
        seed_global_generators(seed, device)

    def uses_private_generator(self) -> bool:
        """Return whether the attack uses a generator whose state `run_rows` cannot observe."""
        return False

    def run_rows(
        self, rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
    ) -> RowState[Any]:
        device = rows.row_indices.device
        seeds = rows.inputs.seeds.tolist()
        with preserve_random_state(device):
            if not self.uses_private_generator():
                self.seed_generators(seeds[0], device)
                initial_random_state = serialize_random_state(device)
                finished_rows = super().run_rows(rows, oracle, batch_size, progress)
                if len(rows) == 1 or serialize_random_state(device) == initial_random_state:
                    return finished_rows
            single_rows = []
            for index, seed in enumerate(seeds):
                self.seed_generators(seed, device)
                single_rows.append(super().run_rows(rows[index : index + 1], oracle, 1, progress))
            return concatenate_records(single_rows)
