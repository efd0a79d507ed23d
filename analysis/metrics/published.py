"""Comparison of measured values with the values from a paper, which a config stores under `published`."""

import io
import json
from typing import Any

import numpy as np
import pandas as pd

from analysis.intervals import get_rate_columns
from analysis.metrics.attack_performance import cases
from analysis.metrics.attack_properties import get_distance_norm
from analysis.metrics.sources import get_model_metadata
from analysis.notation import is_same_number, parse_number
from analysis.results.cell_keys import CELL_KEYS, DERIVED_CELL_COLUMNS
from analysis.results.results import Results
from analysis.storage.errors import ResultsError
from analysis.storage.schema import DISTANCE_COLUMNS

_PERCENT_COLUMNS = ("success", "fooled")
MEASURE_COLUMNS = (*_PERCENT_COLUMNS, *DISTANCE_COLUMNS, "distance", "logit_size")
# These columns and the attacks' settings select the measured rows that a published row is compared with.
FILTER_COLUMNS = ("attack", "source", "size", "victim", "goal", "case")
LABEL_COLUMN = "label"


def beside_published(results: Results) -> pd.DataFrame:
    """Compare measured values with the published values in the first run's config.

    Args:
        results: The measured results.

    Returns:
        One row for each published row and matching measured row. The columns with the paper's values have the prefix
        `published_`. The frame is empty if the config has no `published` key.
    """
    _, published_table = read_published_results(results)
    if not len(published_table):
        return published_table
    measures = [name for name in published_table.columns if name in MEASURE_COLUMNS]
    measured_table = _create_measured_table(results, include_cases="case" in published_table)
    measured_rows = [row | json.loads(row["settings"]) for row in measured_table.to_dict("records")]
    tables = []
    for published_row in published_table.to_dict("records"):
        matches = measured_table[[_matches_measured_row(published_row, row) for row in measured_rows]]
        published_values = {_get_published_column(name): published_row[name] for name in measures}
        tables.append(matches.assign(published_as=published_row[LABEL_COLUMN], **published_values))

    columns = [*CELL_KEYS, *DERIVED_CELL_COLUMNS]
    columns += [*(name for name in ("victim", "case") if name in published_table), "counted", "published_as"]
    for name in measures:
        columns += get_rate_columns(name) if name in _PERCENT_COLUMNS else [name]
        columns.append(_get_published_column(name))
    return pd.concat(tables, ignore_index=True)[columns]


def parse_published_table(text: str) -> pd.DataFrame:
    """Parse the CSV `text`. The `MEASURE_COLUMNS` are numbers or NaN, and all others are possibly empty strings.

    Raises:
        ResultsError: `text` is not valid CSV, its header is invalid, or a measure is not numeric.
    """
    try:
        lines = pd.read_csv(io.StringIO(text), dtype=str, header=None, skipinitialspace=True, keep_default_na=False)
    except ValueError as error:
        raise ResultsError(f"table is not valid CSV: {error}".strip()) from None
    lines = lines.map(str.strip)
    header = lines.iloc[0].tolist()
    table = lines.iloc[1:].set_axis(header, axis=1).reset_index(drop=True)
    if table.columns.has_duplicates or LABEL_COLUMN not in table or not table.columns.isin(MEASURE_COLUMNS).any():
        raise ResultsError(
            f"the header of table must contain `{LABEL_COLUMN}` and at least one of {', '.join(MEASURE_COLUMNS)},"
            f" without duplicates, got {header}"
        )
    for name in table.columns.intersection(list(MEASURE_COLUMNS)):
        numbers = pd.to_numeric(table[name], errors="coerce")
        invalid_values = table[name][numbers.isna() & (table[name] != "")]
        if len(invalid_values):
            raise ResultsError(f"the table's {name} must be a number or empty, got {invalid_values.iloc[0]!r}")
        table[name] = numbers
    return table


def read_published_results(results: Results) -> tuple[str, pd.DataFrame]:
    """Return `published.paper` and the parsed `published.table` of the first run. Both are empty if it has none."""
    published = results.runs.manifests[0].config.get("published")
    if not published:
        return "", pd.DataFrame(columns=[LABEL_COLUMN])
    return published["paper"], parse_published_table(published["table"])


def filter_published_rows(published_table: pd.DataFrame, **values: Any) -> pd.DataFrame:
    """Return the rows of `published_table` in which each column named in `values` is empty or has that value."""
    for name in published_table.columns.intersection(list(values)):
        is_match = [not text or _matches_text(values[name], text) for text in published_table[name]]
        published_table = published_table.loc[is_match]
    return published_table


def _create_measured_table(results: Results, include_cases: bool) -> pd.DataFrame:
    """Return a row for each cell and victim, and optionally each case, with the column names of a published table."""
    table = results.rates().assign(case="")
    table = table.rename(columns={f"mean_{norm}": norm for norm in DISTANCE_COLUMNS})
    table["distance"] = [row[get_distance_norm(row["norm"])] for row in table.to_dict("records")]
    if include_cases and len(case_table := cases(results)):
        # The victim of a case is its source.
        new_names = {f"source_{name}": name for name in ("success", *get_rate_columns("success"))}
        case_table = case_table.rename(columns=new_names | {"mean_distance": "distance"})
        table = pd.concat([table, case_table.assign(victim=case_table["source"])], ignore_index=True)
    table["size"] = table["members"].map(len)
    logit_sizes = {name: metadata.logit_size for name, metadata in get_model_metadata(results).items()}
    table["logit_size"] = table["source"].map(lambda source: logit_sizes.get(source, np.nan))
    return table


def _matches_measured_row(published_row: dict[Any, Any], measured_row: dict[Any, Any]) -> bool:
    # A published row without a victim refers to the source, and one without a case to the ordinary rates.
    filters = {"victim": measured_row["source"], "case": ""}
    filters |= {
        name: text for name, text in published_row.items() if text and name not in (LABEL_COLUMN, *MEASURE_COLUMNS)
    }
    return all(name in measured_row and _matches_text(measured_row[name], text) for name, text in filters.items())


def _matches_text(value: Any, text: str) -> bool:
    """Compare `value` with a CSV field: numerically if both are numbers, otherwise as strings."""
    number = parse_number(text)
    measured_number = parse_number(value) if isinstance(value, str) else value
    if number is not None and isinstance(measured_number, int | float):
        return is_same_number(measured_number, number)
    return text == (json.dumps(value) if isinstance(value, bool) else value)


def _get_published_column(measure: str) -> str:
    return f"published_{measure}_percent" if measure in _PERCENT_COLUMNS else f"published_{measure}"
