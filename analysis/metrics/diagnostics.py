"""Checks for indications that an evaluation underestimates what an attacker can achieve."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis.intervals import GroupedStatistics
from analysis.metrics.advice import FINDING_KINDS, create_next_step
from analysis.metrics.attack_properties import get_attack_properties
from analysis.metrics.curves import curves
from analysis.metrics.titles import create_cell_titles
from analysis.notation import format_number
from analysis.results.cell_keys import group_cells
from analysis.results.results import Results
from analysis.storage.migrations import find_weight_sharing_pairs

# A problem in a smaller fraction of a cell's rows changes a rate by less than its confidence interval.
_MIN_AFFECTED_FRACTION = 0.05
# AutoAttack warns of gradient masking if Square lowers the robust accuracy by more than this.
_MAX_GRADIENT_FREE_FRACTION = 0.002
# A failure with a constant this large is attributed to kappa, not to the search range.
_LARGE_CONSTANT_THRESHOLD = 1e4
# The factors by which a binary search changes `c` after a failure and a success, until it has both bounds.
_CONSTANT_INCREASE_FACTOR = 10.0
_CONSTANT_DECREASE_FACTOR = 0.5


class _Finding(NamedTuple):
    kind: str
    cell_id: str
    description: str


def findings(results: Results) -> pd.DataFrame:
    """Check `results` for indications of a weak evaluation. docs/analysis.md lists the checks.

    Args:
        results: The results to check.

    Returns:
        One row for each finding, with the columns `kind`, `cell_id`, `message` and `next_step`, which depends on
        the cell's attack. An empty frame does not prove robustness.
    """
    rates = results.rates()
    all_findings = [
        *_find_search_failures(results),
        *_find_gradient_free_successes(results),
        *_find_unbounded_failures(results),
        *_find_errors(rates),
        *_find_stronger_transfer_attacks(rates),
        *_find_decreasing_success_rates(rates),
        *_find_unattacked_defences(results, rates),
    ]
    all_findings.sort(key=lambda finding: FINDING_KINDS.index(finding.kind))
    titles = create_cell_titles(results.cells)
    cells_by_id = {cell["cell_id"]: cell for cell in results.cells.to_dict("records")}
    records = [
        (kind, cell_id, f"{titles[cell_id]}: {description}.", create_next_step(kind, cells_by_id[cell_id]))
        for kind, cell_id, description in all_findings
    ]
    return pd.DataFrame(records, columns=["kind", "cell_id", "message", "next_step"])


def _find_search_failures(results: Results) -> Iterator[_Finding]:
    cells = results.tables.cells
    parameters = cells[["kappa", "initial_c"]].join(get_attack_properties(results))
    for rows in results.tables.iterate_source_verdicts("source_success", "gradient_vanished", "c", "l2"):
        rows = rows[rows["counted"]]
        row_parameters = parameters.iloc[rows["cell_index"]].set_index(rows.index)
        statistics = GroupedStatistics(rows["cell_index"], rows["index"], len(cells))
        row_counts = statistics.row_counts
        for kind, is_affected, description in _classify_rows(rows, row_parameters):
            counts = statistics.count_rows(is_affected)
            for cell_index in np.flatnonzero((counts > 0) & (counts >= _MIN_AFFECTED_FRACTION * row_counts)):
                frequency = f"{counts[cell_index]:,} of {row_counts[cell_index]:,} rows"
                yield _Finding(kind, cells["cell_id"][cell_index], f"{description} in {frequency}")


def _classify_rows(rows: pd.DataFrame, parameters: pd.DataFrame) -> list[tuple[str, pd.Series, str]]:
    """Return (kind, mask of `rows`, description) for each check. `parameters` has the cell's values for each row."""
    kappa = parameters["kappa"]
    # The weight of the classification loss, relative to its initial value.
    constant_ratio = rows["c"] / parameters["initial_c"]
    constant_ratio = constant_ratio.mask(parameters["constant_weights_distance"], 1 / constant_ratio)

    is_perturbed_success = rows["source_success"] & (rows["l2"] > 0)
    update_count = parameters["constant_update_count"].where(is_perturbed_success)
    # The factors 0.99 and 1.01 allow for rounding error.
    is_at_upper_bound = (update_count > 0) & (constant_ratio > 0.99 * _CONSTANT_INCREASE_FACTOR**update_count)
    is_at_lower_bound = (update_count > 0) & (constant_ratio < 1.01 * _CONSTANT_DECREASE_FACTOR**update_count)

    is_failure = ~(rows["source_success"] | rows["gradient_vanished"])
    has_small_constant = constant_ratio * parameters["initial_c"] < _LARGE_CONSTANT_THRESHOLD
    is_search_exhausted = is_failure & rows["c"].notna() & ((kappa == 0) | has_small_constant)
    is_other_failure = is_failure & ~is_search_exhausted
    is_unconfirmed = rows["source_success"] & rows["l2"].notna() & ~rows["success"]
    return [
        ("vanished gradients", rows["gradient_vanished"], "the attack failed because the gradient is zero"),
        ("search on c at its upper bound", is_search_exhausted | is_at_upper_bound, "every c before the last failed"),
        ("search on c at its lower bound", is_at_lower_bound, "every value of c succeeded"),
        ("kappa out of reach", is_other_failure & (kappa > 0), "the margin on the source did not reach kappa"),
        ("no example found", is_other_failure & (kappa == 0), "the search found no example"),
        ("success does not hold", is_unconfirmed, "the attack reported a success that the evaluation did not confirm"),
    ]


