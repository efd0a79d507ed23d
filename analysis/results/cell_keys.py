"""Grouping and sorting of tables by the columns that identify a cell."""

import numpy as np
import pandas as pd

from analysis.results.natural_order import rank_model_names
from analysis.storage.schema import CELL_COLUMNS

# In sort order.
CELL_KEYS = [name for name in CELL_COLUMNS if name not in ("cell_id", "members")]
# The columns of a cell that are computed when the results are loaded.
DERIVED_CELL_COLUMNS = ("effective_epsilon", "unbounded", "non_default_settings")


def group_cells(cells: pd.DataFrame, *ignored_keys: str) -> np.ndarray:
    """Return a group identifier for each row of `cells`, equal for rows that differ only in `ignored_keys`."""
    keys = [name for name in CELL_KEYS if name not in ignored_keys]
    return cells.groupby(keys, dropna=False, sort=False).ngroup().to_numpy()


def sort_by_cell(table: pd.DataFrame, *secondary_keys: str) -> pd.DataFrame:
    """Return `table` sorted by those of the `CELL_KEYS` and `secondary_keys` that it has, with a new index."""
    keys = [name for name in (*CELL_KEYS, *secondary_keys) if name in table]
    return table.sort_values(keys, key=rank_model_names, ignore_index=True)
