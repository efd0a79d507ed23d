"""Attack performance on the source, compared with values computed by hand."""

import pytest

import analysis
from tests.analysis.synthetic_results import create_results


def create_source_row(l2, **values):
    """Return a white-box row, which is a failure if `l2` is None."""
    return {"victim": "s", "l2": l2, "status": "success" if l2 else "failed"} | values


def test_cases_aggregate_targets_of_complete_images():
    distances_by_image = [(1.0, 3.0), (2.0, None), (None, None), (4.0, 6.0), (9.0,)]
    rows = [
        create_source_row(l2, goal="all", index=index, target=target)
        for index, distances in enumerate(distances_by_image)
        for target, l2 in enumerate(distances, start=1)
    ]
    table = analysis.cases(create_results(*rows)).set_index("case").loc[["best", "average", "worst"]]
    assert table[["source_success", "counted", "left_out"]].values.tolist() == [[3, 4, 1], [5, 8, 1], [2, 4, 1]]
    assert table["mean_distance"].tolist() == pytest.approx([7 / 3, 16 / 5, 4.5])


def test_relative_distance_uses_rows_that_all_cells_solve():
    rows = [
        create_source_row(l2, settings={"kappa": 0.0, "steps": step_count}, forward_passes=step_count)
        for step_count, distances in {10: [3.0, None], 100: [2.0, 8.0]}.items()
        for l2 in distances
    ]
    table = analysis.effort(create_results(*rows))
    columns = ["source_success_rate", "mean_distance", "mean_forward_passes", "common", "relative_distance"]
    assert table[columns].values.tolist() == [[0.5, 3, 10, 1, 1.5], [1, 5, 100, 1, 1]]


@pytest.mark.parametrize("compute_table", [analysis.cases, analysis.effort])
def test_column_names_are_consistent_with_rates(compute_table):
    rows = [create_source_row(1.0, goal="all", index=0, target=target, norm="elastic") for target in (1, 2)]
    table = compute_table(create_results(*rows))
    assert set(table["distance_norm"]) == {"l1"}
    assert not {"distance", "success", "success_rate", "success_low", "success_high"} & set(table)
