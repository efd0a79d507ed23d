"""Transfer rates: the success of examples on models other than their source."""

from typing import Any

import pandas as pd

from analysis.intervals import get_rate_columns
from analysis.metrics.cell_settings import (
    PRIMARY_SETTINGS,
    find_varying_settings,
    list_setting_names,
    parse_cell_settings,
)
from analysis.metrics.curves import curves
from analysis.metrics.matrices import create_matrix
from analysis.metrics.titles import create_attack_titles
from analysis.metrics.validation import check_norm, check_outcome
from analysis.metrics.victims import drop_ensemble_sources
from analysis.results.cell_keys import group_cells
from analysis.results.natural_order import rank_model_names
from analysis.results.rates import OUTCOME_NAMES
from analysis.results.results import Results
from analysis.storage.errors import ResultsError


def transfer_rates(results: Results) -> pd.DataFrame:
    """Return the rows of `results.rates()` that are not white-box.

    Args:
        results: The results to aggregate.
    """
    rates = results.rates()
    return rates[~rates["white_box"]].reset_index(drop=True)


def least_kappa(results: Results, rate: float, outcome: str = "success") -> pd.DataFrame:
    """Find the minimum stored kappa whose transfer rate is at least `rate`.

    Args:
        results: The results to search.
        rate: The required transfer rate, in (0, 1].
        outcome: `success`, `hit_target` or `fooled`.

    Returns:
        One row for each curve and victim, with `kappa` and the rate there. `sure_kappa` is the minimum kappa at which
        the lower confidence bound is at least `rate`. Each is NaN if no stored kappa qualifies.

    Raises:
        ResultsError: `rate` or `outcome` is invalid.
    """
    if not 0 < rate <= 1:
        raise ResultsError(f"rate must be greater than 0 and at most 1, got {rate!r}")
    check_outcome(outcome)
    columns = ["kappa", "relative_kappa", "counted", outcome, *get_rate_columns(outcome)]
    records = []
    for curve in curves(transfer_rates(results).dropna(subset="kappa"), "kappa"):
        for victim, rows in curve.rows.groupby("victim"):
            sufficient_rows = rows.loc[rows[f"{outcome}_rate"] >= rate, columns]
            first_row = sufficient_rows.iloc[0].to_dict() if len(sufficient_rows) else {}
            lower_bound_kappa = rows.loc[rows[f"{outcome}_low"] >= rate, "kappa"].min()
            records.append({"curve": curve.title, "victim": victim, **first_row, "sure_kappa": lower_bound_kappa})
    return pd.DataFrame(records, columns=["curve", "victim", *columns, "sure_kappa"])


def transfer_matrix(results: Results, outcome: str = "success", **filters: Any) -> pd.DataFrame:
    """Return the rates of one attack configuration, with a row for each source and a column for each victim.

    Args:
        results: The results to tabulate.
        outcome: `success`, `hit_target` or `fooled`.
        **filters: Arguments of `Results.where` that select the configuration.

    Returns:
        A frame with two column levels. `matrix["rate"]` is the rate matrix; the other matrices are `low`, `high`,
        `hits`, `counted`, `white_box` and `image_set`, which is equal for entries that cover the same images. An
        ensemble that is a source has no column.

    Raises:
        ResultsError: The selected cells differ in more than their source, or `outcome` is invalid.
    """
    subset = results.where(**filters) if filters else results
    cells = subset.tables.cells
    configuration_count = group_cells(cells, "source").max() + 1
    if configuration_count > 1:
        columns = ("attack", "goal", "seed", "levels", "settings")
        varying_columns = [name for name in columns if cells[name].nunique(dropna=False) > 1]
        raise ResultsError(
            f"a transfer matrix requires one attack configuration, got {configuration_count} that differ in"
            f" {', '.join(varying_columns)}; select one with a filter such as kappa=20"
        )
    return compute_transfer_table(subset, outcome)


