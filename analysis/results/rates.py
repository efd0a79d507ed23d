"""Success rates for each cell and victim."""

import numpy as np
import pandas as pd

from analysis.intervals import GroupedStatistics, get_rate_columns
from analysis.results.cell_keys import group_cells, sort_by_cell
from analysis.results.joined_tables import JoinedTables
from analysis.storage.schema import DISTANCE_COLUMNS

OUTCOME_NAMES = {"success": "Success rate", "hit_target": "Target hit rate", "fooled": "Misclassification rate"}
OUTCOMES = tuple(OUTCOME_NAMES)


def compute_rates(tables: JoinedTables, pool_seeds: bool = False) -> pd.DataFrame:
    """Return one row for each cell and victim, with the columns defined in docs/results.md.

    Args:
        tables: The rows to aggregate.
        pool_seeds: Combine the cells that differ only in `seed` into one row.
    """
    cell_group_ids = group_cells(tables.cells, "seed") if pool_seeds else np.arange(len(tables.cells))
    _, first_cell_indices = np.unique(cell_group_ids, return_index=True)
    groups = tables.cells.take(first_cell_indices).reset_index(drop=True)
    if pool_seeds:
        groups = groups.assign(seed="pooled", seeds=np.bincount(cell_group_ids))
    margin_scale = _compute_clean_margin_scale(tables.examples, cell_group_ids)
    groups = groups.assign(relative_kappa=groups["kappa"] / margin_scale.reindex(groups.index))

    table = pd.concat(
        groups.assign(victim=victim, **_compute_victim_columns(tables, victim, cell_group_ids, groups))
        for victim in tables.verdicts_by_victim
    )
    has_verdicts = table.pop("verdict_count") > 0
    return sort_by_cell(table[has_verdicts], "victim")


def _compute_clean_margin_scale(examples: pd.DataFrame, cell_group_ids: np.ndarray) -> pd.Series:
    """Return each group's median absolute clean margin, over the rows whose clean image does not meet the goal."""
    is_negative = examples["clean_margin"].to_numpy() < 0
    group_ids = cell_group_ids[examples["cell_index"].to_numpy()[is_negative]]
    return -examples["clean_margin"][is_negative].groupby(group_ids).median()


def _compute_victim_columns(
    tables: JoinedTables, victim: str, cell_group_ids: np.ndarray, groups: pd.DataFrame
) -> dict[str, np.ndarray]:
    verdicts = tables.join_verdicts(victim, "skipped")
    group_ids = cell_group_ids[verdicts["cell_index"].to_numpy()]
    is_counted = verdicts["counted"].to_numpy()
    example_indices = verdicts["example_index"].to_numpy()[is_counted]

    def get_counted_values(example_column: str) -> np.ndarray:
        values: np.ndarray = tables.examples[example_column].to_numpy()[example_indices]
        return values

    def count_verdicts(mask: pd.Series) -> np.ndarray:
        return np.bincount(group_ids[mask.to_numpy()], minlength=len(groups))

    statistics = GroupedStatistics(group_ids[is_counted], get_counted_values("index"), len(groups))
    columns = {
        "verdict_count": np.bincount(group_ids, minlength=len(groups)),
        "white_box": count_verdicts(verdicts["white_box"]) > 0,
        "counted": statistics.row_counts,
        "images": statistics.image_counts,
        "misclassified": count_verdicts(~(verdicts["counted"] | verdicts["skipped"] | verdicts["error"])),
        "skipped": count_verdicts(verdicts["skipped"]),
        "errors": count_verdicts(verdicts["error"]),
        "vanished": statistics.count_rows(get_counted_values("gradient_vanished")),
    }
    outcomes = {name: verdicts[name].to_numpy()[is_counted] for name in OUTCOMES}
    outcomes["source_success"] = get_counted_values("source_success")
    for name, values in outcomes.items():
        columns |= statistics.compute_rate(name, values)
    for name in get_rate_columns("hit_target"):
        columns[name][groups["goal"] == "untargeted"] = np.nan
    for name in DISTANCE_COLUMNS:
        columns[f"mean_{name}"] = statistics.compute_mean(get_counted_values(name), outcomes["success"])
    for name in ("forward_passes", "backward_passes"):
        columns[f"mean_{name}"] = statistics.compute_mean(get_counted_values(name))
    return columns
