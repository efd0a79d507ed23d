"""Comparison of measured values with published values."""

import analysis
from tests.analysis.synthetic_results import create_kappa_rows, create_results


def compare_with_published(table, *rows):
    return analysis.beside_published(create_results(*rows, config={"published": {"paper": "A paper", "table": table}}))


def test_published_row_matches_its_cell_and_victim():
    table = compare_with_published(
        "label, victim, kappa, success, l2\ntransfer, v, 5, 80\nwhite-box, , 0, 99, 1.5\nnot run, v, 7, 1",
        *create_kappa_rows(0, "1111", victim="s", l2=2.0),
        *create_kappa_rows(0, "1000", victim="v", l2=2.0),
        *create_kappa_rows(5, "1111", victim="s", l2=2.0),
        *create_kappa_rows(5, "1110", victim="v", l2=2.0),
    ).set_index("published_as")
    columns = ["victim", "kappa", "counted", "success_rate", "published_success_percent"]
    assert table[columns].values.tolist() == [["v", 5, 4, 0.75, 80], ["s", 0, 4, 1, 99]]
    assert table.loc["white-box", ["l2", "published_l2"]].tolist() == [2, 1.5]


def test_published_row_matches_its_case():
    rows = [
        {"goal": "all", "victim": "s", "index": 0, "target": target, "status": "success", "l2": distance}
        for target, distance in {1: 1.0, 2: 3.0}.items()
    ]
    table = compare_with_published("label,case,distance,success\nx,worst,2.6,90\nx,best,1.4,100", *rows)
    columns = ["case", "distance", "published_distance", "success_rate"]
    assert table[columns].values.tolist() == [["worst", 3, 2.6, 1], ["best", 1, 1.4, 1]]
