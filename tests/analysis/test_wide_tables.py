"""Matrices as papers print them."""

import io

import pandas as pd
import pytest

import analysis
from analysis.tables import readable
from tests.analysis.synthetic_results import create_outcome_rows, create_results

PATTERNS = {
    "s_1": {"s_1": "1111", "s_2": "1110", "v": "1000", "w": "1100"},
    "s_2": {"s_1": "0000", "s_2": "1111", "v": "1100", "w": "1111"},
}


def create_matrix(patterns_by_source):
    rows = []
    for source, patterns in patterns_by_source.items():
        for victim, pattern in patterns.items():
            rows += create_outcome_rows(pattern, source=source, victim=victim)
    return analysis.transfer_matrix(create_results(*rows))


def read_csv(frame):
    return pd.read_csv(io.StringIO(analysis.to_csv(frame)))


def test_matrix_has_one_column_per_victim_and_means_without_white_box():
    table = readable(create_matrix(PATTERNS))
    assert list(table) == ["source", "s_1", "s_2", "v", "w", "black-box mean", "held-out mean"]
    assert table.values.tolist() == [
        ["s_1", "100.0*", "75.0", "25.0", "50.0", "50.0", "37.5"],
        ["s_2", "0.0", "100.0*", "50.0", "100.0", "50.0", "75.0"],
    ]


def test_latex_keeps_underscores_and_defines_the_means():
    latex = analysis.to_latex(create_matrix(PATTERNS))
    assert r"source & s\_1 & s\_2 & v & w & black-box mean & held-out mean \\" in latex
    assert "without white-box entries, so rows with different sources average different victims" in latex
    assert "white-box in no row (v, w)" in latex


def test_csv_is_numeric_and_lists_white_box_victims():
    assert read_csv(create_matrix(PATTERNS)).iloc[0].tolist() == ["s_1", 1, 0.75, 0.25, 0.5, 0.5, 0.375, "s_1"]


def test_csv_escapes_headings_and_permits_a_victim_named_like_a_column():
    header = analysis.to_csv(create_matrix({"s": {"=1+1": "1", "source": "0"}})).splitlines()[0]
    assert header == "source,'=1+1,source,black-box mean"


@pytest.mark.parametrize("patterns", [{"v": "1100"}, {"v": "1100", "w": "11"}], ids=["absent-victim", "fewer-images"])
def test_mean_is_omitted_unless_all_victims_scored_the_same_images(patterns):
    table = readable(create_matrix({"s": {"v": "1000", "w": "1100"}, "t": patterns}))
    assert table["black-box mean"].tolist() == ["37.5", "-"]


def test_row_on_other_images_has_a_footnote():
    rows = [
        {"source": source, "victim": victim, "index": index}
        for source, index in (("s", 0), ("t", 0), ("u", 1))
        for victim in "vw"
    ]
    table = readable(analysis.transfer_matrix(create_results(*rows)))
    assert table["black-box mean"].tolist() == table["v"].tolist() == ["0.0", "0.0", "0.0 (1)"]
    assert table.attrs["notes"][-1].startswith("(1) Not the same images")


def test_only_an_ensemble_that_is_a_source_has_no_column():
    patterns = dict.fromkeys(("a", "a+b", "c+d"), "10")
    assert list(create_matrix({"a": patterns, "a+b": patterns})["rate"]) == ["a", "c+d"]


def test_transfer_table_has_a_row_for_each_attack_in_numeric_order():
    results = create_results(*({"settings": {"epsilon": level / 255}, "fooled": level > 8} for level in (16, 8)))
    assert readable(analysis.compute_transfer_table(results)).values.tolist() == [
        ["a (epsilon 8/255)", "s", "0.0"],
        ["a (epsilon 16/255)", "s", "100.0"],
    ]


def test_cells_with_equal_stored_settings_have_separate_rows():
    results = create_results({"seed": 0}, {"seed": 1, "fooled": True})
    results.tables.cells["seed"] = 0
    assert sorted(analysis.compute_transfer_table(results)["rate"]["v"]) == [0, 1]


def test_accuracy_matrix_has_one_column_per_budget_and_marks_models_without_a_white_box_attack():
    rows = []
    for level, pattern in ((16, "0110"), (8, "1000")):
        values = {"settings": {"epsilon": level / 255, "norm": "linf"}, "linf": level / 255}
        rows += create_outcome_rows(pattern, victim="s", **values) + create_outcome_rows("0000", **values)
    table = readable(analysis.compute_accuracy_matrix(create_results(*rows)))
    assert list(table) == ["model", "clean", "Linf 8/255", "Linf 16/255"]
    assert table.values.tolist() == [["s", "100.0", "75.0", "25.0"], ["v", "100.0", "100.0 (1)", "100.0 (1)"]]
    assert table.attrs["notes"][-1].startswith("(1) No white-box attack ran")


def test_attack_column_keeps_its_underscores():
    results = create_results({"attack": "my_attack", "victim": "s", "settings": {"epsilon": 0.1}})
    assert "my_attack %" in readable(analysis.compute_robustness_table(results))


def test_accuracy_over_fewer_images_has_a_footnote():
    rows = []
    for epsilon, pattern in ((0.1, "1000"), (0.2, "10")):
        rows += create_outcome_rows(pattern, victim="s", settings={"epsilon": epsilon}, l2=epsilon)
    table = readable(analysis.compute_accuracy_matrix(create_results(*rows)))
    assert table.values.tolist() == [["s", "100.0", "75.0", "50.0 (1)"]]
    assert table.attrs["notes"][-1] == "(1) The rate is over 2 of 4 images."


def test_accuracy_caption_does_not_claim_that_every_attack_ran_for_every_entry():
    rows = [{"attack": "a", "settings": {"epsilon": 0.1}}, {"attack": "b", "settings": {"epsilon": 0.2}}]
    matrix = analysis.compute_accuracy_matrix(create_results(*(row | {"victim": "s"} for row in rows)))
    assert matrix.attrs["caption"].endswith("which may differ between entries: a, b.")


def test_one_quantity_of_a_matrix_keeps_the_underscores_of_victims():
    assert list(readable(create_matrix(PATTERNS)["rate"])) == ["source", "s_1", "s_2", "v", "w"]


def test_stacked_matrix_has_the_counts_and_intervals_in_csv():
    row = read_csv(create_matrix(PATTERNS).stack()).iloc[1]
    assert row[["source", "victim", "hits", "counted"]].tolist() == ["s_1", "s_2", 3, 4]
    assert row[["low", "high"]].tolist() == pytest.approx([0.3006, 0.9544], abs=1e-4)


def test_unfinished_entries_have_the_footnote_even_if_they_are_the_majority():
    table = readable(create_matrix({"s": {"v": "10"}, "t": {"v": "10"}, "u": {"v": "1000"}}))
    assert table["v"].tolist() == ["50.0 (1)", "50.0 (1)", "25.0"]
