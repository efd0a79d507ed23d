"""Paired comparison of cells on the images that they share."""

from typing import Any

import pandas as pd

from analysis.intervals import GroupedStatistics
from analysis.metrics.validation import check_outcome
from analysis.results.joined_tables import JoinedTables
from analysis.results.results import Results
from analysis.storage.errors import ResultsError
from analysis.storage.schema import DISTANCE_COLUMNS

SIDES = ("first", "second")


def compare(
    results: Results, first: str | dict[str, Any], second: str | dict[str, Any], outcome: str = "success"
) -> pd.DataFrame:
    """Compare two cells on the rows that are counted in both.

    Args:
        results: The results that contain the cells.
        first: A `cell_id`, or arguments of `Results.where` that select one cell.
        second: The other cell, in the same form.
        outcome: `success`, `hit_target` or `fooled`.

    Returns:
        One row for each victim, with both rates, their `difference` (first minus second) and its interval, and the
        mean distances over the rows on which `both` cells succeed.

    Raises:
        ResultsError: An argument does not select exactly one cell, or the cells cannot be paired on `outcome`.
    """
    check_outcome(outcome)
    cell_indices = [_find_cell_index(results, selector) for selector in (first, second)]
    first_goal, second_goal = results.tables.cells["goal"].iloc[cell_indices]
    check_goals(first_goal, second_goal, outcome)
    pairs = pd.DataFrame([cell_indices], columns=["first_cell_index", "second_cell_index"]).assign(pair_index=0)
    tables = []
    for victim in results.victims:
        rows = pair_verdicts(results.tables, victim, pairs, *DISTANCE_COLUMNS)
        if len(rows):
            tables.append(pd.DataFrame({"victim": victim, **compute_paired_columns(rows, outcome, pair_count=1)}))
    if not tables:
        raise ResultsError("the two cells have no counted image in common")
    return pd.concat(tables, ignore_index=True)


def pair_verdicts(tables: JoinedTables, victim: str, pairs: pd.DataFrame, *example_columns: str) -> pd.DataFrame:
    """Join the counted verdicts of the two cells of each pair by image.

    Args:
        tables: The rows to join.
        victim: The victim whose verdicts are joined.
        pairs: Has the columns `first_cell_index` and `second_cell_index`.
        *example_columns: Additional example columns to include.

    Returns:
        The columns of `pairs`, `index`, and the columns of both verdicts with the prefixes `first_` and `second_`.
    """
    verdicts = get_pairable_verdicts(tables, victim, *example_columns)
    return join_verdict_pairs(verdicts, verdicts, pairs)


def get_pairable_verdicts(tables: JoinedTables, victim: str, *example_columns: str) -> pd.DataFrame:
    """Return the counted verdicts of `victim` with `example_columns`, as an argument for `join_verdict_pairs`."""
    verdicts = tables.join_verdicts(victim, "target", *example_columns)
    verdicts = verdicts[verdicts["counted"]]
    # Cells with one row per image are paired by image only, because their targets may differ by seed or source.
    has_all_targets = (tables.cells["goal"] == "all").to_numpy()[verdicts["cell_index"]]
    return verdicts.assign(target_key=verdicts["target"].where(has_all_targets, -1))


def join_verdict_pairs(first: pd.DataFrame, second: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the result of `pair_verdicts` for two results of `get_pairable_verdicts`, possibly of different runs."""
    first_verdicts, second_verdicts = (
        verdicts.add_prefix(f"{side}_").rename(columns={f"{side}_index": "index", f"{side}_target_key": "target_key"})
        for side, verdicts in zip(SIDES, (first, second), strict=True)
    )
    rows = pairs.merge(first_verdicts, on="first_cell_index")
    return rows.merge(second_verdicts, on=["second_cell_index", "index", "target_key"])


def check_goals(first_goal: str, second_goal: str, outcome: str) -> None:
    """Raise ResultsError unless cells with these goals can be paired on `outcome`."""
    goals = [first_goal, second_goal]
    if goals.count("all") == 1 or (outcome == "hit_target" and "untargeted" in goals):
        raise ResultsError(f"cells with the goals {goals[0]} and {goals[1]} cannot be paired on outcome={outcome!r}")


def _find_cell_index(results: Results, selector: str | dict[str, Any]) -> int:
    filters = {"cell_id": selector} if isinstance(selector, str) else selector
    cell_ids = results.where(**filters).tables.cells["cell_id"]
    if len(cell_ids) > 1:
        raise ResultsError(f"{selector} matches {len(cell_ids)} cells; specify more settings or a cell_id")
    return results.tables.cells["cell_id"].tolist().index(cell_ids[0])


def compute_paired_columns(rows: pd.DataFrame, outcome: str, pair_count: int) -> dict[str, Any]:
    """Return the columns of `compare` for each pair. `rows` is a result of `pair_verdicts` with `pair_index`."""
    statistics = GroupedStatistics(rows["pair_index"], rows["index"], pair_count)
    is_white_box = statistics.count_rows(rows["first_white_box"] | rows["second_white_box"]) > 0
    columns = {"white_box": is_white_box, "counted": statistics.row_counts}
    for side in SIDES:
        columns |= statistics.compute_rate(side, rows[f"{side}_{outcome}"])
    columns |= statistics.compute_difference(rows[f"first_{outcome}"], rows[f"second_{outcome}"])
    both_succeed = rows["first_success"] & rows["second_success"]
    columns["both"] = statistics.count_rows(both_succeed)
    for norm in DISTANCE_COLUMNS:
        for side in SIDES:
            columns[f"{side}_{norm}"] = statistics.compute_mean(rows[f"{side}_{norm}"], both_succeed)
    return columns
