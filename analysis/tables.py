"""Formatting of frames for display, CSV and LaTeX. User-defined names are escaped."""

from typing import Any

import numpy as np
import pandas as pd

from analysis.latex import escape_latex, format_tabular
from analysis.metrics.matrices import is_matrix
from analysis.metrics.short_names import shorten_model_names
from analysis.metrics.titles import create_attack_titles
from analysis.notation import format_number
from analysis.results.cell_keys import DERIVED_CELL_COLUMNS
from analysis.storage.schema import CELL_COLUMNS
from analysis.wide_tables import WHITE_BOX_MARK, WideTable, create_wide_table

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_BUDGET_COLUMNS = ("budget", "effective_budget", "epsilon", "effective_epsilon")


def readable(frame: pd.DataFrame) -> pd.DataFrame:
    """Format `frame` for display.

    Args:
        frame: The result of any analysis function.

    Returns:
        A frame of strings. The setting columns are merged into `attack`, which shows the non-default settings. Each
        rate and its confidence interval are merged into one column, in percent. An empty `note` column is omitted. A
        matrix has one column for each victim or budget, and its notes are in `attrs["notes"]`.
    """
    if is_matrix(frame):
        return _format_wide_table(create_wide_table(frame), footnote_template=" ({})")
    # These columns are named after attacks, whose names keep their underscores.
    headings = frame.attrs.get("headings", {})
    has_victim_columns = "victim" in frame.columns.names
    frame = _merge_setting_columns(_flatten_frame(frame))
    if "effective_budget" in frame and np.allclose(frame["effective_budget"], frame["budget"]):
        frame = frame.drop(columns="effective_budget")
    if "note" in frame and (frame["note"] == "").all():
        frame = frame.drop(columns="note")
    low_stems = [name.removesuffix("_low") for name in frame.columns if name.endswith("_low")]
    interval_stems = [stem for stem in low_stems if f"{stem}_high" in frame]
    columns = {}
    for name in frame.columns:
        stem, _, suffix = name.rpartition("_")
        is_merged = name in interval_stems or (stem in interval_stems and suffix in ("rate", "high"))
        if stem in interval_stems and suffix == "low":
            rates = frame[f"{stem}_rate" if f"{stem}_rate" in frame else stem]
            heading = headings.get(stem, stem.replace("_", " "))
            columns[f"{heading} %"] = list(map(_format_rate, rates, frame[name], frame[f"{stem}_high"]))
        elif not is_merged:
            format_value = _format_budget if name in _BUDGET_COLUMNS else _format_value
            columns[name if has_victim_columns else name.replace("_", " ")] = list(map(format_value, frame[name]))
    return pd.DataFrame(columns)


def to_csv(frame: pd.DataFrame, header: bool = True) -> str:
    """Return `frame` as CSV, at full precision.

    Lists are joined with `+`. A string that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    A matrix has its rates and means, then `white_box`, which lists each row's white-box victims, and `note`.

    Args:
        frame: The result of any analysis function.
        header: Include the line of column names.
    """
    frame = _create_numeric_frame(create_wide_table(frame)) if is_matrix(frame) else _flatten_frame(frame)
    # A victim may have the name of another column, so the columns are addressed by index.
    for column_index, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            frame.isetitem(column_index, frame.iloc[:, column_index].map(_escape_formula).to_numpy())
    return frame.rename(columns=_escape_formula).to_csv(index=False, header=header, lineterminator="\n")


def to_latex(frame: pd.DataFrame, short_names: bool = False) -> str:
    """Return `readable(frame)` as a LaTeX table that requires the `booktabs` package. Notes are printed below it.

    Args:
        frame: The result of any analysis function.
        short_names: Omit the parts of model names, such as `timm/`, that are not needed to distinguish them.
    """
    if short_names:
        frame = shorten_model_names(frame)
    if is_matrix(frame):
        wide_table = create_wide_table(frame)
        table = _format_wide_table(wide_table, footnote_template=None)
        entry_notes = np.column_stack([np.full(wide_table.labels.shape, ""), wide_table.entry_notes])
        return _format_latex(table, table.attrs["notes"], entry_notes)
    table = readable(frame)
    entry_notes = np.full(table.shape, "", object)
    if "note" in table:
        entry_notes = entry_notes[:, :-1]
        entry_notes[:, 0] = table.pop("note")
    return _format_latex(table, frame.attrs.get("notes", []), entry_notes)


