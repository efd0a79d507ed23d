"""Transfer metrics across several sources or victims. White-box verdicts are always excluded."""

import itertools

import numpy as np
import pandas as pd

from analysis.intervals import GroupedStatistics
from analysis.metrics.comparison import pair_verdicts
from analysis.metrics.validation import check_outcome
from analysis.results.cell_keys import CELL_KEYS, DERIVED_CELL_COLUMNS, group_cells, sort_by_cell
from analysis.results.results import Results
from analysis.storage.manifest import ModelGroupRecord

_SOURCE_INDEPENDENT_COLUMNS = [*(name for name in CELL_KEYS if name != "source"), *DERIVED_CELL_COLUMNS]


def by_ensemble_size(results: Results, outcome: str = "success") -> pd.DataFrame:
    """Compute the transfer rate as a function of the number of models in the source.

    Args:
        results: The results to aggregate.
        outcome: `success`, `hit_target` or `fooled`.

    Returns:
        One row for each attack configuration, victim, `fusion` and `size`. It pools the cells that differ only in
        their source, and `sources` is their number.

    Raises:
        ResultsError: `outcome` is invalid.
    """
    check_outcome(outcome)
    cells = _get_ensemble_cells(results)
    cells["group_id"] = cells.groupby(["settings_group_id", "fusion", "size"], sort=False).ngroup()
    groups = cells.drop_duplicates("group_id")[[*_SOURCE_INDEPENDENT_COLUMNS, "fusion", "size"]]
    tables = []
    for victim in results.victims:
        rows = _get_transfer_verdicts(results, victim)
        statistics = GroupedStatistics(cells["group_id"].to_numpy()[rows["cell_index"]], rows["index"], len(groups))
        source_counts = np.bincount(cells["group_id"].iloc[rows["cell_index"].unique()], minlength=len(groups))
        columns = statistics.compute_rate(outcome, rows[outcome])
        tables.append(groups.assign(victim=victim, sources=source_counts, counted=statistics.row_counts, **columns))
    return sort_by_cell(_concatenate_defined_rows(tables, outcome), "victim", "fusion", "size")


def contributions(results: Results, outcome: str = "success") -> pd.DataFrame:
    """Compute the effect on the transfer rate of adding each member to a source.

    Args:
        results: The results to aggregate.
        outcome: `success`, `hit_target` or `fooled`.

    Returns:
        One row for each attack configuration, victim, `fusion` and `member`. It has the rates `with` and `without` the
        member and their `difference`, over the `pairs` of sources that differ only by that member.

    Raises:
        ResultsError: `outcome` is invalid.
    """
    check_outcome(outcome)
    cells = _get_ensemble_cells(results)
    pairs = _find_member_pairs(cells)
    pairs["group_id"] = pairs.groupby(["settings_group_id", "fusion", "member"], sort=False).ngroup()
    first_pairs = pairs.drop_duplicates("group_id")
    groups = cells.iloc[first_pairs["first_cell_index"]][[*_SOURCE_INDEPENDENT_COLUMNS, "fusion"]]
    groups = groups.assign(member=first_pairs["member"].to_numpy())
    pair_keys = ["first_cell_index", "second_cell_index"]
    tables = []
    for victim in results.victims:
        rows = pair_verdicts(results.tables, victim, pairs[[*pair_keys, "group_id"]])
        rows = rows[~rows["first_white_box"]]
        statistics = GroupedStatistics(rows["group_id"], rows["index"], len(groups))
        pair_counts = statistics.count_rows(~rows.duplicated(pair_keys))
        columns = statistics.compute_rate("with", rows[f"first_{outcome}"])
        columns |= statistics.compute_rate("without", rows[f"second_{outcome}"])
        columns |= statistics.compute_difference(rows[f"first_{outcome}"], rows[f"second_{outcome}"])
        tables.append(groups.assign(victim=victim, pairs=pair_counts, counted=statistics.row_counts, **columns))
    return sort_by_cell(_concatenate_defined_rows(tables, outcome), "victim", "fusion", "member")


