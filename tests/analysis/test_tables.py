"""CSV and LaTeX output."""

import io

import pandas as pd
import pytest

import analysis
from tests.analysis.synthetic_results import create_outcome_rows, create_results


@pytest.fixture(scope="module")
def rates():
    return create_results(*create_outcome_rows("10", victim="=a_b&<c>", source="@s")).rates()


def test_csv_escapes_formulas(rates):
    table = pd.read_csv(io.StringIO(analysis.to_csv(rates)))
    assert table[["victim", "source", "members"]].values.tolist() == [["'=a_b&<c>", "'@s", "'@s"]]


def test_csv_has_full_precision(rates):
    table = pd.read_csv(io.StringIO(analysis.to_csv(rates)))
    assert table["fooled_low"][0] == pytest.approx(rates["fooled_low"][0], rel=1e-12)


def test_latex_escapes_special_characters(rates):
    latex = analysis.to_latex(rates)
    assert r"=a\_b\&\textless{}c\textgreater{}" in latex
    assert r"fooled \%" in latex


def test_latex_shows_rate_with_interval_in_percent(rates):
    assert "50.0 [9.5, 90.5]" in analysis.to_latex(rates)
