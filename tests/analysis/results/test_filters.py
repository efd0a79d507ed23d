"""Selection of cells, images and victims."""

import pytest

import analysis
from analysis.results.filters import parse_filter_arguments
from tests.analysis.synthetic_results import create_kappa_rows, create_results


@pytest.fixture(scope="module")
def results():
    return create_results(
        *(row for kappa in (0, 5) for victim in "vw" for row in create_kappa_rows(kappa, "110", victim=victim))
    )


def test_where_selects_cells_images_and_victims(results):
    subset = results.where(kappa=5, victims="w", indices=[1, 2])
    assert subset.rates()[["kappa", "victim", "fooled", "counted"]].values.tolist() == [[5, "w", 1, 2]]
    assert (len(subset.examples), len(subset.verdicts), len(results.verdicts)) == (2, 2, 12)


@pytest.mark.parametrize(
    ("filters", "expected_message"),
    [
        ({"kapa": 5}, "no column or setting 'kapa'"),
        ({"kappa": 7}, "no stored row"),
        ({"victims": "x"}, "no victim 'x'"),
    ],
)
def test_where_rejects_invalid_filter(results, filters, expected_message):
    with pytest.raises(analysis.ResultsError, match=expected_message):
        results.where(**filters)


@pytest.mark.parametrize(
    "argument", ["epsilon=16/255", "epsilon=[16/255,0.5]", "step_size=1.6/255", "epsilon=0.06274509804"]
)
def test_filter_accepts_the_notation_of_labels(argument):
    rows = [{"settings": {"epsilon": level / 255, "step_size": level / 255 * 0.1}} for level in (8, 16)]
    subset = create_results(*rows).where(**parse_filter_arguments([argument]))
    assert subset.cells["epsilon"].tolist() == [16 / 255]


def test_where_accepts_a_fraction_as_a_string():
    results = create_results(*({"settings": {"epsilon": level / 255}} for level in (8, 16)))
    assert results.where(epsilon="8/255").cells["epsilon"].tolist() == [8 / 255]


def test_large_integers_match_exactly():
    results = create_results({"seed": 10**12}, {"seed": 10**12 + 1})
    assert results.where(seed=10**12).cells["seed"].tolist() == [10**12]


@pytest.mark.parametrize("filters", [{"kappa": 5}, {"victims": "w"}, {"indices": [2]}])
def test_rates_of_a_subset_do_not_depend_on_cached_rates(filters):
    results = create_results(*create_kappa_rows(0, "110"), *create_kappa_rows(5, "100", victim="w"))
    expected_rates = results.where(**filters).rates()
    results.rates()
    assert results.where(**filters).rates().equals(expected_rates)
