"""Rank cells on some images, and confirm the winner on the others.

The best of many cells looks better than it is on the images that chose it. All intervals are therefore computed on the
confirmation images, which have no influence on the order.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.intervals import GroupedStatistics, get_rate_columns
from analysis.metrics.titles import create_attack_titles
from analysis.metrics.victims import drop_ensemble_sources
from analysis.results.cell_keys import group_cells, sort_by_cell
from analysis.results.joined_tables import JoinedTables
from analysis.results.rates import OUTCOMES
from analysis.results.results import Results
from analysis.storage.errors import ResultsError
from analysis.storage.schema import DISTANCE_COLUMNS

_METRICS = (*OUTCOMES, *DISTANCE_COLUMNS)
_RESAMPLE_COUNT = 1000
_TAIL_PROBABILITY = 0.025
# With fewer images, bootstrap intervals of a median are too narrow.
_MIN_BOOTSTRAP_IMAGE_COUNT = 20
_MAX_RESAMPLED_VALUE_COUNT = 2**22
_ROW_KEYS = ["index", "target", "seed"]


@dataclass(frozen=True)
class Ranking:
    """The result of `rank_cells`.

    Attributes:
        table: One row for each cell, in the order of `selection`, which is the metric on the selection images. The
            columns `confirmation` (the metric) and `difference` (the winner's metric minus this cell's) are from the
            confirmation images, and have 95% intervals. `is_beaten` is true if the latter favors the winner.
            `white_box` is true if a ranked verdict of the cell is white-box, and `seeds` counts the compared seeds.
        metric: The ranked metric.
        victims: The victims whose rows are pooled. Empty if each cell is evaluated on its own source.
        selection_indices: The images that determined the order.
        confirmation_indices: The other images.
        excluded_row_count: The counted rows that were left out, because another cell lacks or does not count them.
    """

    table: pd.DataFrame
    metric: str
    victims: list[str]
    selection_indices: np.ndarray
    confirmation_indices: np.ndarray
    excluded_row_count: int

    @property
    def is_confirmed(self) -> bool:
        """Whether the winner beats every other cell. A false claim has a probability of at most about 2.5%."""
        return bool(self.table["is_beaten"].iloc[1:].all())


@dataclass(frozen=True)
class _PairedRows:
    """The rows that every group of cells counts. `values` has shape (group_count, row_count)."""

    values: np.ndarray
    image_indices: np.ndarray
    is_white_box: np.ndarray
    seed_count: int
    excluded_row_count: int


def rank_cells(
    results: Results,
    metric: str = "success",
    *,
    victims: str | Collection[str] | None = None,
    confirmation_fraction: float = 0.5,
    seed: int = 0,
) -> Ranking:
    """Rank the cells of `results`, strongest attack first, on the rows that all of them count.

    Cells that differ only in their seed are pooled.

    Args:
        results: The cells to rank. Use `Results.where` to select those with the same threat model.
        metric: The rate of `success`, `hit_target` or `fooled`, or the median of `l0`, `l1`, `l2` or `linf`, in which
            a failure counts as an infinite distance.
        victims: The victims whose rows are pooled. By default, a rate uses the victims that are white-box for no cell,
            except ensemble sources. If there are none, and for a distance, each cell is evaluated on its own source.
        confirmation_fraction: The probability that an image is reserved for confirmation.
        seed: Seeds the split. An image stays on its side when the sweep gains images or cells.

    Raises:
        ResultsError: An argument is invalid, there are fewer than two cells, or the cells have too few rows in common.
    """
    if metric not in _METRICS:
        raise ResultsError(f"metric must be one of {', '.join(_METRICS)}, got {metric!r}")
    if not 0 < confirmation_fraction < 1:
        raise ResultsError(f"confirmation_fraction must be between 0 and 1, got {confirmation_fraction}")
    tables = results.tables
    group_ids = group_cells(tables.cells, "seed")
    table = _describe_groups(tables.cells, group_ids)
    _check_comparable(table, metric)
    victim_names = _choose_victims(results, victims, metric)
    paired_rows = _collect_paired_rows(tables, victim_names, group_ids, metric)
    group_order = table.pop("group_id").to_numpy()
    table = table.assign(seeds=paired_rows.seed_count, white_box=paired_rows.is_white_box[group_order])
    values = paired_rows.values[group_order]
    image_indices = paired_rows.image_indices

    all_indices = np.unique(image_indices)
    confirmation_indices = all_indices[_draw_split_values(all_indices, seed) < confirmation_fraction]
    if not 0 < len(confirmation_indices) < len(all_indices):
        raise ResultsError(
            f"the cells have {len(all_indices)} counted images in common, which is too few to split. Finish the sweep,"
            " attack more images, or select cells with the same seeds, fewer cells or other victims"
        )
    is_confirmation = np.isin(image_indices, confirmation_indices)
    is_rate = metric in OUTCOMES
    selection_values = values[:, ~is_confirmation]
    table["selection"] = selection_values.mean(axis=1) if is_rate else np.median(selection_values, axis=1)
    order = table["selection"].sort_values(ascending=not is_rate, kind="stable").index.to_numpy()

    compute_columns = _compute_rate_columns if is_rate else _compute_median_columns
    columns = compute_columns(values[:, is_confirmation][order], image_indices[is_confirmation])
    table = pd.concat([table.take(order).reset_index(drop=True), columns], axis="columns")
    table.loc[0, ["difference", "difference_low", "difference_high"]] = np.nan
    table["is_beaten"] = table["difference_low"] > 0 if is_rate else table["difference_high"] < 0
    table.insert(0, "rank", np.arange(1, len(table) + 1))
    selection_indices = np.setdiff1d(all_indices, confirmation_indices)
    return Ranking(table, metric, victim_names, selection_indices, confirmation_indices, paired_rows.excluded_row_count)


def _describe_groups(cells: pd.DataFrame, group_ids: np.ndarray) -> pd.DataFrame:
    """Return the cell with the lowest seed of each group, in an order that does not depend on the stored order."""
    groups = sort_by_cell(cells.assign(group_id=group_ids)).drop_duplicates("group_id", ignore_index=True)
    groups.insert(0, "title", create_attack_titles(groups, omitted_settings=["seed"]))
    return groups


def _check_comparable(groups: pd.DataFrame, metric: str) -> None:
    if len(groups) < 2:
        raise ResultsError("a ranking requires two or more cells that differ in more than their seed")
    goals = set(groups["goal"])
    if ("all" in goals and len(goals) > 1) or (metric == "hit_target" and "untargeted" in goals):
        raise ResultsError(
            f"cells with the goals {', '.join(sorted(goals))} cannot be ranked by {metric}; select a goal, as in"
            " goal=all, or another metric"
        )


def _choose_victims(results: Results, victims: str | Collection[str] | None, metric: str) -> list[str]:
    if victims is not None:
        return results.where(victims=victims).victims
    if metric in DISTANCE_COLUMNS:
        return []
    tables = drop_ensemble_sources(results).tables
    return [
        victim
        for victim, verdicts in tables.verdicts_by_victim.items()
        if not verdicts["white_box"].any() and tables.join_verdicts(victim)["cell_index"].nunique() == len(tables.cells)
    ]


def _collect_paired_rows(tables: JoinedTables, victims: list[str], group_ids: np.ndarray, metric: str) -> _PairedRows:
    group_count = group_ids.max() + 1
    value_blocks = []
    index_blocks = []
    is_white_box = np.zeros(group_count, bool)
    seeds: set[int] = set()
    excluded_row_count = 0
    victim_rows = (_read_rows(tables, victim, metric) for victim in victims)
    for rows in victim_rows if victims else [_read_source_rows(tables, metric)]:
        row_ids = rows.groupby(_ROW_KEYS).ngroup().to_numpy()
        is_shared = np.bincount(row_ids)[row_ids] == group_count
        excluded_row_count += int((~is_shared).sum())
        rows = rows[is_shared]
        _, first_offsets, column_indices = np.unique(row_ids[is_shared], return_index=True, return_inverse=True)
        values = np.empty((group_count, len(first_offsets)), rows["value"].dtype)
        values[group_ids[rows["cell_index"]], column_indices] = rows["value"]
        value_blocks.append(values)
        index_blocks.append(rows["index"].to_numpy()[first_offsets])
        is_white_box[group_ids[rows.loc[rows["white_box"], "cell_index"]]] = True
        seeds.update(rows["seed"].unique())
    image_indices = np.concatenate(index_blocks)
    return _PairedRows(np.hstack(value_blocks), image_indices, is_white_box, len(seeds), excluded_row_count)


def _read_rows(tables: JoinedTables, victim: str, metric: str) -> pd.DataFrame:
    """Return `cell_index`, `white_box`, the `_ROW_KEYS` and `value` for each counted verdict of `victim`."""
    is_rate = metric in OUTCOMES
    verdicts = tables.join_verdicts(victim, "target", *([] if is_rate else [metric]))
    verdicts = verdicts[verdicts["counted"]]
    # With one row per image, cells are paired by image only, because their targets may differ by source or goal.
    has_all_targets = (tables.cells["goal"] == "all").all()
    return verdicts[["cell_index", "white_box", "index"]].assign(
        target=verdicts["target"] if has_all_targets else -1,
        seed=tables.cells["seed"].to_numpy()[verdicts["cell_index"]],
        value=verdicts[metric] if is_rate else verdicts[metric].where(verdicts["success"], np.inf),
    )


def _read_source_rows(tables: JoinedTables, metric: str) -> pd.DataFrame:
    sources = tables.cells["source"]
    frames: list[pd.DataFrame] = []
    for source in sources.unique():
        if source not in tables.verdicts_by_victim:
            raise ResultsError(f"the source {source} has no selected verdicts; name the victims to rank on")
        rows = _read_rows(tables, source, metric)
        frames.append(rows[(sources == source).to_numpy()[rows["cell_index"]]])
    source_rows: pd.DataFrame = pd.concat(frames)
    return source_rows


def _draw_split_values(image_indices: np.ndarray, seed: int) -> np.ndarray:
    """Return a uniform value in [0, 1) for each image, which depends only on its index and `seed`."""
    digests = (hashlib.sha256(f"{seed} {index}".encode()).digest() for index in image_indices.tolist())
    return np.array([int.from_bytes(digest[:6]) / 2**48 for digest in digests])


def _compute_rate_columns(outcomes: np.ndarray, image_indices: np.ndarray) -> pd.DataFrame:
    """Return the confirmation columns for `outcomes` (cell_count, row_count), whose first cell is the winner."""
    statistics = GroupedStatistics(np.zeros(len(image_indices)), image_indices, group_count=1)
    rows = []
    for cell_outcomes in outcomes:
        rate = statistics.compute_rate("confirmation", cell_outcomes)
        columns = {name.removesuffix("_rate"): rate[name] for name in get_rate_columns("confirmation")}
        columns |= statistics.compute_difference(outcomes[0], cell_outcomes)
        rows.append({name: value.item() for name, value in columns.items()})
    return pd.DataFrame(rows)


def _compute_median_columns(distances: np.ndarray, image_indices: np.ndarray) -> pd.DataFrame:
    """Like `_compute_rate_columns`, with percentile intervals from a bootstrap that resamples whole images."""
    medians = np.median(distances, axis=1).astype(float)
    resampled_medians = _resample_medians(distances, image_indices)
    columns = {}
    # The difference of two infinite medians is unknown, so it widens the interval on both sides.
    with np.errstate(invalid="ignore"):
        estimates = {
            "confirmation": (medians, resampled_medians, 0),
            "difference": (medians[0] - medians, resampled_medians[0] - resampled_medians, -np.inf),
        }
    for name, (estimate, samples, minimum) in estimates.items():
        is_unknown = np.isnan(samples)
        columns[name] = estimate
        lower_samples = np.where(is_unknown, minimum, samples)
        upper_samples = np.where(is_unknown, np.inf, samples)
        columns[f"{name}_low"] = np.quantile(lower_samples, _TAIL_PROBABILITY, axis=1, method="lower")
        columns[f"{name}_high"] = np.quantile(upper_samples, 1 - _TAIL_PROBABILITY, axis=1, method="higher")
    return pd.DataFrame(columns)


def _resample_medians(distances: np.ndarray, image_indices: np.ndarray) -> np.ndarray:
    """Return each cell's median in each resample, with shape (cell_count, resample_count). NaN for too few images."""
    unique_indices, image_ids = np.unique(image_indices, return_inverse=True)
    image_count = len(unique_indices)
    medians = np.full((len(distances), _RESAMPLE_COUNT), np.nan)
    if image_count < _MIN_BOOTSTRAP_IMAGE_COUNT:
        return medians
    generator = np.random.default_rng(0)
    orders = distances.argsort(axis=1)
    chunk_size = max(_MAX_RESAMPLED_VALUE_COUNT // len(image_indices), 1)
    for start in range(0, _RESAMPLE_COUNT, chunk_size):
        stop = min(start + chunk_size, _RESAMPLE_COUNT)
        image_weights = generator.multinomial(image_count, np.full(image_count, 1 / image_count), stop - start)
        image_weights = image_weights.astype(np.int32)
        for cell_index, order in enumerate(orders):
            cumulative_weights = image_weights.take(image_ids[order], axis=1).cumsum(axis=1, dtype=np.int32)
            total_weights = cumulative_weights[:, -1:]
            lower_offsets = (cumulative_weights > (total_weights - 1) // 2).argmax(axis=1)
            upper_offsets = (cumulative_weights > total_weights // 2).argmax(axis=1)
            sorted_distances = distances[cell_index, order]
            medians[cell_index, start:stop] = (sorted_distances[lower_offsets] + sorted_distances[upper_offsets]) / 2
    return medians