def is_numeric_column(values: list[str]) -> bool:
    """Return whether `values`, a column of `readable`, contains only numbers, rates and placeholders."""
    return all(set(value) <= set("0123456789.,-+/e[]()* ") for value in values)


def format_percentage(rate: float) -> str:
    """Return `rate` in percent with one decimal, or `-` for NaN."""
    return "-" if pd.isna(rate) else f"{100 * rate:.1f}"


def _format_latex(table: pd.DataFrame, notes: list[str], entry_notes: np.ndarray) -> str:
    """`entry_notes` has the shape of `table`, and each distinct one becomes a numbered footnote."""
    footnotes = dict.fromkeys(filter(None, entry_notes.flat))
    marks = {note: rf"\textsuperscript{{{number}}}" for number, note in enumerate(footnotes, 1)}
    values = table.to_numpy()
    rows = [list(map(escape_latex, table.columns))]
    for row, row_notes in zip(values, entry_notes, strict=True):
        rows.append([escape_latex(value) + marks.get(note, "") for value, note in zip(row, row_notes, strict=True)])
    columns = values.T.tolist()
    alignments = "".join("r" if is_numeric_column(column) else "l" for column in columns)
    widths = [max(map(len, [heading, *column])) for heading, column in zip(table.columns, columns, strict=True)]
    latex_notes = [*map(escape_latex, notes), *(mark + escape_latex(note) for note, mark in marks.items())]
    return format_tabular(rows, alignments, latex_notes, sum(widths))


def _format_wide_table(table: WideTable, footnote_template: str | None) -> pd.DataFrame:
    """Return a frame of strings. Without `footnote_template`, the entry notes are neither marked nor listed."""
    entries = pd.DataFrame(table.rates).map(format_percentage).to_numpy(object, copy=True)
    entries[table.is_white_box] += WHITE_BOX_MARK
    notes = list(table.notes)
    if footnote_template is not None:
        for note, number in table.number_entry_notes().items():
            entries[table.entry_notes == note] += footnote_template.format(number)
            notes.append(f"{footnote_template.format(number).strip()} {note}")
    frame = pd.concat([table.labels, pd.DataFrame(entries, columns=table.headings)], axis=1)
    frame.attrs["notes"] = notes
    return frame


def _create_numeric_frame(table: WideTable) -> pd.DataFrame:
    headings = np.array(table.headings, object)
    annotations = {}
    if table.is_white_box.any():
        annotations["white_box"] = ["; ".join(headings[mask]) for mask in table.is_white_box]
    if table.number_entry_notes():
        annotations["note"] = [
            " ".join(f"{heading}: {note}" for heading, note in zip(headings, notes, strict=True) if note)
            for notes in table.entry_notes
        ]
    return pd.concat([table.labels, pd.DataFrame(table.rates, columns=headings), pd.DataFrame(annotations)], axis=1)


def _flatten_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert a named index to columns, and multi-level column names to strings."""
    frame = frame.reset_index(drop=not any(frame.index.names))
    names = [" ".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in frame.columns]
    return frame.set_axis(names, axis=1)


def _merge_setting_columns(frame: pd.DataFrame) -> pd.DataFrame:
    if {"attack", "settings", "seed", "levels"} <= set(frame):
        merged_columns = [name for name in CELL_COLUMNS if name in frame and name not in ("attack", "source", "goal")]
        frame = frame.assign(attack=create_attack_titles(frame)).drop(columns=merged_columns)
    # An attack's title includes the effective epsilon if it differs from the setting.
    return frame.drop(columns=list(DERIVED_CELL_COLUMNS), errors="ignore") if "attack" in frame else frame


def _format_value(value: Any) -> str:
    if isinstance(value, list | np.ndarray):
        return ", ".join(value)
    if pd.isna(value):
        return "-"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | float | np.number):
        return f"{value:,.0f}" if abs(float(value)) >= 1000 else f"{value:.4g}"
    return str(value)


def _format_budget(value: Any) -> str:
    return format_number(value, 4) if isinstance(value, float) and value < 1 else _format_value(value)


def _format_rate(rate: float, lower_bound: float, upper_bound: float) -> str:
    return "-" if pd.isna(rate) else f"{100 * rate:.1f} [{100 * lower_bound:.1f}, {100 * upper_bound:.1f}]"


def _escape_formula(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        value = "+".join(value)
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES) else value