def overlap(results: Results, outcome: str = "success") -> pd.DataFrame:
    """Compute the Jaccard index of the sets of examples that transfer to each of two victims.

    Args:
        results: The results to aggregate.
        outcome: `success`, `hit_target` or `fooled`.

    Returns:
        One row for each cell and pair (`victim`, `other`). `both_rate` is the fraction of the examples that succeed on
        `either` victim that succeed on `both`. `both_if_independent` is its expected value for independent victims.

    Raises:
        ResultsError: `outcome` is invalid.
    """
    check_outcome(outcome)
    cells = results.cells
    verdicts_by_victim = {}
    for victim in results.victims:
        rows = _get_transfer_verdicts(results, victim)
        if len(rows):
            verdicts_by_victim[victim] = rows[["example_index", "cell_index", "index", outcome]]
    tables = [cells.iloc[:0].assign(victim="", other="", counted=0)]
    for victim, other_victim in itertools.combinations(verdicts_by_victim, 2):
        other_rows = verdicts_by_victim[other_victim][["example_index", outcome]]
        rows = verdicts_by_victim[victim].merge(other_rows, on="example_index")
        columns = _compute_overlap_columns(rows, rows[f"{outcome}_x"], rows[f"{outcome}_y"], len(cells))
        tables.append(cells.assign(victim=victim, other=other_victim, **columns))
    return sort_by_cell(_concatenate_defined_rows(tables, outcome), "victim", "other")


def _compute_overlap_columns(
    rows: pd.DataFrame, first_outcomes: pd.Series, second_outcomes: pd.Series, cell_count: int
) -> dict[str, np.ndarray]:
    statistics = GroupedStatistics(rows["cell_index"], rows["index"], cell_count)
    first_rate = statistics.compute_mean(first_outcomes)
    second_rate = statistics.compute_mean(second_outcomes)
    independent_rate = first_rate * second_rate
    with np.errstate(invalid="ignore"):
        expected_overlap = independent_rate / (first_rate + second_rate - independent_rate)

    is_in_union = first_outcomes | second_outcomes
    union_statistics = GroupedStatistics(rows["cell_index"][is_in_union], rows["index"][is_in_union], cell_count)
    return {
        "counted": statistics.row_counts,
        "either": union_statistics.row_counts,
        **union_statistics.compute_rate("both", (first_outcomes & second_outcomes)[is_in_union]),
        "both_if_independent": expected_overlap,
    }


def _get_ensemble_cells(results: Results) -> pd.DataFrame:
    """Return the cells with `size`, `fusion`, and `settings_group_id` (equal if only the source differs)."""
    groups = {name: group for manifest in results.runs.manifests for name, group in manifest.groups.items()}
    cells = results.cells
    return cells.assign(
        size=cells["members"].map(len),
        fusion=cells["source"].map(lambda source: _describe_fusion(source, groups[source])),
        settings_group_id=group_cells(cells, "source"),
    )


def _describe_fusion(source: str, group: ModelGroupRecord) -> str:
    """Include `source` if its weights are not uniform, so that it is not pooled with other sources."""
    is_weighted = len(set(group.ensemble_weights)) > 1
    return f"{group.fusion}, weighted as in {source}" if is_weighted else group.fusion


def _find_member_pairs(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the pairs of cells in which the second source is the first source without `member`."""

    def create_key(settings_group_id: int, members: frozenset[str], fusion: str) -> tuple[int, frozenset[str], str]:
        # The fusion has no effect on a single model.
        return settings_group_id, members, fusion if len(members) > 1 else ""

    sources = list(zip(cells["settings_group_id"], cells["members"].map(frozenset), cells["fusion"], strict=True))
    cell_indices = {create_key(*source): cell_index for cell_index, source in enumerate(sources)}
    records = []
    for cell_index, (settings_group_id, members, fusion) in enumerate(sources):
        for member in sorted(members):
            reduced_key = create_key(settings_group_id, members - {member}, fusion)
            if reduced_key in cell_indices:
                records.append((cell_index, cell_indices[reduced_key], settings_group_id, fusion, member))
    columns = ["first_cell_index", "second_cell_index", "settings_group_id", "fusion", "member"]
    return pd.DataFrame(records, columns=columns).astype({"first_cell_index": int, "second_cell_index": int})


def _get_transfer_verdicts(results: Results, victim: str) -> pd.DataFrame:
    verdicts = results.tables.join_verdicts(victim)
    return verdicts[verdicts["counted"] & ~verdicts["white_box"]]


def _concatenate_defined_rows(tables: list[pd.DataFrame], outcome: str) -> pd.DataFrame:
    """Concatenate `tables`, and drop the rows for which the rate of `outcome` is undefined."""
    table = pd.concat(tables)
    is_defined = table["counted"] > 0
    if outcome == "hit_target":
        is_defined &= table["goal"] != "untargeted"
    return table[is_defined]
