"""Robustness along the `weights` or `args` axis of a model entry, such as the epochs of a training run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis.metrics.attack_performance import effort
from analysis.metrics.robustness_table import compute_robustness_table
from analysis.metrics.sources import get_model_metadata
from analysis.metrics.titles import create_attack_titles
from analysis.notation import format_budget
from analysis.results.results import Results

ACCURACY = "Accuracy"
SUCCESS_RATE = "Success rate on the source"
_POSITION_COLUMNS = ["series", "axis", "x", "source"]
_MEASUREMENT_COLUMNS = ["source", "quantity", "condition", "value", "low", "high"]


def compute_model_curves(results: Results) -> pd.DataFrame:
    """Describe the sources that are points on a numeric axis of a model entry, such as its epochs.

    Args:
        results: The results to aggregate.

    Returns:
        One row for each source, `quantity` and `condition`, with the `value` and, for a rate, its confidence bounds
        `low` and `high`. The quantities are the clean and robust accuracy, the mean distance of each minimum-norm
        attack, and the success rate of each targeted attack with a budget. `x` is the source's position on the `axis`,
        and sources that differ only in `x` have the same `series`. The table is empty if there is no such axis.
    """
    positions = pd.DataFrame(list(_iterate_positions(results)), columns=_POSITION_COLUMNS)
    records = [*_iterate_accuracies(results), *_iterate_attack_results(results)] if len(positions) else []
    table = positions.merge(pd.DataFrame(records, columns=_MEASUREMENT_COLUMNS))
    table = table.astype(dict.fromkeys(("x", "value", "low", "high"), float))
    return table.sort_values(["axis", "quantity", "series", "condition", "x"], ignore_index=True)


def _iterate_positions(results: Results) -> Iterator[tuple[str, str, float, str]]:
    source_names = set(results.tables.cells["source"])
    values_by_entry: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for name, metadata in get_model_metadata(results).items():
        if name in source_names and metadata.axis_values:
            values_by_entry[metadata.entry_name][name] = metadata.axis_values
    for entry_name, values_by_source in values_by_entry.items():
        table = pd.DataFrame.from_dict(values_by_source, orient="index")
        numeric_names = [name for name in table.select_dtypes("number") if table[name].nunique() > 1]
        if not numeric_names:
            continue
        # The weights are the last axis.
        axis = str(numeric_names[-1])
        for source, values in values_by_source.items():
            if axis in values:
                suffix = "".join(f" {name}={value}" for name, value in values.items() if name != axis)
                yield entry_name + suffix, axis, values[axis], source


def _iterate_accuracies(results: Results) -> Iterator[tuple[Any, ...]]:
    table = compute_robustness_table(results)
    for row in table.drop_duplicates("model").to_dict("records"):
        yield row["model"], ACCURACY, "clean", *_get_rate(row, "clean")
    for row in table.to_dict("records"):
        condition = f"robust at {format_budget(row['norm'], row['budget'])}"
        yield row["model"], ACCURACY, condition, *_get_rate(row, "worst_case")


def _iterate_attack_results(results: Results) -> Iterator[tuple[Any, ...]]:
    table = effort(results)
    for title, row in zip(create_attack_titles(table), table.to_dict("records"), strict=True):
        condition = title if row["goal"] == "untargeted" else f"{title}, goal {row['goal']}"
        if pd.isna(row["epsilon"]):
            quantity = f"Mean {row['distance_norm'].capitalize()} of the successes"
            yield row["source"], quantity, condition, row["mean_distance"], None, None
        elif row["goal"] != "untargeted":
            yield row["source"], SUCCESS_RATE, condition, *_get_rate(row, "source_success")


def _get_rate(row: dict[Any, Any], name: str) -> tuple[float, float, float]:
    return row[f"{name}_rate"], row[f"{name}_low"], row[f"{name}_high"]
