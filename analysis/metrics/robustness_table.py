"""The table of clean and robust accuracy for a paper. `robust_accuracy.py` defines which images count as robust."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from analysis.intervals import get_rate_columns
from analysis.metrics.attack_properties import get_distance_norm
from analysis.metrics.matrices import create_matrix
from analysis.metrics.robust_accuracy import compute_victim_accuracy, describe_cells, get_victim_rows, robust_accuracy
from analysis.metrics.titles import create_attack_titles
from analysis.metrics.validation import check_norm
from analysis.notation import format_budget
from analysis.results.natural_order import rank_model_names
from analysis.results.results import Results
from analysis.storage.errors import ResultsError


def compute_robustness_table(
    results: Results, norm: str | None = None, budgets: Sequence[float] | None = None
) -> pd.DataFrame:
    """Compute each model's clean accuracy, its accuracy under each attack, and the per-image worst case.

    Every rate follows the rules of `robust_accuracy`. An attack's columns use only its untargeted cell on that model
    at that budget, and are NaN without one. The worst case uses the examples of all sources, attacks and budgets.

    Args:
        results: The results to aggregate.
        norm: `l0`, `l1`, `l2` or `linf`. By default, every norm of a fixed-budget attack.
        budgets: They require `norm`. By default, the effective epsilons of the untargeted cells, except those that
            permit every image.

    Returns:
        One row for each `model`, `norm` and `budget`. `clean`, each attack's title and `worst_case` are counts of
        correctly classified images, each also with `_rate`, `_low` and `_high`. `images` is the denominator of
        `clean`. `note` names each rate that has another denominator or another limitation.

    Raises:
        ResultsError: `norm` is invalid, or `budgets` is given without it.
    """
    cells, budgets_by_norm = _select_cells(results, norm, budgets)
    # The column names have only the distinguishing settings, so that code can refer to them.
    attack_titles = _create_titles(cells.drop(columns="non_default_settings"))
    records: list[dict[str, Any]] = []
    for budget_norm, norm_budgets in budgets_by_norm.items():
        described_cells = describe_cells(results, budget_norm).assign(title=attack_titles)
        for model in results.victims:
            records += _iterate_model_records(results, described_cells, model, budget_norm, norm_budgets)

    table = pd.DataFrame(records)
    tested_titles = sorted(title for title in set(attack_titles) if f"{title}_rate" in table)
    columns = ["model", "norm", "budget", "images"]
    for name in ("clean", *tested_titles, "worst_case"):
        columns += [name, *get_rate_columns(name)]
    table = table.reindex(columns=[*columns, "note"])
    table.attrs["headings"] = dict(zip(attack_titles, _create_titles(cells), strict=True))
    return table.sort_values(["model", "norm"], key=rank_model_names, kind="stable", ignore_index=True)


def compute_accuracy_matrix(
    results: Results, norm: str | None = None, budgets: Sequence[float] | None = None
) -> pd.DataFrame:
    """Return the clean and worst-case accuracy, with a row for each model and a column for each budget.

    Args:
        results: The results to aggregate.
        norm: As in `compute_robustness_table`.
        budgets: As in `compute_robustness_table`.

    Returns:
        A frame with two column levels. `matrix["rate"]` has the columns `clean` and, for example, `Linf 8/255`. The
        other matrices are `low`, `high`, `hits`, `counted` and `note`. It is empty if there is no budget.

    Raises:
        ResultsError: `norm` is invalid, or `budgets` is given without it.
    """
    cells, budgets_by_norm = _select_cells(results, norm, budgets)
    tables = [robust_accuracy(results, name, [0, *values]) for name, values in budgets_by_norm.items()]
    if not tables:
        return pd.DataFrame()
    table = pd.concat(tables)
    labels = [format_budget(*key) if key[1] else "clean" for key in zip(table["norm"], table["budget"], strict=True)]
    table = table.assign(model=table["victim"], budget=labels).drop_duplicates(["model", "budget"])
    image_count = results.tables.examples["index"].nunique()
    table["note"] = [_create_note(accuracy, image_count) for accuracy in table.to_dict("records")]
    matrix = create_matrix(table.rename(columns={"images": "counted"}), ["model"], "budget", "robust", "note")
    matrix.attrs["caption"] = "Accuracy in %, as the worst case per image over all stored attacks and sources."
    if attack_titles := sorted(set(_create_titles(cells))):
        label = "White-box attack" if len(attack_titles) == 1 else "White-box attacks, which may differ between entries"
        matrix.attrs["caption"] += f" {label}: {', '.join(attack_titles)}."
    return matrix


def _select_cells(
    results: Results, norm: str | None, budgets: Sequence[float] | None
) -> tuple[pd.DataFrame, dict[str, list[float]]]:
    """Return the untargeted cells that the table uses, and its budgets by norm."""
    if norm is not None:
        check_norm(norm)
    elif budgets is not None:
        raise ResultsError(f"budgets={list(budgets)} requires norm, such as norm='linf'")
    cells = results.cells
    cells["distance_norm"] = cells["norm"].map(get_distance_norm)
    cells = cells[(cells["goal"] == "untargeted") & cells["source"].isin(results.victims)]
    if norm is not None:
        cells = cells[cells["distance_norm"] == norm]
    if norm is not None and budgets is not None:
        budgets_by_norm = {norm: list(budgets)}
    else:
        cells = cells[~cells["unbounded"]]
        norm_groups = cells.dropna(subset="effective_epsilon").groupby("distance_norm")
        budgets_by_norm = {str(name): sorted(set(group["effective_epsilon"])) for name, group in norm_groups}
    return cells[cells["distance_norm"].isin(budgets_by_norm)], budgets_by_norm


def _create_titles(cells: pd.DataFrame) -> pd.Series:
    return pd.Series(create_attack_titles(cells, omitted_settings=("norm", "epsilon")), cells.index)


def list_notes(table: pd.DataFrame) -> list[str]:
    """Return each non-empty `note` of the result of `compute_robustness_table`, with its model and budget."""
    return [
        f"{row['model']} at {format_budget(row['norm'], row['budget'])}, {row['note']}"
        for row in table.to_dict("records")
        if row["note"]
    ]


def _iterate_model_records(
    results: Results, cells: pd.DataFrame, model: str, norm: str, budgets: list[float]
) -> Iterator[dict[str, Any]]:
    rows = get_victim_rows(results, model, norm)
    clean, *worst_cases = compute_victim_accuracy(rows, cells, model, norm, [0, *budgets]).to_dict("records")
    model_cells = cells[(cells["source"] == model) & cells["is_in_norm"] & cells["title"].notna()]
    # A search that requires a margin tests no budget.
    is_search = model_cells["epsilon"].isna() & ~model_cells["requires_margin"]
    for budget, worst_case in zip(budgets, worst_cases, strict=True):
        accuracies = {"clean": clean}
        is_tested = is_search | np.isclose(model_cells["effective_epsilon"], budget, rtol=1e-6, atol=0)
        for title, attack_cells in model_cells[is_tested].groupby("title"):
            attack_rows = rows[rows["cell_index"].isin(attack_cells.index)]
            if len(attack_rows):
                attack_table = compute_victim_accuracy(attack_rows, cells, model, norm, [budget])
                accuracies[str(title)] = attack_table.to_dict("records")[0]
        accuracies["worst_case"] = worst_case
        yield {"model": model, "norm": norm, "budget": budget} | _merge_accuracies(accuracies)


def _merge_accuracies(accuracies: dict[str, dict[Any, Any]]) -> dict[str, Any]:
    """Merge rows of `robust_accuracy`, which are keyed by column name, into the columns of one row."""
    image_count = accuracies["clean"]["images"]
    record = {"images": image_count}
    notes = []
    for name, accuracy in accuracies.items():
        record |= {f"{name}{suffix}": accuracy[f"robust{suffix}"] for suffix in ("", "_rate", "_low", "_high")}
        note = _create_note(accuracy, image_count)
        if name == "clean" and accuracy["left_out"]:
            note += f" {accuracy['left_out']:,} images are excluded, because all their rows are errors or skipped."
        if note:
            notes.append(f"{name}: {note.lstrip()}")
    return record | {"note": " ".join(notes)}


def _create_note(accuracy: dict[Any, Any], image_count: int) -> str:
    """Return the note of a row of `robust_accuracy`, followed by its denominator unless that is `image_count`."""
    if accuracy["images"] == image_count or pd.isna(accuracy["robust"]):
        return str(accuracy["note"])
    return f"{accuracy['note']} The rate is over {accuracy['images']:,} of {image_count:,} images.".lstrip()
