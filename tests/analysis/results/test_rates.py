"""Success rates, compared with values computed by hand."""

import pandas as pd
import pytest
from scipy.stats import binomtest

import analysis
from tests.analysis.synthetic_results import create_outcome_rows, create_results, write_results

INTERVAL_COLUMNS = ["fooled_low", "fooled_high"]
INDEPENDENT_ROWS = [{"index": index, "fooled": index < 3} for index in range(10)]
EXCLUDED_ROW = {"counted": False, "fooled": True, "l2": 9.0}


def compute_rate_row(*rows, pool_seeds=False):
    ((_, rate_row),) = create_results(*rows).rates(pool_seeds).iterrows()
    return rate_row


def test_failure_is_included_in_rate_but_not_in_mean_distance():
    row = compute_rate_row({"fooled": True, "l2": 0.1}, {"fooled": True, "l2": 0.3}, {})
    assert (row["fooled_rate"], row["mean_l2"]) == pytest.approx((2 / 3, 0.2))


def test_untargeted_cell_has_no_hit_target_rate():
    assert pd.isna(compute_rate_row({"fooled": True})["hit_target_rate"])


def test_rate_and_interval_are_computed_over_all_rows():
    row = compute_rate_row(*create_outcome_rows("11" + "0" * 33))
    assert (row["fooled"], row["counted"], row["fooled_rate"]) == (2, 35, 2 / 35)
    assert row[INTERVAL_COLUMNS].tolist() == pytest.approx(binomtest(2, 35).proportion_ci(method="wilson"))


def test_excluded_rows_are_counted_by_reason():
    skipped_row = EXCLUDED_ROW | {"status": "skipped"}
    error_row = EXCLUDED_ROW | {"status": "error", "error": True}
    row = compute_rate_row({}, EXCLUDED_ROW, skipped_row, error_row)
    assert row[["counted", "fooled", "misclassified", "skipped", "errors"]].tolist() == [1, 0, 1, 1, 1]
    assert pd.isna(row["mean_l2"])


def test_rate_is_nan_without_counted_rows():
    assert pd.isna(compute_rate_row(EXCLUDED_ROW)["fooled_rate"])


def test_targeted_mean_distance_includes_only_target_hits():
    targeted_row = {"goal": "random", "target": 1, "fooled": True}
    row = compute_rate_row(
        targeted_row | {"hit_target": True, "l2": 1.0}, targeted_row | {"hit_target": False, "l2": 5.0}
    )
    assert row[["hit_target_rate", "fooled_rate", "mean_l2"]].tolist() == [0.5, 1, 1]


def test_source_success_is_reported_with_transfer_success():
    row = compute_rate_row(*create_outcome_rows("1000", status="success"), {})
    assert row[["success_rate", "source_success_rate"]].tolist() == [0.2, 0.8]


def test_correlated_targets_do_not_narrow_interval():
    rows = [row | {"target": target, "goal": "all"} for row in INDEPENDENT_ROWS for target in range(9)]
    expected_interval = compute_rate_row(*INDEPENDENT_ROWS)[INTERVAL_COLUMNS].tolist()
    assert compute_rate_row(*rows)[INTERVAL_COLUMNS].tolist() == pytest.approx(expected_interval)


def test_seeds_are_not_pooled_by_default():
    assert len(create_results(*({"seed": seed} for seed in range(3))).rates()) == 3


def test_correlated_seeds_do_not_narrow_pooled_interval():
    row = compute_rate_row(*(row | {"seed": seed} for row in INDEPENDENT_ROWS for seed in range(3)), pool_seeds=True)
    assert row[["counted", "images", "seeds"]].tolist() == [30, 10, 3]
    expected_interval = compute_rate_row(*INDEPENDENT_ROWS)[INTERVAL_COLUMNS].tolist()
    assert row[INTERVAL_COLUMNS].tolist() == pytest.approx(expected_interval)


@pytest.mark.parametrize(
    ("argument", "manifest_value", "expected_counts"),
    [(None, False, [1, 3]), (True, False, [2, 4]), (None, True, [2, 4])],
)
def test_unfiltered_rate_includes_misclassified_images(argument, manifest_value, expected_counts):
    rows = [*create_outcome_rows("100"), {"counted": False, "fooled": True}, {"counted": False, "status": "skipped"}]
    results = analysis.load(write_results(*rows, unfiltered=manifest_value), unfiltered=argument)
    assert results.rates()[["fooled", "counted"]].values.tolist() == [expected_counts]


def test_output_without_rows_is_rejected():
    with pytest.raises(analysis.ResultsError, match="no scored example"):
        create_results().rates()
