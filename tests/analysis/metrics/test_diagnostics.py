"""Findings that indicate a weak evaluation."""

import re

import pytest

import analysis
from analysis.storage.migrations import derive_attack_properties
from tests.analysis.stored_outputs import FORMAT_1_OUTPUT
from tests.analysis.synthetic_results import create_kappa_rows, create_outcome_rows, create_results

UPPER_BOUND = "search on c at its upper bound"
LOWER_BOUND = "search on c at its lower bound"


def create_search_rows(pattern, c, kappa=0.0, search_steps=9, **shared_values):
    settings = {"kappa": kappa, "initial_c": 0.001, "search_steps": search_steps}
    return create_outcome_rows(pattern, victim="s", l2=1.0, c=c, settings=settings, **shared_values)


def create_budget_rows(epsilon, pattern, **shared_values):
    return create_outcome_rows(pattern * 10, victim="s", settings={"epsilon": epsilon}, **shared_values)


@pytest.mark.parametrize(
    "rows",
    [
        [*create_search_rows("1" * 39, c=0.5, kappa=20.0), *create_search_rows("0", c=1e5, kappa=20.0)],
        [
            *create_budget_rows(0.1, "100"),
            *create_budget_rows(0.3, "110"),
            *create_budget_rows(0.3, "100", source="other"),
        ],
    ],
    ids=["rare-search-failure", "fixed-budget"],
)
def test_valid_evaluation_has_no_findings(rows):
    assert analysis.findings(create_results(*rows)).empty


@pytest.mark.parametrize(
    ("expected_kind", "rows"),
    [
        ("vanished gradients", create_budget_rows(0.3, "000", gradient_vanished=True)),
        ("transfer beats white-box", create_budget_rows(0.3, "100") + create_budget_rows(0.3, "111", source="other")),
        ("success falls as epsilon grows", create_budget_rows(0.1, "111") + create_budget_rows(0.3, "100")),
        (UPPER_BOUND, create_search_rows("00", c=0.1, kappa=20.0, search_steps=3)),
        (UPPER_BOUND, create_search_rows("11", c=1e5)),
        (LOWER_BOUND, create_search_rows("11", c=0.001 / 256)),
        (LOWER_BOUND, create_search_rows("11", c=0.001 * 256, attack="lbfgs")),
        ("kappa out of reach", create_search_rows("00", c=1e5, kappa=70.0)),
        ("kappa out of reach", create_kappa_rows(70, "10", victim="s")),
        ("errors", [{"error": True, "counted": False}]),
    ],
)
def test_weak_evaluation_has_one_finding(expected_kind, rows):
    ((_, finding),) = analysis.findings(create_results(*rows)).iterrows()
    assert finding["kind"] == expected_kind
    assert "from s" in finding["message"]
    assert finding["next_step"]


def test_stored_attack_properties_take_precedence_over_derived_ones():
    rows = create_search_rows("11", c=0.001 * 8)
    results = create_results(*rows)
    assert analysis.findings(results).empty
    properties = {
        "requires_margin": False,
        "search_limit": None,
        "constant_weights_distance": True,
        "constant_update_count": 3,
    }
    results = create_results(*rows, attack_properties={results.cells["cell_id"].item(): properties})
    assert analysis.findings(results)["kind"].tolist() == [LOWER_BOUND]


def test_only_pgd_on_distilled_model_has_vanished_gradients():
    results = analysis.load(FORMAT_1_OUTPUT)
    cells = analysis.findings(results).query("kind == 'vanished gradients'").merge(results.cells)
    assert set(zip(cells["attack"], cells["source"], strict=True)) == {("pgd", "mnist-cw-distilled")}


def test_stored_minnorm_sweep_has_no_findings():
    assert analysis.findings(analysis.load(FORMAT_1_OUTPUT).where(attack="minnorm")).empty


def find_gradient_free_messages(rows, stages_by_attack):
    properties = {
        cell["cell_id"]: derive_attack_properties(cell["attack"], {}).to_dict()
        | {"gradient_free_stages": stages_by_attack.get(cell["attack"], [])}
        for cell in create_results(*rows).cells.to_dict("records")
    }
    table = analysis.findings(create_results(*rows, attack_properties=properties))
    return table.loc[table["kind"] == "a gradient-free attack beats the gradient attacks", "message"].tolist()


