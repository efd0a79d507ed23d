from types import SimpleNamespace

import numpy as np
import pytest

import analysis
from analysis.metrics.ranking import _compute_median_columns, _compute_rate_columns, _resample_medians
from tests.analysis.synthetic_results import create_kappa_rows, create_results


def create_rows(kappa, successful_indices, image_count=60, **values):
    pattern = "".join("1" if index in successful_indices else "0" for index in range(image_count))
    return create_kappa_rows(kappa, pattern, **values)


@pytest.fixture(scope="module")
def ranking():
    return analysis.rank_cells(create_results(*create_rows(0, range(10)), *create_rows(1, range(50))))


def test_better_cell_is_confirmed_with_the_interval_of_compare(ranking):
    results = create_results(*create_rows(0, range(10)), *create_rows(1, range(50)))
    expected = analysis.compare(results.where(indices=ranking.confirmation_indices), {"kappa": 1}, {"kappa": 0})
    assert ranking.table["kappa"].tolist() == [1, 0]
    assert ranking.table["selection"].tolist() == [(ranking.selection_indices < bound).mean() for bound in (50, 10)]
    for name in ("difference", "difference_low", "difference_high"):
        assert ranking.table[name][1] == pytest.approx(expected[name][0])
    assert ranking.is_confirmed


def test_confirmation_images_do_not_choose_the_winner(ranking):
    rows = create_rows(0, ranking.selection_indices[:1]) + create_rows(1, ranking.confirmation_indices)
    misled_ranking = analysis.rank_cells(create_results(*rows))
    assert misled_ranking.table["kappa"].tolist() == [0, 1]
    assert misled_ranking.table["difference"][1] == -1
    assert not misled_ranking.is_confirmed


def test_split_is_by_image_and_stable_when_images_are_added(ranking):
    rows = [
        row
        for kappa, success_count in enumerate((10, 50))
        for seed in (0, 1)
        for victim in ("v", "w")
        for row in create_rows(kappa, range(success_count), image_count=90, seed=seed, victim=victim)
    ]
    results = create_results(*rows)
    larger_ranking = analysis.rank_cells(results)
    assert sorted([*larger_ranking.selection_indices, *larger_ranking.confirmation_indices]) == list(range(90))
    assert set(larger_ranking.confirmation_indices) & set(range(60)) == set(ranking.confirmation_indices)
    assert set(analysis.rank_cells(results, seed=1).confirmation_indices) != set(larger_ranking.confirmation_indices)
    # Four identical rows per image are no more evidence than one.
    table = analysis.rank_cells(results.where(indices=range(60))).table
    assert table["seeds"].tolist() == [2, 2]
    assert table["difference_low"][1] == pytest.approx(ranking.table["difference_low"][1])


def test_only_rows_that_every_cell_counts_are_compared():
    ranking = analysis.rank_cells(create_results(*create_rows(0, range(20, 60)), *create_rows(1, [], image_count=20)))
    assert ranking.table["selection"].tolist() == [0, 0]
    assert ranking.excluded_row_count == 40


def test_seed_count_is_that_of_the_compared_rows():
    rows = create_rows(0, range(60)) + create_rows(0, [], seed=1) + create_rows(1, [])
    table = analysis.rank_cells(create_results(*rows)).table
    assert (table["selection"].tolist(), table["seeds"].tolist()) == ([1, 0], [1, 1])


def test_ensemble_source_is_not_a_default_victim():
    rows = [
        row
        for victim in ("s", "t+u", "v")
        for kappa, source in [(0, "s"), (1, "s"), (0, "t+u")]
        for row in create_rows(kappa, [], source=source, victim=victim)
    ]
    results = create_results(*rows)
    manifest = results.runs.manifests[0]
    manifest.groups["t+u"].members[:] = ["t", "u"]
    manifest.plans.append(SimpleNamespace(source="t+u"))
    assert analysis.rank_cells(results.where(source="s")).victims == ["v"]


def test_default_victims_are_black_box_for_every_cell():
    rows = create_rows(0, range(60), victim="s") + create_rows(1, [], victim="s")
    results = create_results(*rows, *create_rows(0, []), *create_rows(1, range(20)))
    for ranking, victims, kappa in [
        (analysis.rank_cells(results), ["v"], 1),
        (analysis.rank_cells(results, victims="s"), ["s"], 0),
        (analysis.rank_cells(results.where(victims="s")), [], 0),
    ]:
        assert (ranking.victims, ranking.table["kappa"][0]) == (victims, kappa)


def test_failure_counts_as_an_infinite_distance():
    rows = create_rows(0, range(5), victim="s", l2=0.5) + create_rows(1, range(60), victim="s", l2=2.0)
    results = create_results(*rows, *create_rows(2, range(60), victim="s", l2=1.0))
    ranking = analysis.rank_cells(results, "l2")
    assert ranking.table["confirmation"].tolist() == [1, 2, np.inf]
    assert ranking.table["difference_high"].tolist()[1:] == [-1, -np.inf]
    assert ranking.is_confirmed
    assert not analysis.rank_cells(results.where(indices=range(10, 24)), "l2").is_confirmed


def test_resampled_medians_are_those_of_whole_images():
    distances = np.random.default_rng(1).random((2, 60))
    image_ids = np.arange(60) % 25
    weights = np.random.default_rng(0).multinomial(25, np.full(25, 1 / 25), 20)
    expected = [np.median(distances.repeat(image_weights[image_ids], axis=1), axis=1) for image_weights in weights]
    np.testing.assert_allclose(_resample_medians(distances, image_ids)[:, :20].T, expected)


@pytest.mark.parametrize("is_rate", [True, False])
def test_coverage_of_a_nonzero_difference_with_correlated_rows(is_rate):
    generator = np.random.default_rng(0)
    image_indices = np.arange(40).repeat(3)
    # Shifting a normal score by this many standard deviations changes its rate from 50% to 75%.
    shift = 0.67449 * 1.5
    covered_count = 0
    for _ in range(300):
        image_scores = generator.normal(size=40) + generator.normal(size=(2, 40))
        scores = image_scores[:, image_indices] + 0.5 * generator.normal(size=(2, 120)) + [[shift], [0]]
        table = (
            _compute_rate_columns(scores > 0, image_indices)
            if is_rate
            else _compute_median_columns(scores, image_indices)
        )
        covered_count += table["difference_low"][1] <= (0.25 if is_rate else shift) <= table["difference_high"][1]
    assert 0.92 <= covered_count / 300 <= 0.99


@pytest.mark.parametrize(
    ("second_rows", "arguments", "message"),
    [
        (create_rows(0, [], seed=1), {}, "two or more cells"),
        (create_rows(1, [], image_count=1), {}, "too few to split"),
        (create_rows(1, [], counted=False), {}, "0 counted images in common"),
        (create_rows(1, [], goal="all", target=1), {}, "goals all, untargeted cannot be ranked"),
        (create_rows(1, []), {"metric": "hit_target"}, "cannot be ranked by hit_target"),
        (create_rows(1, []), {"metric": "speed"}, "metric must be one of"),
        (create_rows(1, []), {"victims": ["x"]}, "no victim 'x'"),
        (create_rows(1, []), {"confirmation_fraction": 1}, "between 0 and 1"),
    ],
)
def test_invalid_ranking_is_rejected(second_rows, arguments, message):
    with pytest.raises(analysis.ResultsError, match=message):
        analysis.rank_cells(create_results(*create_rows(0, []), *second_rows), **arguments)
