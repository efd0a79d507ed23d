"""The tables and figures of the report's sections."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import analysis
from analysis.report.main_result import choose_main_table
from analysis.report.sections import create_sections
from tests.analysis.synthetic_results import create_kappa_rows, create_results

OUTCOME_VALUES = [
    {},
    {"status": "success", "fooled": True, "l0": 1.0, "l1": 1.0, "l2": 1.0, "linf": 1.0, "forward_passes": 9},
    {"status": "success", "fooled": True, "counted": False, "clean_prediction": 1, "l2": 0.0, "clean_margin": 1.0},
    {"status": "error", "error": True, "counted": False},
    {"status": "skipped", "counted": False},
]
ROW_STRATEGY = st.builds(
    lambda outcome_values, goal_values, **other_values: outcome_values | goal_values | other_values,
    st.sampled_from(OUTCOME_VALUES),
    st.sampled_from([{}, {"goal": "all", "target": 1, "hit_target": False}]),
    settings=st.sampled_from([{"kappa": 0.0}, {"kappa": 5.0}]),
    source=st.sampled_from(["s", "s+t"]),
    victim=st.sampled_from("svw"),
    norm=st.sampled_from(["l2", "l0"]),
)


@settings(max_examples=15)
@given(st.lists(ROW_STRATEGY, min_size=1, max_size=12))
def test_sections_and_findings_support_any_combination_of_rows(rows):
    results = create_results(*rows)
    latex_tables = {section.name: analysis.to_latex(section.displayed_table) for section in create_sections(results)}
    assert latex_tables["rates"].count(r"\\") == 1 + len(results.rates())
    assert ("errors" in set(analysis.findings(results)["kind"])) == any(row.get("error") for row in rows)


def test_published_figure_includes_only_points_of_its_goal():
    table = "label,victim,goal,kappa,success\nx,v,untargeted,0,20\nx,v,random,0,3\nx,v,,5,80"
    config = {"published": {"paper": "A paper", "table": table}}
    results = create_results(*create_kappa_rows(0, "10"), *create_kappa_rows(5, "10"), config=config)
    (figure,) = next(create_sections(results)).figures
    assert figure.axes[0].lines[-1].get_xydata().tolist() == [[0, 0.2], [5, 0.8]]


def test_omitted_figures_are_listed_and_single_points_are_counted(monkeypatch):
    monkeypatch.setattr("analysis.report.sections.MAX_FIGURE_COUNT", 1)
    rows = [row for source in "st" for kappa in (0, 5) for row in create_kappa_rows(kappa, "1", source=source)]
    results = create_results(*rows, *create_kappa_rows(0, "1", source="u"))
    section = next(section for section in create_sections(results) if section.name == "rates")
    assert len(section.figures) == 1
    assert section.omitted_figure_titles == ["a from t, goal untargeted"]
    assert section.notes == ["Cells that have no curve, because it would have one point or only seeds: 1."]


@pytest.mark.parametrize(
    ("settings", "victims", "expected_name"),
    [
        ({"epsilon": 0.1}, "st", "accuracy"),
        ({"epsilon": 0.1}, "stv", "transfer"),
        ({"kappa": 0.0}, "st", "transfer"),
    ],
)
def test_main_table_fits_the_sweep(settings, victims, expected_name):
    results = create_results(
        *({"settings": settings, "source": source, "victim": victim} for source in "st" for victim in victims)
    )
    assert choose_main_table(results, [section.name for section in create_sections(results)]) == expected_name


def test_pareto_front_of_one_budget_has_a_note_instead_of_a_figure():
    values = {"settings": {"epsilon": 0.5}, "fooled": True, "l2": 0.5}
    results = create_results(*({"source": source, **values} for source in "st"))
    section = next(section for section in create_sections(results) if section.name == "pareto")
    assert not section.figures
    assert section.notes == ["Goal untargeted has no figure in L2, because it has only one distance."]


def test_seeds_are_not_joined_by_a_line():
    sections = create_sections(create_results({"seed": 0}, {"seed": 1}))
    section = next(section for section in sections if section.name == "rates")
    assert (section.figures, section.notes[0][-3:]) == ([], " 2.")


def test_matrices_of_different_seeds_have_different_captions():
    results = create_results(*({"seed": seed, "source": source} for seed in (0, 1) for source in "st"))
    section = next(section for section in create_sections(results) if section.name == "matrix")
    for seed, matrix in zip((0, 1), section.figure_tables, strict=True):
        assert f"of a (seed {seed}), goal untargeted" in analysis.to_latex(matrix)