@pytest.mark.parametrize(
    ("gradient_rows", "expected_frequencies"),
    [
        (create_budget_rows(0.3, "101"), ["10 of 30"]),
        (create_budget_rows(0.3, "110"), []),
        (create_budget_rows(0.3, "100") + create_budget_rows(0.3, "010", attack="b"), []),
        (create_budget_rows(0.1, "000"), []),
        ([], []),
    ],
    ids=["additional-successes", "equal-successes", "union-of-gradient-attacks", "other-budget", "no-gradient-attack"],
)
def test_gradient_free_cell_is_compared_with_gradient_cells_per_image(gradient_rows, expected_frequencies):
    rows = [*gradient_rows, *create_budget_rows(0.3, "110", attack="search")]
    messages = find_gradient_free_messages(rows, {"search": [None]})
    assert re.findall(r"in (\d+ of \d+) rows", " ".join(messages)) == expected_frequencies


@pytest.mark.parametrize(
    ("stage_values", "expected_count"),
    [({"stage": "search"}, 1), ({"stage": "ascent"}, 0), ({"stage": "search", "clean_prediction": 1}, 0)],
    ids=["gradient-free-stage", "gradient-stage", "misclassified-image"],
)
def test_gradient_free_stage_is_reported(stage_values, expected_count):
    rows = create_budget_rows(0.3, "100")
    rows[0] |= stage_values
    assert len(find_gradient_free_messages(rows, {"a": ["search"]})) == expected_count


@pytest.mark.parametrize(
    ("norm", "epsilon", "pattern", "expected_count"),
    [
        ("linf", 1.0, "110", 1),
        ("linf", 1.0, "111", 0),
        ("linf", 0.9, "110", 0),
        ("l2", 1.5, "110", 1),
        ("l2", 1.4, "110", 0),
        ("l1", 2.0, "110", 1),
        ("l1", 1.9, "110", 0),
    ],
)
def test_failure_is_reported_if_epsilon_permits_every_two_pixel_image(norm, epsilon, pattern, expected_count):
    table = analysis.findings(create_results(*create_budget_rows(epsilon, pattern, norm=norm)))
    assert table["kind"].tolist() == ["an unbounded attack does not reach 0%"] * expected_count


@pytest.mark.parametrize(
    ("attack", "settings", "expected_attacks"),
    [
        ("minnorm", {"kappa": 0.0}, {"square"}),
        ("maxmargin", {"epsilon": 0.1}, {"square"}),
        ("cw_l2", {"kappa": 0.0}, {"minnorm", "square"}),
        ("pgd", {"epsilon": 0.1}, {"maxmargin", "square"}),
    ],
)
def test_advice_on_vanished_gradients_fits_the_attack(attack, settings, expected_attacks):
    rows = create_outcome_rows("00", attack=attack, settings=settings, victim="s", gradient_vanished=True)
    next_step = analysis.findings(create_results(*rows))["next_step"].item()
    assert set(re.findall("minnorm|maxmargin|square", next_step)) == expected_attacks


def test_advice_names_only_settings_of_the_attack():
    next_step = analysis.findings(create_results(*create_search_rows("11", c=1e5)))["next_step"].item()
    assert "Increase initial_c or search_steps." in next_step


def test_decreasing_success_is_reported_for_an_unbounded_epsilon():
    rows = create_budget_rows(0.1, "111", norm="linf") + create_budget_rows(1.0, "100", norm="linf")
    assert "success falls as epsilon grows" in set(analysis.findings(create_results(*rows))["kind"])


@pytest.mark.parametrize("norm", ["l0", "l1", "elastic"])
def test_advice_omits_square_for_a_norm_that_it_does_not_support(norm):
    rows = create_outcome_rows("00", norm=norm, victim="s", gradient_vanished=True)
    assert re.findall("minnorm|square", analysis.findings(create_results(*rows))["next_step"].item()) == ["minnorm"]
