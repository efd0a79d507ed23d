"""Matrices of rates: frames whose columns have two levels, the quantity and the column of the printed table."""

import pandas as pd

from analysis.intervals import get_rate_columns


def create_matrix(
    table: pd.DataFrame, row_keys: list[str], column_key: str, outcome: str, *quantities: str
) -> pd.DataFrame:
    """Pivot `table`. The rows and columns are in order of first occurrence.

    Args:
        table: Has one row for each entry, with the columns named below and `counted`.
        row_keys: The columns that identify a row.
        column_key: The column that identifies a column.
        outcome: Its count and rate columns become the quantities `hits`, `rate`, `low` and `high`.
        *quantities: Other columns to include.
    """
    new_names = {"counted": "counted", outcome: "hits"}
    new_names |= zip(get_rate_columns(outcome), ("rate", "low", "high"), strict=True)
    entries = table[[*row_keys, column_key, *quantities, *new_names]].rename(columns=new_names)
    row_index = entries.set_index(row_keys).index.unique()
    matrices = {
        name: entries.pivot(index=row_keys, columns=column_key, values=name).reindex(
            index=row_index, columns=pd.Index(entries[column_key].unique(), name=column_key)
        )
        for name in (*quantities, *new_names.values())
    }
    return pd.concat(matrices, axis=1)


def is_matrix(frame: pd.DataFrame) -> bool:
    """Return whether `frame` is a result of `create_matrix`, or a selection of its rows or columns."""
    return frame.columns.nlevels == 2 and {"rate", "low", "high", "counted"} <= set(frame.columns.get_level_values(0))
