"""Paired comparison of two runs."""

import io
import math
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import analysis
from analysis.storage.schema import TABLE_SCHEMAS
from tests.analysis.commands import invoke_command
from tests.analysis.synthetic_results import (
    create_group_values,
    create_kappa_rows,
    create_outcome_rows,
    create_results,
    write_results,
)


def create_grid(epsilons, step_count, **shared_values):
    settings = [{"epsilon": epsilon, "steps": step_count, "step_size": epsilon / step_count} for epsilon in epsilons]
    return create_results(*({"settings": values, **shared_values} for values in settings))


@pytest.fixture(scope="module")
def outputs():
    first_rows = create_outcome_rows("111111100011", settings={"steps": 100}, l2=3.0)
    return write_results(*first_rows), write_results(*create_outcome_rows("1110000100", settings={"steps": 10}, l2=2.0))


def test_difference_is_paired_on_shared_images(outputs):
    table = analysis.compare_runs(*map(analysis.load, outputs))
    ((_, row),) = table.iterrows()
    columns = ["attack", "counted", "first", "second", "both", "first_distance", "second_distance"]
    assert row[columns].tolist() == ["a (steps 100) vs a (steps 10)", 10, 7, 4, 3, 3, 2]
    # The discordant counts are 4 and 1 of 10, so the adjusted proportions are 5/12 and 2/12.
    half_width = 1.959964 * math.sqrt((7 / 12 - 1 / 16) / 12)
    expected_values = [0.3, 0.25 - half_width, 0.25 + half_width]
    assert row[["difference", "difference_low", "difference_high"]].tolist() == pytest.approx(expected_values)
    assert table.attrs["notes"] == ["Images of the first run only, which are excluded: 2."]


def test_command_prints_the_difference(outputs):
    result = invoke_command("compare", *outputs)
    assert result.exit_code == 0
    assert "v 10 70.0 40.0 30.0 [-15.8, 65.8] 3 2" in " ".join(result.stdout.split())


def test_command_writes_latex_with_shared_labels_as_notes(outputs):
    latex = invoke_command("compare", *outputs, "--format", "latex").stdout
    assert r"v & 10 & 70.0 & 40.0 & 30.0 [-15.8, 65.8] \\" in latex
    assert "Attack: a (steps 100) vs a (steps 10)." in latex


def test_command_filters_each_run_and_writes_csv():
    output = write_results(*create_kappa_rows(0, "1000"), *create_kappa_rows(5, "1110"))
    result = invoke_command("compare", output, output, "--first", "kappa=5", "--second", "kappa=0", "--format", "csv")
    assert pd.read_csv(io.StringIO(result.stdout))["difference"].tolist() == [0.5]


def test_cells_correspond_by_epsilon_although_derived_step_sizes_coincide():
    table = analysis.compare_runs(create_grid([0.1, 0.2, 0.3], 10), create_grid([0.1, 0.2], 20))
    assert table["attack"].str.findall(r"epsilon ([\d.]+)").tolist() == [["0.1", "0.1"], ["0.2", "0.2"]]
    assert table.attrs["notes"][0].startswith("Cells of the first run that were not compared: a (epsilon 0.3")


def test_one_cell_is_the_baseline_of_several():
    assert len(analysis.compare_runs(create_grid([0.1], 10), create_grid([0.2, 0.3], 10))) == 2


def test_ambiguous_correspondence_is_rejected():
    with pytest.raises(analysis.ResultsError, match="no common value of epsilon"):
        analysis.compare_runs(create_grid([0.1, 0.2], 10), create_grid([0.3, 0.4], 10))


def test_different_sources_are_compared_with_each_other():
    first, second = (create_results({"source": name, "victim": name, "fooled": name == "s"}) for name in "st")
    assert analysis.compare_runs(first, second)[["victim", "difference"]].values.tolist() == [["s vs t", 1]]


def test_retrained_model_is_compared_and_noted():
    groups = {"s": create_group_values("s", "s"), "v": create_group_values("v", "retrained")}
    table = analysis.compare_runs(create_results({}), create_results({"fooled": True}, groups=groups))
    assert table["difference"].tolist() == [-1]
    assert table.attrs["notes"] == ["These names refer to different models in the two runs: v."]


def test_different_images_are_rejected():
    outputs = [write_results({}), write_results({})]
    for output, digest in zip(outputs, "ab", strict=True):
        (output / "inputs").mkdir()
        inputs = pa.Table.from_pylist([{"index": 0, "label": 0, "digest": digest}], TABLE_SCHEMAS["inputs"])
        pq.write_table(inputs, output / "inputs" / "part-0.parquet")
    result = invoke_command("compare", *outputs)
    assert result.exit_code == 2
    assert "have different pixels or labels" in result.stderr


def test_runs_without_a_common_victim_are_rejected():
    with pytest.raises(analysis.ResultsError, match="no victim and counted image in common"):
        analysis.compare_runs(create_results({"victim": "v"}), create_results({"victim": "w"}))


def test_unchanged_attack_does_not_prevent_the_pairing_of_another():
    first, second = (
        create_results({"settings": {"steps": steps}, "fooled": steps == 100}, {"attack": "b", "settings": {}})
        for steps in (100, 10)
    )
    rows = analysis.compare_runs(first, second)[["attack", "difference"]].values.tolist()
    assert rows == [["a (steps 100) vs a (steps 10)", 1], ["b", 0]]


@pytest.mark.parametrize("table_format", ["text", "latex"])
def test_command_names_the_outcome(outputs, table_format):
    result = invoke_command("compare", *outputs, "--outcome", "fooled", "--format", table_format)
    assert "Misclassification rate over the n rows" in result.stdout


def test_unfinished_run_is_noted(project, skip_figures):
    assert project.run().exit_code == 0
    complete_output = shutil.copytree(project.output, project.output.with_name("complete"))
    part_path = next((project.output / "verdicts").glob("*.parquet"))
    pq.write_table(pq.read_table(part_path).slice(1), part_path)
    notes = analysis.compare_runs(analysis.load(complete_output), analysis.load(project.output)).attrs["notes"]
    assert notes == ["The second run is unfinished, so n may differ between cells."]
