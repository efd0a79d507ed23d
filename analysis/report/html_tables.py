"""The content of the report's HTML tables."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.metrics.matrices import is_matrix
from analysis.tables import format_percentage, is_numeric_column, readable
from analysis.wide_tables import WHITE_BOX_MARK, create_wide_table

MAX_ROW_COUNT = 2000


@dataclass(frozen=True)
class Entry:
    """One table cell. `interval` is shown in small print, and `footnote` is the number of a footnote, or None."""

    text: str
    interval: str = ""
    is_white_box: bool = False
    footnote: int | None = None


@dataclass(frozen=True)
class HtmlTable:
    """The first `MAX_ROW_COUNT` of `row_count` rows. `is_numeric` has one element for each of `headings`."""

    headings: list[str]
    is_numeric: list[bool]
    rows: list[list[Entry]]
    row_count: int
    notes: list[str]
    footnotes: dict[str, int]


def create_html_table(frame: pd.DataFrame) -> HtmlTable:
    """Format the result of any analysis function."""
    return _create_matrix_table(frame) if is_matrix(frame) else _create_long_table(frame)


def _create_long_table(frame: pd.DataFrame) -> HtmlTable:
    table = readable(frame)
    values = table.head(MAX_ROW_COUNT).to_numpy()
    is_numeric = [is_numeric_column(column) for column in values.T.tolist()]

    def create_entry(text: str, is_number: bool) -> Entry:
        rate, separator, interval = text.partition(" [")
        return Entry(rate, f"[{interval}") if is_number and separator else Entry(text)

    rows = [list(map(create_entry, row, is_numeric)) for row in values]
    return HtmlTable(list(table.columns), is_numeric, rows, len(table), notes=[], footnotes={})


def _create_matrix_table(matrix: pd.DataFrame) -> HtmlTable:
    table = create_wide_table(matrix)
    footnotes = table.number_entry_notes()

    def create_entry(position: tuple[int, int]) -> Entry:
        is_white_box = bool(table.is_white_box[position])
        text = format_percentage(table.rates[position]) + (WHITE_BOX_MARK if is_white_box else "")
        bounds = table.lower_bounds[position], table.upper_bounds[position]
        interval = "" if np.isnan(bounds[0]) else f"[{', '.join(map(format_percentage, bounds))}]"
        return Entry(text, interval, is_white_box, footnotes.get(table.entry_notes[position]))

    rows = [
        [*map(Entry, labels), *(create_entry((row_index, index)) for index in range(len(table.headings)))]
        for row_index, labels in enumerate(table.labels.head(MAX_ROW_COUNT).to_numpy())
    ]
    is_numeric = [False] * table.labels.shape[1] + [True] * len(table.headings)
    headings = [*table.labels.columns, *table.headings]
    return HtmlTable(headings, is_numeric, rows, len(table.labels), table.notes, footnotes)
