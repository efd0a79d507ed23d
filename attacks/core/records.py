"""Immutable records of tensors whose first dimension is the row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from attacks.core.host_shortcuts import is_host_tensor


@dataclass(frozen=True)
class TensorRecord:
    """A frozen dataclass of per-row tensors and nested records. Any other field is shared by all rows.

    Indexing selects rows in every tensor, which lets rows leave and enter a batch. Use `dataclasses.replace` to
    update a record: mypy checks its field names, and torch.compile traces it.
    """

    def map_tensors(self, function: Callable[..., Tensor], *other_records: Self) -> Self:
        """Return a record of `function(tensor, *corresponding tensors of other_records)` for each tensor."""
        values = dict(vars(self))
        for name, value in values.items():
            other_values = [getattr(record, name) for record in other_records]
            if isinstance(value, Tensor):
                values[name] = function(value, *other_values)
            elif isinstance(value, TensorRecord):
                values[name] = value.map_tensors(function, *other_values)
        return type(self)(**values)

    def get_tensors(self) -> list[Tensor]:
        """Return every tensor, including those of nested records, in field order."""
        tensors = []
        for value in vars(self).values():
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, TensorRecord):
                tensors.extend(value.get_tensors())
        return tensors

    def clone(self) -> Self:
        """Return a copy that shares no memory with this record."""
        return self.map_tensors(Tensor.clone)

    def __getitem__(self, selection: Tensor | slice) -> Self:
        if isinstance(selection, Tensor) and selection.dtype == torch.bool:
            # Indexing by a mask would synchronize with the device once per tensor.
            selection = selection.nonzero()[:, 0]
        return self.map_tensors(lambda tensor: tensor[selection])


def concatenate_records[Record: TensorRecord](records: Sequence[Record]) -> Record:
    """Return one record with the rows of all `records`, which must have the same type."""
    return records[0].map_tensors(lambda *tensors: torch.cat(tensors), *records[1:])


def select_by_row(row_mask: Tensor, selected: Tensor, other: Tensor) -> Tensor:
    """Return `selected` where `row_mask` (batch_size,) is True, else `other`. Both have the same shape."""
    if not is_host_tensor(row_mask):
        return torch.where(row_mask[:, None], selected, other)
    # On a CPU, copying rows is several times faster than `where`.
    row_indices = row_mask.nonzero()[:, 0]
    if row_indices.shape[0] == 0:
        return other
    if row_indices.shape == row_mask.shape:
        return selected
    return other.index_copy(0, row_indices, selected.index_select(0, row_indices))


def are_records_close(actual: TensorRecord, expected: TensorRecord) -> bool:
    """Return whether nearly all values agree. Another summation order can move a few values across a threshold."""
    close_fractions = []
    for actual_tensor, expected_tensor in zip(actual.get_tensors(), expected.get_tensors(), strict=True):
        if actual_tensor.shape != expected_tensor.shape or actual_tensor.dtype != expected_tensor.dtype:
            return False
        is_close = actual_tensor == expected_tensor
        if actual_tensor.is_floating_point():
            is_close = torch.isclose(actual_tensor, expected_tensor, rtol=1e-2, atol=1e-5, equal_nan=True)
        close_fractions.append(is_close.float().mean().nan_to_num(1.0))
    return bool(torch.stack(close_fractions).min() > 0.9)
