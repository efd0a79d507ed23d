"""The success rate, distance and cost of each attack on its own source."""

import json

import numpy as np
import pandas as pd

from analysis.intervals import GroupedStatistics
from analysis.metrics.attack_properties import get_distance_norm
from analysis.results.cell_keys import sort_by_cell
from analysis.results.results import Results
from analysis.storage.schema import CLEAN_MARGIN_FRACTION_SETTING, DISTANCE_COLUMNS

# With the clean margin fraction, these define the optimization problem. All other settings configure the solver.
_PROBLEM_COLUMNS = ["source", "goal", "seed", "levels", "norm", "kappa", "beta", "epsilon"]


def cases(results: Results) -> pd.DataFrame:
    """Compute Carlini and Wagner's best, average and worst case on the source, for the cells with `goal: all`.

    An image's best case is its minimum distance over the targets, and succeeds if any target does. Its worst case is
    the maximum distance, and succeeds if all targets do. The average case counts every target.

    Args:
        results: The results to aggregate.

    Returns:
        One row for each cell and `case`, with `source_success` and its rate, and `mean_distance` in `distance_norm`
        over the successes. `left_out` counts the images that have a missing target or an error.
    """
    cells = results.cells
    cells["distance_norm"] = cells["norm"].map(get_distance_norm)
    has_all_targets = (cells["goal"] == "all").to_numpy()
    planned_target_count = min(manifest.plan_summary.target_count for manifest in results.runs.manifests)
    tables = []
    for rows in results.tables.iterate_source_verdicts("source_success", *DISTANCE_COLUMNS):
        rows = rows[has_all_targets[rows["cell_index"]] & (rows["counted"] | rows["error"])]
        rows = _add_distance_column(rows, cells)
        target_counts = rows.groupby(["cell_index", "index"])["counted"].transform("sum")
        max_target_counts = target_counts.groupby(rows["cell_index"]).transform("max")
        is_complete = target_counts >= max_target_counts.clip(lower=planned_target_count)
        excluded_rows = rows[~is_complete]
        excluded_counts = GroupedStatistics(
            excluded_rows["cell_index"], excluded_rows["index"], len(cells)
        ).image_counts

        for case, case_rows in _aggregate_cases(rows[is_complete & rows["counted"]]).items():
            statistics = GroupedStatistics(case_rows["cell_index"], case_rows["index"], len(cells))
            is_successful = case_rows["source_success"].to_numpy(bool)
            tables.append(
                cells.assign(
                    case=case,
                    images=statistics.image_counts,
                    left_out=excluded_counts,
                    counted=statistics.row_counts,
                    **statistics.compute_rate("source_success", is_successful),
                    mean_distance=statistics.compute_mean(case_rows["distance"], is_successful),
                )
            )
    table = pd.concat(tables or [cells.iloc[:0].assign(counted=0, left_out=0)])
    return sort_by_cell(table[table["counted"] + table["left_out"] > 0])


def effort(results: Results) -> pd.DataFrame:
    """Compute each cell's success rate, mean distance and mean number of model passes on its own source.

    Args:
        results: The results to aggregate.

    Returns:
        One row for each cell, with `source_success` and its rate, `mean_distance` in `distance_norm` over the
        successes, `mean_forward_passes` and `mean_backward_passes`. `relative_distance` compares the cells that solve
        the same problem (source, goal, seed, levels, norm, margin, beta and epsilon): it is the mean distance over the
        `common` rows that all of them solve, divided by the minimum of these means.
    """
    cells = results.cells
    margin_fractions = cells["settings"].map(lambda text: json.loads(text).get(CLEAN_MARGIN_FRACTION_SETTING, 0))
    problem_ids = cells.groupby([*_PROBLEM_COLUMNS, margin_fractions], dropna=False).ngroup()
    example_columns = ("source_success", "target", "forward_passes", "backward_passes", *DISTANCE_COLUMNS)
    tables = []
    for rows in results.tables.iterate_source_verdicts(*example_columns):
        rows = _add_distance_column(rows[rows["counted"]], cells)
        statistics = GroupedStatistics(rows["cell_index"], rows["index"], len(cells))
        is_successful = rows["source_success"]
        is_common = _find_common_successes(rows, problem_ids, statistics.count_rows(is_successful) > 0)
        common_distances = pd.Series(statistics.compute_mean(rows["distance"], is_common))
        tables.append(
            cells.assign(
                distance_norm=cells["norm"].map(get_distance_norm),
                counted=statistics.row_counts,
                **statistics.compute_rate("source_success", is_successful),
                mean_distance=statistics.compute_mean(rows["distance"], is_successful),
                mean_forward_passes=statistics.compute_mean(rows["forward_passes"]),
                mean_backward_passes=statistics.compute_mean(rows["backward_passes"]),
                common=statistics.count_rows(is_common),
                relative_distance=common_distances / common_distances.groupby(problem_ids).transform("min"),
            )
        )
    table = pd.concat(tables or [cells.iloc[:0].assign(counted=0)])
    return sort_by_cell(table[table["counted"] > 0])


def _add_distance_column(rows: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with `distance` in each cell's own norm. It is NaN where the attack failed."""
    norm_indices = cells["norm"].map(lambda norm: DISTANCE_COLUMNS.index(get_distance_norm(norm))).to_numpy()
    distances = rows[list(DISTANCE_COLUMNS)].to_numpy(float)[np.arange(len(rows)), norm_indices[rows["cell_index"]]]
    return rows.assign(distance=np.where(rows["source_success"], distances, np.nan))


def _aggregate_cases(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows_by_image = rows.groupby(["cell_index", "index"], as_index=False)
    return {
        "best": rows_by_image.agg(source_success=("source_success", "any"), distance=("distance", "min")),
        "average": rows,
        "worst": rows_by_image.agg(source_success=("source_success", "all"), distance=("distance", "max")),
    }


def _find_common_successes(rows: pd.DataFrame, problem_ids: pd.Series, has_success: np.ndarray) -> pd.Series:
    """Return a mask of the `rows` whose image and target are solved by all cells of the same problem.

    `problem_ids` and `has_success` have one element per cell. Cells without any success are ignored.
    """
    cell_indices = rows["cell_index"].to_numpy()
    cell_counts = pd.Series(has_success.astype(int)).groupby(problem_ids).transform("sum").to_numpy()
    rows = rows.assign(problem_id=problem_ids.to_numpy()[cell_indices])
    success_counts = rows.groupby(["problem_id", "index", "target"])["source_success"].transform("sum")
    return rows["source_success"] & (success_counts == cell_counts[cell_indices])
