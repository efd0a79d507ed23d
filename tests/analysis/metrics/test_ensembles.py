"""Ensemble metrics, compared with values computed by hand."""

import pytest

import analysis
from tests.analysis.synthetic_results import create_outcome_rows, create_results


@pytest.fixture(scope="module")
def results():
    """The victim is `v`, so the source `a+v` is white-box."""
    patterns = {"a": "1000", "b": "0000", "a+b": "1110", "a+v": "1111"}
    return create_results(
        *(row for source, pattern in patterns.items() for row in create_outcome_rows(pattern, source=source))
    )


def test_transfer_rates_exclude_white_box_source(results):
    assert analysis.transfer_rates(results)["source"].tolist() == ["a", "a+b", "b"]


def test_ensemble_size_pools_sources_that_are_not_white_box(results):
    table = analysis.by_ensemble_size(results)
    assert table[["size", "sources", "success", "counted"]].values.tolist() == [[1, 2, 1, 8], [2, 1, 3, 4]]


def test_contributions_pair_sources_that_are_not_white_box(results):
    table = analysis.contributions(results)[["member", "pairs", "with", "without", "difference"]]
    assert table.values.tolist() == [["a", 1, 3, 0, 0.75], ["b", 1, 3, 1, 0.5]]


def test_overlap_is_intersection_over_union():
    results = create_results(
        *create_outcome_rows("11100000", victim="v"),
        *create_outcome_rows("01111000", victim="w"),
        *create_outcome_rows("11111111", victim="s"),
    )
    ((_, row),) = analysis.overlap(results).iterrows()
    assert row[["victim", "other", "counted", "either", "both", "both_rate"]].tolist() == ["v", "w", 8, 5, 2, 0.4]
    assert row["both_if_independent"] == pytest.approx((3 / 16) / (7 / 8 - 3 / 16))
