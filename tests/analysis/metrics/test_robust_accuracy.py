"""Robust accuracy, compared with values computed by hand."""

import numpy as np
import pytest

import analysis
from tests.analysis.synthetic_results import create_outcome_rows, create_results

# Replaces NaN, so that lists of rates can be compared with ==.
UNTESTED = -1
# The default victim is `v`.
WHITE_BOX_LINF = {"source": "v", "norm": "linf"}


def create_budget_rows(epsilon, pattern, **shared_values):
    return create_outcome_rows(pattern, settings={"epsilon": epsilon}, linf=epsilon, **WHITE_BOX_LINF, **shared_values)


def compute_rates(results, budgets, norm="linf"):
    return analysis.robust_accuracy(results, norm, budgets)["robust_rate"].fillna(UNTESTED).tolist()


@pytest.fixture(scope="module")
def minimum_norm_results():
    misclassified_row = {"counted": False, "clean_prediction": 1, **WHITE_BOX_LINF}
    error_row = {"index": 10, "counted": False, "error": True, **WHITE_BOX_LINF}
    transfer_rows = [{"index": 7, "fooled": True, "linf": 0.5}, {"index": 0, "fooled": True, "linf": 0.1}]
    return create_results(
        *create_outcome_rows("1111", linf=0.3, **WHITE_BOX_LINF),
        *create_outcome_rows("0000", **WHITE_BOX_LINF),
        misclassified_row,
        misclassified_row,
        error_row,
        *transfer_rows,
    )


@pytest.fixture(scope="module")
def fixed_budget_results():
    return create_results(*create_budget_rows(0.05, "1000"), *create_budget_rows(0.2, "0110"))


def test_examples_of_all_sources_count_up_to_maximum_distance(minimum_norm_results):
    assert compute_rates(minimum_norm_results, [0, 0.1, 0.299, 0.3, 1]) == [0.8, 0.7, 0.7, 0.4, UNTESTED]


def test_clean_accuracy_excludes_image_with_error(minimum_norm_results):
    row = analysis.robust_accuracy(minimum_norm_results, "linf", [0]).iloc[0]
    assert row[["images", "left_out", "note"]].tolist() == [10, 1, ""]


def test_fixed_budget_attack_tests_only_its_epsilon_and_norm(fixed_budget_results):
    rates = compute_rates(fixed_budget_results, [0, 0.01, 0.05, 0.1, 0.2, 0.3])
    assert rates == [1, UNTESTED, 0.75, UNTESTED, 0.25, UNTESTED]
    assert compute_rates(fixed_budget_results, [0.05], "l2") == [UNTESTED]


def test_default_budgets_are_tested_budgets(fixed_budget_results):
    assert analysis.robust_accuracy(fixed_budget_results, "linf")["budget"].tolist() == [0, 0.05, 0.2]


def test_note_of_untested_budget_lists_tested_budgets(fixed_budget_results):
    note = analysis.robust_accuracy(fixed_budget_results, "linf", [0.3])["note"].item()
    assert "tested budgets are 0.05, 0.2" in note


def test_zero_accuracy_applies_to_larger_budgets():
    assert compute_rates(create_results(*create_budget_rows(0.1, "11")), [0.05, 0.1, 0.5]) == [UNTESTED, 0, 0]


def test_images_not_attacked_at_budget_are_excluded():
    results = create_results(*create_budget_rows(0.05, "000011"), *create_budget_rows(0.3, "10"))
    row = analysis.robust_accuracy(results, "linf", [0.3]).iloc[0]
    assert row[["images", "robust", "left_out"]].tolist() == [2, 1, 4]


@pytest.mark.parametrize("failure_values", [{"error": True, "counted": False}, {"gradient_vanished": True}])
def test_stopped_attack_is_not_evidence_of_robustness(failure_values):
    results = create_results(
        *create_budget_rows(0.05, "0000"),
        *create_budget_rows(0.3, "10"),
        *create_budget_rows(0.3, "00", **failure_values),
    )
    table = analysis.robust_accuracy(results, "linf", [0.05, 0.3])
    assert table[["robust", "left_out"]].values.tolist() == [[4, 0], [1, 2]]


@pytest.mark.parametrize("source", ["s", "v"], ids=["transfer", "unconfirmed-success"])
def test_correctly_classified_examples_test_only_their_own_distance(source):
    results = create_results(*create_outcome_rows("100", l2=0.5, source=source, status="success"))
    assert compute_rates(results, [0.4, 0.5, 3], "l2") == [1, 2 / 3, UNTESTED]
    has_note = "No white-box attack ran," in analysis.robust_accuracy(results, "l2", [0.5])["note"].item()
    assert has_note == (source == "s")
    has_finding = "success does not hold" in set(analysis.findings(results)["kind"])
    assert has_finding == (source == "v")


def test_search_with_required_margin_does_not_test_smaller_budgets():
    results = create_results(*create_outcome_rows("11", l2=2.0, source="v", settings={"kappa": 20.0}))
    assert compute_rates(results, [1, 2], "l2") == [UNTESTED, 0]


def test_quantized_search_reports_effective_budget():
    rows = [{"linf": level / 255, "fooled": True, "levels": 256, **WHITE_BOX_LINF} for level in (7, 8)]
    table = analysis.robust_accuracy(create_results(*rows), "linf", [7 / 255, 0.031])
    assert np.allclose(table["effective_budget"], 7 / 255)
    assert table["note"].str.contains("at 7/255").tolist() == [False, True]


def test_failed_search_without_limit_tests_no_budget():
    results = create_results(*create_outcome_rows("00", source="v"))
    assert compute_rates(results, [0, 0.1, 28], "l2") == [1, UNTESTED, UNTESTED]


def test_failed_search_tests_budgets_up_to_its_limit():
    rows = create_outcome_rows("00", settings={"kappa": 0.0, "largest_epsilon": 0.1}, **WHITE_BOX_LINF)
    assert compute_rates(create_results(*rows), [0.1, 0.2]) == [1, UNTESTED]