def compute_transfer_table(results: Results, outcome: str = "success") -> pd.DataFrame:
    """Return the rates of all cells, with a row for each cell and a column for each victim.

    Args:
        results: The results to tabulate.
        outcome: `success`, `hit_target` or `fooled`.

    Returns:
        A frame like that of `transfer_matrix`. Its index also has the levels `attack` and `goal` if they vary. The
        settings that all cells share are in `attrs["title"]`.

    Raises:
        ResultsError: `outcome` is invalid.
    """
    check_outcome(outcome)
    results = drop_ensemble_sources(results)
    cells = results.cells
    # The settings that all cells share are stated once, in the title.
    settings_by_cell = parse_cell_settings(cells)
    varying_names = find_varying_settings(settings_by_cell)
    shared_names = set(list_setting_names(settings_by_cell)) - varying_names
    title = "; ".join(sorted(set(create_attack_titles(cells, omitted_settings=varying_names))))
    if cells["goal"].nunique() == 1:
        title += f", goal {cells['goal'].iloc[0]}"
    cells["title"] = create_attack_titles(cells, omitted_settings=shared_names)
    # Cells that differ only in a redacted setting have equal titles.
    is_ambiguous = cells.duplicated(["title", "goal", "source"], keep=False)
    cells.loc[is_ambiguous, "title"] += ", cell " + cells.loc[is_ambiguous, "cell_id"]
    cells = cells.sort_values(["goal", "attack", "norm", *PRIMARY_SETTINGS, "title", "source"], key=rank_model_names)
    cells["attack"] = cells["title"]
    row_keys = [*(name for name in ("attack", "goal") if cells[name].nunique() > 1), "source"]
    rates = results.rates().drop(columns=["attack", "goal", "source"]).merge(_identify_image_sets(results))
    table = cells[["cell_id", *row_keys]].merge(rates)
    matrix = create_matrix(table, row_keys, "victim", outcome, "white_box", "image_set")
    matrix = matrix.reindex(columns=results.victims, level="victim")
    population = "all images" if results.unfiltered else "the images that each victim classifies correctly"
    matrix.attrs["title"] = title
    matrix.attrs["outcome"] = outcome
    matrix.attrs["caption"] = f"{OUTCOME_NAMES[outcome]} in % of {title}, over {population}."
    if outcome == "success" and (cells["goal"] != "untargeted").any():
        matrix.attrs["caption"] += " A targeted example succeeds if it is classified as its target."
    return matrix


def _identify_image_sets(results: Results) -> pd.DataFrame:
    """Return `cell_id`, `victim` and `image_set`, which is equal where the victim scored the same images.

    The sets are numbered from the largest, and then from the most frequent.
    """
    cell_ids = results.tables.cells["cell_id"].to_numpy()
    tables = []
    for victim in results.victims:
        rows = results.tables.join_verdicts(victim)[["cell_index", "index"]].drop_duplicates()
        # The sum of the hashes wraps around, and does not depend on the row order.
        hashes = pd.util.hash_pandas_object(rows["index"], index=False)
        image_sets = hashes.groupby(rows["cell_index"]).agg(digest="sum", image_count="size")
        tables.append(image_sets.assign(cell_id=cell_ids[image_sets.index], victim=victim))
    table: pd.DataFrame = pd.concat(tables, ignore_index=True)
    table["entry_count"] = table.groupby("digest")["digest"].transform("size")
    table = table.sort_values(["image_count", "entry_count"], ascending=False)
    return table[["cell_id", "victim"]].assign(image_set=pd.factorize(table["digest"])[0])


def pareto_front(results: Results, norm: str = "l2", outcome: str = "success") -> pd.DataFrame:
    """Find the cells with the best trade-off between transfer rate and mean distance.

    Args:
        results: The results to search.
        norm: The distance: `l0`, `l1`, `l2` or `linf`.
        outcome: `success`, `hit_target` or `fooled`.

    Returns:
        The rows of `transfer_rates` that have a mean distance and a rate. `on_front` is True if no cell with the same
        victim and goal dominates the row.

    Raises:
        ResultsError: `norm` or `outcome` is invalid.
    """
    check_norm(norm)
    check_outcome(outcome)
    rate_column = f"{outcome}_rate"
    distance_column = f"mean_{norm}"
    table = transfer_rates(results).dropna(subset=[distance_column, rate_column])
    table = table.sort_values(
        ["victim", "goal", distance_column, rate_column], ascending=[True, True, True, False], ignore_index=True
    )
    group_keys = [table["victim"], table["goal"]]
    previous_max_rate = table[rate_column].groupby(group_keys).cummax().groupby(group_keys).shift(fill_value=-1)
    improves_rate = table[rate_column] > previous_max_rate
    # Cells with equal distance and rate are on the front together.
    is_on_front = improves_rate.groupby([*group_keys, table[distance_column], table[rate_column]]).transform("any")
    return table.assign(on_front=is_on_front)
