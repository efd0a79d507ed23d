"""Transfer metrics, compared with values computed by hand."""

import pytest

import analysis
from tests.analysis.synthetic_results import create_kappa_rows, create_results


@pytest.fixture(scope="module")
def kappa_results():
    rows = [
        *create_kappa_rows(0, "0" * 20),
        *create_kappa_rows(10, "1" * 12 + "0" * 8),
        *create_kappa_rows(20, "1" * 20),
        *create_kappa_rows(0, "1" * 20, victim="s"),
    ]
    return create_results(*(row | {"clean_margin": -5.0} for row in rows))


@pytest.fixture(scope="module")
def matrix_results():
    return create_results(
        *create_kappa_rows(0, "11", source="a", victim="a"),
        *create_kappa_rows(0, "10", source="a", victim="b"),
        *create_kappa_rows(0, "00", source="b", victim="a"),
        *create_kappa_rows(0, "11", source="b", victim="b"),
        *create_kappa_rows(5, "1"),
    )


def test_least_kappa_finds_minimum_kappa_for_rate_and_lower_bound(kappa_results):
    ((_, row),) = analysis.least_kappa(kappa_results, 0.6).iterrows()
    assert row[["victim", "kappa", "relative_kappa", "success", "sure_kappa"]].tolist() == ["v", 10, 2, 12, 20]


def test_least_kappa_is_nan_if_rate_is_not_reached(kappa_results):
    assert analysis.least_kappa(kappa_results.where(kappa=[0, 10]), 0.7)["kappa"].isna().tolist() == [True]


def test_relative_kappa_is_divided_by_clean_margin(kappa_results):
    (curve,) = analysis.curves(analysis.transfer_rates(kappa_results), "relative_kappa")
    assert curve.rows["x"].tolist() == [0, 2, 4]


def test_transfer_matrix_has_rate_for_each_source_and_victim(matrix_results):
    matrix = analysis.transfer_matrix(matrix_results, kappa=0)
    assert matrix["rate"].values.tolist() == [[1, 0.5], [0, 1]]
    assert matrix["white_box"].values.tolist() == [[True, False], [False, True]]


def test_transfer_matrix_rejects_several_configurations(matrix_results):
    with pytest.raises(analysis.ResultsError, match="requires one attack configuration, got 2"):
        analysis.transfer_matrix(matrix_results)


def test_pareto_front_contains_non_dominated_cells():
    points = [("1000", 1.0), ("1110", 2.0), ("1100", 3.0), ("1110", 3.5), ("1111", 4.0), ("1110", 2.0), ("0000", 0.1)]
    rows = [row for kappa, (pattern, l2) in enumerate(points) for row in create_kappa_rows(kappa, pattern, l2=l2)]
    assert sorted(analysis.pareto_front(create_results(*rows)).query("on_front")["kappa"]) == [0, 1, 4, 5]
