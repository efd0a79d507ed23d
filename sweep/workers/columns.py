"""Convert tensors to table columns."""

import pyarrow as pa
from torch import Tensor


def convert_to_column(values: Tensor, is_valid: Tensor | None = None) -> pa.Array:
    """Return `values` (row_count,) as an Arrow array that is null where the mask `is_valid` is False.

    By default, the finite values are valid.
    """
    if is_valid is None:
        is_valid = values.isfinite()
    return pa.array(values.cpu().numpy(), mask=~is_valid.cpu().numpy())
