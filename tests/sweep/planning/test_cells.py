"""The default of `levels` must not reduce an attack's budget, which would overstate robustness."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import analysis
import sweep
from analysis.export import export
from analysis.tables import readable
from tests.linear_models import create_affine_model

pytestmark = pytest.mark.usefixtures("skip_figures")

EPSILON_GRID = "attacks=[{name: fgsm, epsilon: [0.001, 7/255, 0.031, 8/255]}]"
EPSILON_BETWEEN_LEVELS = "attacks=[{name: fgsm, epsilon: 0.031}]"


@pytest.fixture
def run_sweep(project):
    """Attack one 8-bit pixel at level 100. The decision boundary, at level 107.5, is between 7/255 and 0.031 away."""
    np.savez(project.directory / "data.npz", images=np.full((1, 1, 1, 1), 100, np.uint8), labels=[0])
    models = {"linear": create_affine_model([[0], [255]], [0, -107.5])}
    return lambda *overrides: sweep.run(project.save_config(), overrides, models=models)


def test_default_levels_preserve_the_configured_epsilon(run_sweep):
    results = run_sweep(EPSILON_GRID)
    (curve,) = analysis.curves(results.rates())
    assert curve.rows["fooled"].tolist() == [0, 0, 1, 1]
    assert curve.rows["levels"].fillna(0).tolist() == [0, 256, 0, 256]
    assert results.examples["linf"].tolist() == pytest.approx(results.examples["epsilon"].tolist(), abs=1e-7)


def test_export_preserves_quantized_and_unquantized_pixels(run_sweep, tmp_path):
    destination = tmp_path / "export"
    assert export(run_sweep(EPSILON_GRID), destination) == 4
    file_names = pd.read_csv(destination / "index.csv").sort_values("epsilon")["file"].tolist()
    assert np.load(destination / file_names[2]).item() == pytest.approx(100 / 255 + 0.031)
    assert np.array(Image.open(destination / file_names[3])).item() == 108


def test_l2_budget_is_not_quantized_by_default(run_sweep):
    results = run_sweep("attacks=[{name: fgsm, norm: l2, epsilon: 0.031}]")
    assert results.examples["l2"].item() == pytest.approx(0.031)
    assert results.rates()["fooled"].item() == 1


def test_explicit_levels_report_the_effective_epsilon(run_sweep, capsys):
    results = run_sweep(EPSILON_BETWEEN_LEVELS, "levels=256")
    stdout = capsys.readouterr().out
    assert "effective epsilon" in stdout
    assert "7/255" in stdout
    assert results.rates()["effective_epsilon"].item() == pytest.approx(7 / 255)
    assert "effective epsilon 7/255" in readable(results.rates())["attack"].item()
    accuracy = analysis.robust_accuracy(results, "linf", [7 / 255, 0.031])
    assert accuracy["robust_rate"].fillna(-1).tolist() == [1, -1]


def test_different_levels_are_separate_cells_and_curves(run_sweep):
    run_sweep(EPSILON_BETWEEN_LEVELS, "levels=256")
    rates = run_sweep(EPSILON_BETWEEN_LEVELS).rates()
    assert rates[["levels", "fooled"]].fillna(0).values.tolist() == [[256, 0], [0, 1]]
    assert len(analysis.curves(rates)) == 2
