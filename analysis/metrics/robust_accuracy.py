"""Robust accuracy at the budgets that an attack tested."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.intervals import compute_wilson_interval
from analysis.metrics.attack_properties import get_attack_properties, get_distance_norm
from analysis.metrics.validation import check_norm
from analysis.notation import format_number
from analysis.results.results import Results

# Ends each note that reports insufficient attacks. Figures search the notes for it.
OVERESTIMATE_WARNING = "so the accuracy may be greatly overestimated."

# Distances are float32, and a perturbation whose size equals the budget is within the budget.
_TOLERANCE = 1e-6
_CURVE_POINT_COUNT = 101
_MAX_LISTED_BUDGET_COUNT = 8
_ANY_CLASS_GOALS = ("untargeted", "all")


def _add_tolerance(budget: float) -> float:
    return budget * (1 + _TOLERANCE) + _TOLERANCE / 10


@dataclass(frozen=True)
class _TestedRange:
    """The cells that test the same range of budgets on one victim. Each mask has shape (image_count,).

    Attributes:
        quantization_step: The resolution of the distances found by a quantized Linf search, otherwise 0.
        is_attempted: The image has a row.
        is_completed: It has a row without an error or a vanished white-box gradient.
        is_white_box: It has such a row that is white-box.
    """

    min_budget: float
    max_budget: float
    is_untargeted: bool
    quantization_step: float
    is_attempted: np.ndarray
    is_completed: np.ndarray
    is_white_box: np.ndarray

    def contains_budget(self, budget: float) -> bool:
        return bool(self.min_budget <= _add_tolerance(budget) and budget <= _add_tolerance(self.max_budget))

    def quantize_budget(self, budget: float) -> float:
        step = self.quantization_step
        return np.floor(_add_tolerance(budget) / step) * step if step else budget


class _BudgetResult(NamedTuple):
    effective_budget: float
    image_count: int
    robust_count: float
    white_box_count: int
    note: str


def robust_accuracy(results: Results, norm: str = "l2", budgets: Sequence[float] | None = None) -> pd.DataFrame:
    """Compute the fraction of images that are correctly classified under every stored perturbation within a budget.

    The examples of all sources and attacks are used, and the result is an upper bound on the true robust accuracy.
    docs/analysis.md defines which budgets an attack tests.

    Args:
        results: The results to aggregate.
        norm: `l0`, `l1`, `l2` or `linf`.
        budgets: By default 0, each tested epsilon, and a range of values if there is a minimum-norm attack.

    Returns:
        One row for each victim and budget. `robust_rate` is NaN at a budget that no attack in `norm` tested.
        `left_out` counts the images that were not attacked at the budget, or whose attack was stopped by non-finite
        values or a vanished gradient. `note` states the limitations of the row.

    Raises:
        ResultsError: `norm` is invalid.
    """
    cells = describe_cells(results, norm)
    if budgets is None:
        budgets = _choose_budgets(results.tables.examples, cells[cells["is_in_norm"]], norm)
    tables = [
        compute_victim_accuracy(get_victim_rows(results, victim, norm), cells, victim, norm, budgets)
        for victim in results.victims
    ]
    return pd.concat(tables, ignore_index=True)


def describe_cells(results: Results, norm: str) -> pd.DataFrame:
    """Return `results.cells` with the columns that `compute_victim_accuracy` requires for budgets in `norm`.

    Raises:
        ResultsError: `norm` is invalid.
    """
    check_norm(norm)
    cells = results.cells.join(get_attack_properties(results)[["requires_margin", "search_limit"]])
    cells["is_in_norm"] = cells["norm"].map(get_distance_norm) == norm
    is_linf_search = (cells["norm"] == "linf") & cells["epsilon"].isna()
    cells["quantization_step"] = (1 / (cells["levels"] - 1)).where(is_linf_search).fillna(0)
    return cells


def get_victim_rows(results: Results, victim: str, norm: str) -> pd.DataFrame:
    """Return the verdicts of `victim` with the columns that `compute_victim_accuracy` requires in `norm`."""
    return results.tables.join_verdicts(victim, norm, "skipped", "gradient_vanished")


def _choose_budgets(examples: pd.DataFrame, cells: pd.DataFrame, norm: str) -> list[float]:
    budgets = np.union1d([0], cells["effective_epsilon"].dropna())
    search_cells = cells[cells["epsilon"].isna()]
    if len(search_cells):
        max_distance = np.nan_to_num(examples.loc[examples["cell_index"].isin(search_cells.index), norm].max())
        curve_budgets = np.linspace(0, max_distance, _CURVE_POINT_COUNT)
        step = 1 if norm == "l0" else search_cells["quantization_step"].min()
        if step:
            # The offset prevents rounding error from moving a multiple of `step` to the next multiple.
            curve_budgets = np.ceil(curve_budgets / step - 1e-3) * step
        budgets = np.union1d(budgets, curve_budgets)
    return list(map(float, budgets))


def compute_victim_accuracy(
    rows: pd.DataFrame, cells: pd.DataFrame, victim: str, norm: str, budgets: Sequence[float]
) -> pd.DataFrame:
    """Return the rows of `robust_accuracy` for one victim.

    Args:
        rows: The result of `get_victim_rows`, or a subset of it.
        cells: The result of `describe_cells`.
        victim: The victim's name.
        norm: The norm of `budgets`.
        budgets: The budget of each returned row.
    """
    total_image_count = rows["index"].nunique()
    usable_indices = np.unique(rows.loc[~(rows["skipped"] | rows["error"]), "index"])
    rows = rows[~rows["skipped"] & rows["index"].isin(usable_indices)]
    # `image_id` numbers the usable images consecutively.
    rows = rows.assign(image_id=usable_indices.searchsorted(rows["index"]), distance=rows[norm].astype(float))

    misclassification_budgets = _find_misclassification_budgets(rows)
    error_budgets = _find_error_budgets(rows, cells, len(usable_indices))
    tested_ranges = _find_tested_ranges(rows, cells, len(usable_indices))
    records = []
    for budget in budgets:
        is_fooled = misclassification_budgets <= _add_tolerance(budget)
        has_error = error_budgets <= _add_tolerance(budget) if budget else np.zeros_like(is_fooled)
        records.append(_evaluate_budget(budget, norm, tested_ranges, is_fooled, has_error))

    table = pd.DataFrame(records, columns=list(_BudgetResult._fields))
    rates = table["robust_count"] / table["image_count"].replace(0, np.nan)
    lower_bounds, upper_bounds = compute_wilson_interval(rates, table["image_count"])
    return pd.DataFrame(
        {
            "victim": victim,
            "norm": norm,
            "budget": list(budgets),
            "effective_budget": table["effective_budget"],
            "images": table["image_count"],
            "left_out": total_image_count - table["image_count"],
            "robust": table["robust_count"],
            "robust_rate": rates,
            "robust_low": lower_bounds,
            "robust_high": upper_bounds,
            "white_box_images": table["white_box_count"],
            "note": table["note"],
        }
    )


def _find_misclassification_budgets(rows: pd.DataFrame) -> np.ndarray:
    """Return the minimum budget at which each image is misclassified: -inf if the clean image is, inf if never."""
    distances = rows["distance"].where(rows["fooled"], np.inf).where(rows["is_correct"], -np.inf)
    return distances[~rows["error"]].groupby(rows["image_id"]).min().to_numpy()


def _find_error_budgets(rows: pd.DataFrame, cells: pd.DataFrame, image_count: int) -> np.ndarray:
    """Return the minimum budget at which the victim has non-finite values for each image, or inf."""
    error_rows = rows[rows["error"] & (rows["white_box"] | rows["distance"].notna())]
    cell_budgets = cells["effective_epsilon"].fillna(0).where(cells["is_in_norm"], np.inf).to_numpy()
    row_budgets = np.fmin(error_rows["distance"], cell_budgets[error_rows["cell_index"]])
    error_budgets = np.full(image_count, np.inf)
    np.minimum.at(error_budgets, error_rows["image_id"].to_numpy(), row_budgets)
    return error_budgets


def _find_tested_ranges(rows: pd.DataFrame, cells: pd.DataFrame, image_count: int) -> list[_TestedRange]:
    """Return the range of budgets that each cell in the norm tests on one victim. Equal ranges are merged."""
    cell_indices = rows["cell_index"].to_numpy()
    is_white_box = rows["white_box"].to_numpy()
    is_completed = ~(rows["error"].to_numpy() | (rows["gradient_vanished"].to_numpy() & is_white_box))
    has_rows = np.bincount(cell_indices, minlength=len(cells)) > 0
    is_white_box_cell = np.bincount(cell_indices[is_white_box], minlength=len(cells)) > 0
    max_distances = np.full(len(cells), np.nan)
    np.fmax.at(max_distances, cell_indices, rows["distance"].to_numpy())

    epsilons = cells["effective_epsilon"].to_numpy(float)
    is_search = np.isnan(epsilons)
    # The extent of a failed minimum-norm search is unknown, unless the attack declares a search limit.
    declared_limits = cells["search_limit"].to_numpy(float)
    search_limits = np.where(is_white_box_cell & ~np.isnan(declared_limits), declared_limits, max_distances)
    min_budgets = np.where(is_search, 0, epsilons)
    max_budgets = np.where(is_search, search_limits, epsilons)
    # A search that requires a margin skips the smaller perturbations that already cause a misclassification.
    skips_budgets = is_white_box_cell & is_search & cells["requires_margin"].to_numpy(bool)
    has_range = has_rows & cells["is_in_norm"].to_numpy() & ~skips_budgets & ~np.isnan(max_budgets)

    is_untargeted = cells["goal"].isin(_ANY_CLASS_GOALS)
    cell_ranges = np.column_stack([min_budgets, max_budgets, is_untargeted, cells["quantization_step"]])
    ranges, inverse_indices = np.unique(cell_ranges[has_range], axis=0, return_inverse=True)
    range_indices = np.zeros(len(cells), int)
    range_indices[has_range] = inverse_indices.ravel()

    def create_image_masks(is_selected: np.ndarray) -> np.ndarray:
        row_mask = has_range[cell_indices] & is_selected
        masks = np.zeros((len(ranges), image_count), bool)
        masks[range_indices[cell_indices[row_mask]], rows["image_id"].to_numpy()[row_mask]] = True
        return masks

    all_masks = map(create_image_masks, (np.ones_like(is_completed), is_completed, is_completed & is_white_box))
    return [
        _TestedRange(min_budget, max_budget, bool(untargeted), step, *masks)
        for (min_budget, max_budget, untargeted, step), *masks in zip(ranges.tolist(), *all_masks, strict=True)
    ]


def _evaluate_budget(
    budget: float, norm: str, tested_ranges: list[_TestedRange], is_fooled: np.ndarray, has_error: np.ndarray
) -> _BudgetResult:
    matching_ranges = [
        tested_range for tested_range in tested_ranges if tested_range.contains_budget(budget) or not budget
    ]
    is_attempted = np.zeros_like(is_fooled)
    is_completed = np.zeros_like(is_fooled)
    is_white_box = np.zeros_like(is_fooled)
    for tested_range in matching_ranges:
        is_attempted |= tested_range.is_attempted
        is_completed |= tested_range.is_completed
        is_white_box |= tested_range.is_white_box
    # The clean accuracy requires no attack, and an accuracy of 0 applies to every larger budget.
    if not budget or is_fooled.all():
        return _BudgetResult(budget, len(is_fooled), int((~is_fooled).sum()), int(is_white_box.sum()), "")
    if not matching_ranges:
        note = f"No attack in {norm.capitalize()} tested this budget.{_describe_tested_budgets(tested_ranges)}"
        return _BudgetResult(budget, 0, np.nan, 0, note)

    is_robust = is_completed & ~is_fooled & ~has_error
    is_included = is_robust | (is_attempted & is_fooled)
    image_count = int(is_included.sum())
    notes = []
    if unverified_count := int((is_robust & ~is_white_box).sum()):
        scope = f" on {unverified_count:,} of {image_count:,} images" if is_white_box.any() else ""
        notes.append(f"No white-box attack ran{scope}, {OVERESTIMATE_WARNING}")
    if not any(tested_range.is_untargeted for tested_range in matching_ranges):
        notes.append(f"Only targeted attacks ran, {OVERESTIMATE_WARNING}")
    if unresolved_count := int((is_attempted & ~is_included).sum()):
        notes.append(f"{unresolved_count:,} images are excluded because of non-finite values or a vanished gradient.")
    effective_budget = max(tested_range.quantize_budget(budget) for tested_range in matching_ranges)
    if _add_tolerance(effective_budget) < budget:
        notes.append(f"The examples are quantized, so this is the accuracy at {format_number(effective_budget, 4)}.")
    white_box_count = int((is_white_box & is_included).sum())
    return _BudgetResult(effective_budget, image_count, int(is_robust.sum()), white_box_count, " ".join(notes))


def _describe_tested_budgets(tested_ranges: list[_TestedRange]) -> str:
    fixed_budgets = sorted({tested_range.min_budget for tested_range in tested_ranges if tested_range.min_budget})
    descriptions = [format_number(budget, 6) for budget in fixed_budgets]
    search_limits = [
        tested_range.max_budget for tested_range in tested_ranges if tested_range.max_budget > tested_range.min_budget
    ]
    if search_limits:
        descriptions.insert(0, f"up to {format_number(max(search_limits), 6)}")
    if len(descriptions) > _MAX_LISTED_BUDGET_COUNT:
        descriptions[_MAX_LISTED_BUDGET_COUNT:] = ["..."]
    return f" The tested budgets are {', '.join(descriptions)}." if descriptions else ""