def _find_gradient_free_successes(results: Results) -> Iterator[_Finding]:
    """Find cells that succeed without gradients where all gradient attacks with that source and budget fail."""
    cells = results.tables.cells
    stages_by_cell = get_attack_properties(results)["gradient_free_stages"]
    if not stages_by_cell.map(len).any():
        return
    uses_gradients = np.array([None not in stages for stages in stages_by_cell])
    gradient_free_keys = [
        (cell_index, stage) for cell_index, stages in enumerate(stages_by_cell) for stage in stages if stage
    ]
    budget_ids = cells.groupby(["norm", "effective_epsilon"], dropna=False).ngroup().to_numpy()
    for rows in results.tables.iterate_source_verdicts("target", "stage", "skipped"):
        rows = rows[~rows["skipped"]]
        is_gradient_attack = pd.Series(uses_gradients[rows["cell_index"]], rows.index)
        is_gradient_free_stage = pd.MultiIndex.from_frame(rows[["cell_index", "stage"]]).isin(gradient_free_keys)
        is_success = rows["success"] & rows["is_correct"]
        is_gradient_success = is_success & is_gradient_attack & ~is_gradient_free_stage
        group_keys = [budget_ids[rows["cell_index"]], rows["index"], rows["target"]]
        has_gradient_attack = is_gradient_attack.groupby(group_keys).transform("any")
        has_gradient_success = is_gradient_success.groupby(group_keys).transform("any")
        counts = np.bincount(rows["cell_index"], is_success & has_gradient_attack & ~has_gradient_success)
        row_counts = np.bincount(rows["cell_index"])
        for cell_index in np.flatnonzero(counts > _MAX_GRADIENT_FREE_FRACTION * row_counts):
            description = (
                f"in {counts[cell_index]:,.0f} of {row_counts[cell_index]:,} rows, it succeeds without gradients where"
                " every gradient attack with this budget fails"
            )
            yield _Finding(
                "a gradient-free attack beats the gradient attacks", cells["cell_id"][cell_index], description
            )


