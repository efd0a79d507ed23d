"""Paired comparison of two cells."""

import math

import pytest

import analysis
from tests.analysis.synthetic_results import create_kappa_rows, create_results


@pytest.fixture(scope="module")
def results():
    return create_results(*create_kappa_rows(1, "111111100011", l2=3.0), *create_kappa_rows(0, "1110000100", l2=2.0))


def test_comparison_uses_shared_images(results):
    ((_, row),) = analysis.compare(results, {"kappa": 1}, {"kappa": 0}).iterrows()
    assert row[["counted", "first", "second", "both", "first_l2", "second_l2"]].tolist() == [10, 7, 4, 3, 3, 2]


def test_difference_has_bonett_price_interval(results):
    ((_, row),) = analysis.compare(results, {"kappa": 1}, {"kappa": 0}).iterrows()
    # The discordant counts are 4 and 1 of 10, so the adjusted proportions are 5/12 and 2/12.
    half_width = 1.959964 * math.sqrt((7 / 12 - 1 / 16) / 12)
    expected_values = [0.3, 0.25 - half_width, 0.25 + half_width]
    assert row[["difference", "difference_low", "difference_high"]].tolist() == pytest.approx(expected_values)


def test_ambiguous_cell_selector_is_rejected(results):
    with pytest.raises(analysis.ResultsError, match="matches 2 cells"):
        analysis.compare(results, {"attack": "a"}, {"kappa": 0})
