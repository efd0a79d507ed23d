"""The table of clean and robust accuracy by attack."""

import io

import pandas as pd
import pytest

import analysis
from analysis.report.sections import create_sections
from tests.analysis.synthetic_results import create_outcome_rows, create_results

MISCLASSIFIED_VALUES = {"clean_prediction": 1, "counted": False}


def create_budget_rows(attack, pattern, epsilon=0.1, norm="linf", settings=None, **shared_values):
    values = {"attack": attack, "victim": "s", "settings": {"epsilon": epsilon, "norm": norm, **(settings or {})}}
    return create_outcome_rows(pattern, **values | {norm: epsilon} | shared_values)


def compute_table(*rows, **arguments):
    return analysis.compute_robustness_table(create_results(*rows), **arguments)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_worst_case_is_per_image_and_denominators_include_misclassified_images(norm):
    rows = create_budget_rows("a", "11000", norm=norm) + create_budget_rows("b", "10100", norm=norm)
    rows[0] |= MISCLASSIFIED_VALUES
    rows[5] |= MISCLASSIFIED_VALUES
    (row,) = compute_table(*rows).to_dict("records")
    assert (row["model"], row["norm"], row["budget"], row["images"], row["note"]) == ("s", norm, 0.1, 5, "")
    assert [row[f"{name}_rate"] for name in ("clean", "a", "b", "worst_case")] == [0.8, 0.6, 0.6, 0.4]
    assert (row["worst_case_low"], row["worst_case_high"]) == pytest.approx((0.1176, 0.7693), abs=1e-4)


def test_other_budgets_and_sources_affect_only_the_worst_case():
    table = compute_table(
        *create_budget_rows("a", "1000", epsilon=0.1),
        *create_budget_rows("a", "0100", epsilon=0.2),
        *create_budget_rows("a", "0010", epsilon=0.2, source="other"),
    )
    assert table[["budget", "a", "worst_case"]].to_numpy().tolist() == [[0.1, 3, 3], [0.2, 3, 1]]


@pytest.mark.parametrize("failure_values", [{"error": True, "counted": False}, {"gradient_vanished": True}])
def test_stopped_attack_is_not_counted_as_robust(failure_values):
    rows = create_budget_rows("a", "0010") + create_budget_rows("b", "0000")
    rows[0] |= failure_values
    (row,) = compute_table(*rows).to_dict("records")
    assert (row["a"], row["a_rate"]) == (2, 2 / 3)
    assert "The rate is over 3 of 4 images." in row["note"].partition("worst_case")[0]


def test_attack_with_only_errors_has_no_rate():
    table = compute_table(*create_budget_rows("a", "00", error=True, counted=False), *create_budget_rows("b", "00"))
    assert table[["a_rate", "worst_case_rate"]].isna().all(axis=None)
    assert table["note"].item().startswith("a: The rate is over 0 of 2 images.")


def test_unfinished_cell_has_a_note():
    table = compute_table(*create_budget_rows("a", "00"), *create_budget_rows("b", "0000"))
    assert table["note"].item() == "a: The rate is over 2 of 4 images."


def test_different_settings_have_separate_columns():
    table = compute_table(
        *create_budget_rows("a", "00", settings={"effort": 1}),
        *create_budget_rows("a", "10", settings={"effort": 10}, epsilon=0.2),
    )
    assert table["a (effort 1)_rate"].tolist() == pytest.approx([1, float("nan")], nan_ok=True)
    assert table["a (effort 10)_rate"].tolist() == pytest.approx([float("nan"), 0.5], nan_ok=True)


def test_minimum_norm_attack_is_evaluated_at_the_given_budgets():
    rows = [{"victim": "s", "fooled": True, "l2": distance} for distance in (0.1, 0.2, 0.3, 0.4)]
    assert compute_table(*rows).empty
    assert compute_table(*rows, norm="l2", budgets=[0.1, 0.3])["a_rate"].tolist() == [0.75, 0.25]


def test_unbounded_cell_has_no_row_or_column():
    table = compute_table(*create_budget_rows("a", "10", norm="l1"), *create_budget_rows("b", "11", epsilon=1.0))
    assert list(analysis.tables.readable(table)) == [
        "model",
        "norm",
        "budget",
        "images",
        "clean %",
        "a %",
        "worst case %",
    ]
    assert table["norm"].tolist() == ["l1"]


def test_budgets_require_a_norm():
    with pytest.raises(analysis.ResultsError, match="requires norm"):
        compute_table(*create_budget_rows("a", "10"), budgets=[0.1])


def test_table_converts_to_csv_and_latex():
    table = compute_table(*create_budget_rows("a", "1000"))
    assert pd.read_csv(io.StringIO(analysis.to_csv(table)))["worst_case_rate"].item() == 0.75
    expected_line = r"s & linf & 0.1 & 4 & 100.0 [51.0, 100.0] & 75.0 [30.1, 95.4] & 75.0 [30.1, 95.4] \\"
    assert expected_line in analysis.to_latex(table)


def test_report_section_shows_the_table_and_its_notes():
    results = create_results(*create_budget_rows("a", "00"), *create_budget_rows("b", "0000"))
    section = next(section for section in create_sections(results) if section.name == "robustness")
    assert section.displayed_table.equals(analysis.compute_robustness_table(results))
    assert "a: The rate is over 2 of 4 images." in analysis.to_latex(section.displayed_table)