def _find_unbounded_failures(results: Results) -> Iterator[_Finding]:
    cells = results.tables.cells
    is_checked = (cells["unbounded"] & (cells["goal"] == "untargeted")).to_numpy()
    if not is_checked.any():
        return
    for rows in results.tables.iterate_source_verdicts():
        rows = rows[is_checked[rows["cell_index"]]]
        counts = np.bincount(rows["cell_index"], rows["is_correct"] & ~rows["fooled"] & ~rows["error"])
        row_counts = np.bincount(rows["cell_index"])
        for cell_index in np.flatnonzero(counts):
            description = (
                f"its budget permits every image, but {counts[cell_index]:,.0f} of {row_counts[cell_index]:,} images"
                " remain correctly classified"
            )
            yield _Finding("an unbounded attack does not reach 0%", cells["cell_id"][cell_index], description)


def _find_errors(rates: pd.DataFrame) -> Iterator[_Finding]:
    for row in rates[rates["errors"] > 0].to_dict("records"):
        yield _Finding("errors", row["cell_id"], f"{row['errors']:,} rows have non-finite values on {row['victim']}")


def _find_stronger_transfer_attacks(rates: pd.DataFrame) -> Iterator[_Finding]:
    # If kappa is positive, `_find_search_failures` reports the white-box failures.
    rates = rates.assign(settings_group_id=group_cells(rates, "source"))[~(rates["kappa"] > 0)]
    transfer_rows = rates[~rates["white_box"]].sort_values("success_low", na_position="first").to_dict("records")
    best_transfer_rows = {(row["settings_group_id"], row["victim"]): row for row in transfer_rows}
    for row in rates[rates["source"] == rates["victim"]].to_dict("records"):
        transfer_row = best_transfer_rows.get((row["settings_group_id"], row["victim"]))
        if transfer_row and _is_significantly_higher(transfer_row, row):
            description = (
                f"it succeeds on {_format_success_count(row)}, but the same attack from {transfer_row['source']}"
                f" succeeds on {_format_success_count(transfer_row)}"
            )
            yield _Finding("transfer beats white-box", row["cell_id"], description)


def _find_decreasing_success_rates(rates: pd.DataFrame) -> Iterator[_Finding]:
    rates = rates[(rates["source"] == rates["victim"]) & rates["epsilon"].notna() & (rates["counted"] > 0)]
    # An unbounded cell is compared with the smaller budgets too.
    for curve in curves(rates.assign(unbounded=False), "epsilon"):
        best_row, *later_rows = curve.rows.to_dict("records")
        for row in later_rows:
            if _is_significantly_higher(best_row, row):
                description = (
                    f"it succeeds on {_format_success_count(row)}, but at epsilon"
                    f" {format_number(best_row['epsilon'], 4)} it succeeds on {_format_success_count(best_row)}"
                )
                yield _Finding("success falls as epsilon grows", row["cell_id"], description)
            if row["success_rate"] > best_row["success_rate"]:
                best_row = row


def _find_unattacked_defences(results: Results, rates: pd.DataFrame) -> Iterator[_Finding]:
    """Find victims that add a defence to a source's weights, lower the success rate, and have no white-box attack."""
    weight_sharing_pairs = {pair for manifest in results.runs.manifests for pair in find_weight_sharing_pairs(manifest)}
    attacked_victims = rates.loc[rates["white_box"], "victim"]
    rates = rates[~rates["victim"].isin(attacked_victims) & (rates["success"] < rates["source_success"])]
    best_rows = rates.sort_values("success_rate", ascending=False).drop_duplicates(["source", "victim"])
    for row in best_rows.to_dict("records"):
        if (row["source"], row["victim"]) in weight_sharing_pairs:
            description = f"{row['victim']} has the source's weights but other code, and no attack used its gradient"
            yield _Finding("defence not attacked", row["cell_id"], description)


def _is_significantly_higher(row: dict[Any, Any], other_row: dict[Any, Any]) -> bool:
    """Return whether `row` has the higher success rate, and each rate lies outside the other's interval."""
    return bool(row["success_low"] > other_row["success_rate"] and other_row["success_high"] < row["success_rate"])


def _format_success_count(row: dict[Any, Any]) -> str:
    return f"{row['success']:,} of {row['counted']:,}"
