"""The labels of attacks."""

import analysis
from analysis.metrics.titles import create_attack_titles
from analysis.tables import readable
from tests.analysis.synthetic_results import create_results


def test_titles_show_non_default_settings_but_not_derived_ones(project, skip_figures):
    project.config["attacks"] = [{"name": "pgd", "epsilon": ["8/255", "16/255"], "steps": 3, "restarts": 1}]
    assert project.run().exit_code == 0
    results = analysis.load(project.output)
    expected_titles = {"pgd (epsilon 8/255, steps 3)", "pgd (epsilon 16/255, steps 3)"}
    assert set(create_attack_titles(results.cells)) == expected_titles
    table = analysis.compute_robustness_table(results)
    assert "pgd_rate" in table
    assert "pgd (steps 3) %" in readable(table)


def test_titles_of_an_earlier_release_show_the_configured_settings():
    config = {"attacks": [{"name": "a", "steps": 3}, {"name": "b", "restarts": 2}]}
    results = create_results({"settings": {"steps": 3, "restarts": 1}}, config=config)
    assert create_attack_titles(results.cells) == ["a (steps 3)"]


def test_titles_are_distinct_without_a_record_of_the_defaults():
    results = create_results(*({"settings": {"steps": steps, "restarts": 1}} for steps in (3, 4)))
    assert sorted(create_attack_titles(results.cells)) == ["a (steps 3)", "a (steps 4)"]


def test_automatic_setting_is_shown_only_if_nothing_else_distinguishes_cells():
    rows = [{"settings": {"method": "cfm", "reference_pool": "a1"}}, {"settings": {"method": "mi"}}]
    assert sorted(create_attack_titles(create_results(*rows).cells)) == ["a (method cfm)", "a (method mi)"]
    titles = create_attack_titles(create_results(*rows, {"settings": {"method": "cfm", "reference_pool": "b2"}}).cells)
    assert len(set(titles)) == 3


def create_step_size_results():
    settings = [{"epsilon": epsilon, "steps": 10, "step_size": epsilon / 4} for epsilon in (0.1, 0.2)]
    config = {"attacks": [{"name": "a", "step_size": "epsilon/4"}]}
    return create_results(*({"settings": values, "victim": "s"} for values in settings), config=config)


def test_titles_show_a_configured_step_size_that_is_proportional_to_epsilon():
    expected_titles = ["a (epsilon 0.1, step_size 0.025)", "a (epsilon 0.2, step_size 0.05)"]
    assert sorted(create_attack_titles(create_step_size_results().cells)) == expected_titles


def test_heading_of_several_budgets_omits_their_step_sizes():
    assert "a %" in readable(analysis.compute_robustness_table(create_step_size_results()))


def test_curve_title_shows_a_default_epsilon():
    results = create_results(*({"settings": {"epsilon": 0.3, "steps": steps}} for steps in (1, 2)))
    assert [curve.title for curve in analysis.curves(results.rates())] == ["a (epsilon 0.3) from s, goal untargeted"]
