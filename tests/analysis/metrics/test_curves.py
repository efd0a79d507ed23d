"""Arrangement of rates as curves."""

import pytest

import analysis
from tests.analysis.synthetic_results import create_results


def create_curves(settings_list, axis=None):
    return analysis.curves(create_results(*({"settings": settings} for settings in settings_list)).rates(), axis)


def test_curve_does_not_pool_cells():
    curves = create_curves({"steps": steps, "kappa": kappa} for kappa in (10.0, 5.0) for steps in (1, 2))
    assert [(curve.axis, curve.rows["x"].tolist()) for curve in curves] == [("kappa", [5, 10])] * 2
    assert [curve.title for curve in curves] == [f"a (steps {steps}) from s, goal untargeted" for steps in (1, 2)]


def test_step_size_splits_curve_unless_proportional_to_epsilon():
    proportional_settings = [{"epsilon": epsilon, "steps": 40, "step_size": epsilon / 20} for epsilon in (0, 0.1, 0.3)]
    assert len(create_curves(proportional_settings)) == 1
    assert len(create_curves([*proportional_settings, {"epsilon": 0.3, "steps": 40, "step_size": 0.1}])) == 4


def test_unknown_axis_is_rejected():
    with pytest.raises(analysis.ResultsError, match="no attack has a numeric setting 'kapa'"):
        create_curves([{"kappa": 0.0}], axis="kapa")


def test_unbounded_cell_is_not_joined_to_the_curve():
    curves = create_curves({"epsilon": epsilon, "norm": "linf"} for epsilon in (1.0, 0.1, 0.3))
    assert [curve.rows["x"].tolist() for curve in curves] == [[0.1, 0.3], [1.0]]
    assert curves[1].title.endswith("unbounded")
