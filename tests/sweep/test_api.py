"""Complete sweeps with the in-process executor, read back from Parquet."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from PIL import Image

import analysis
import attacks
import sweep
from tests.linear_models import create_convolutional_model, create_test_problem

FUNCTION_ATTACK_SOURCE = """
def brighten_images(model, images, labels, targets, epsilon, sign=1):
    return (images + sign * epsilon).clamp(0, 1)
"""
SUBCLASS_ATTACK_SOURCE = """
from dataclasses import dataclass
from attacks import MinNorm

@dataclass(frozen=True, kw_only=True)
class ExtraMargin(MinNorm):
    extra_margin: float = 0.5

    def get_row_parameters(self):
        return super().get_row_parameters() | {"kappa": self.kappa + self.extra_margin}
"""


@pytest.fixture(scope="module")
def results(reference_run):
    project, _ = reference_run
    return analysis.load(project.output)


def get_rates_row(results, victim, **filters):
    rates = results.where(victims=[victim], **filters).rates()
    assert len(rates) == 1
    return rates.iloc[0]


def test_every_planned_row_is_stored_once(results):
    assert len(results.examples) == 40
    assert results.examples["example_id"].is_unique


def test_stored_rows_match_the_closed_form_solution(results):
    rows = results.examples.query("index == 0").set_index("kappa")
    assert rows.loc[[0, 0.5], "l2"].tolist() == pytest.approx([0.1, 0.2], rel=0.01)
    assert rows.loc[0, "clean_margin"] == -0.5


def test_stored_settings_include_the_defaults(results):
    settings = results.cells.query("kappa == 0")["settings"].item()
    assert json.loads(settings) == attacks.MinNorm().get_settings()


def test_rates_exclude_misclassified_clean_images(results):
    row = get_rates_row(results, "linear", attack="ifgm")
    assert row[["counted", "misclassified", "fooled", "fooled_rate"]].tolist() == [8, 2, 4, 0.5]


def test_failed_row_has_no_distance_prediction_or_image(results):
    failed_rows = results.examples.query("kappa == 10")
    assert set(failed_rows["status"]) == {"failed"}
    assert failed_rows[["l2", "margin", "target"]].isna().all(axis=None)
    verdicts = results.verdicts[results.verdicts["example_id"].isin(failed_rows["example_id"])]
    assert verdicts["prediction"].isna().all()
    with pytest.raises(analysis.ResultsError, match="no image"):
        results.images(failed_rows["example_id"])


def test_failed_rows_remain_in_the_denominator(results):
    assert get_rates_row(results, "shifted", kappa=10)[["counted", "fooled"]].tolist() == [8, 0]


def test_transfer_rate_increases_with_kappa(results):
    assert get_rates_row(results, "shifted", kappa=0)["fooled"] == 3
    assert get_rates_row(results, "shifted", kappa=0.5)["fooled"] == 8


@pytest.mark.parametrize(("victim", "is_white_box"), [("linear", True), ("copy", True), ("shifted", False)])
def test_white_box_uses_the_model_digest(results, victim, is_white_box):
    assert get_rates_row(results, victim, kappa=0)["white_box"] == is_white_box


@pytest.mark.parametrize(
    ("table_name", "expected_row_count"), [("examples", 40), ("verdicts", 120), ("images", 30), ("inputs", 10)]
)
def test_other_libraries_read_the_tables(results, table_name, expected_row_count):
    directory = results.output_directory.path / table_name
    assert len(pd.read_parquet(directory)) == expected_row_count
    assert len(pl.read_parquet(directory)) == expected_row_count
    assert duckdb.sql(f"select count(*) from '{directory}/*.parquet'").fetchall() == [(expected_row_count,)]


def test_run_writes_the_curve_figure(results):
    with Image.open(results.output_directory.path / "curve.png") as figure:
        assert figure.width > 500


def test_manifest_records_the_environment(results):
    manifest = results.output_directory.read_manifest()
    assert manifest.format_version == 4
    assert len(manifest.devices) == 1
    assert manifest.versions["torch"] in torch.__version__


def test_manifest_records_the_attack_properties_of_each_cell(results):
    properties = results.output_directory.read_manifest().attack_properties
    assert properties.keys() == set(results.cells["cell_id"])
    for kappa in (0, 0.5):
        cell_id = results.cells.query("kappa == @kappa")["cell_id"].item()
        expected_properties = asdict(attacks.MinNorm(kappa=kappa).get_properties()) | {"gradient_free_stages": []}
        expected_properties["non_default_settings"] = ["kappa"] if kappa else []
        assert properties[cell_id].to_dict() == expected_properties


@pytest.fixture(scope="module")
def ensemble_run(tmp_path_factory):
    """Run every generated goal against an ensemble of two module objects, the second of which is in training mode."""
    directory = tmp_path_factory.mktemp("ensemble")
    first_model, images, labels, _ = create_test_problem(6)
    np.savez(directory / "data.npz", images=(images * 255).round().byte().permute(0, 2, 3, 1), labels=labels)
    second_model = create_convolutional_model().train()
    second_model[-1].bias.data += torch.tensor([0.1, 0, -0.1, 0])
    config = {
        "output": directory / "out",
        "executor": "in_process",
        "data": {"source": directory / "data.npz"},
        "sources": [["b", "a"]],
        "goal": ["random", "all", "least_likely", int(labels[0]), "untargeted"],
        "attacks": [{"name": "minnorm", "kappa": np.array([0, 1]), "steps": 40}],
    }
    results = sweep.run(config, models={"a": first_model, "b": second_model})
    is_training_after_run = second_model.training
    return SimpleNamespace(
        results=results,
        examples=results.examples.sort_values("index"),
        verdicts=results.verdicts.merge(results.examples[["example_id", "status"]]),
        models={"a": first_model, "b": second_model.eval()},
        images=images,
        labels=labels,
        is_training_after_run=is_training_after_run,
    )


def test_run_preserves_the_training_mode_of_a_module(ensemble_run):
    assert ensemble_run.is_training_after_run


def test_ensemble_name_lists_its_sorted_members(ensemble_run):
    assert set(ensemble_run.examples["source"]) == {"a+b"}
    assert list(ensemble_run.examples["members"][0]) == ["a", "b"]


def test_ensemble_members_are_white_box(ensemble_run):
    assert ensemble_run.verdicts["white_box"].all()


@pytest.mark.parametrize(("goal", "expected_target_count"), [("random", 1), ("all", 3)])
def test_goal_determines_the_target_count_per_image(ensemble_run, goal, expected_target_count):
    rows = ensemble_run.examples.query("goal == @goal")
    assert rows.groupby("index")["target"].nunique().tolist() == [expected_target_count] * 6


def test_least_likely_target_uses_the_mean_logits_of_the_ensemble(ensemble_run):
    mean_logits = sum(model(ensemble_run.images) for model in ensemble_run.models.values()) / 2
    rows = ensemble_run.examples.query("goal == 'least_likely' and kappa == 0")
    assert rows["target"].tolist() == mean_logits.argmin(1).tolist()


def test_row_whose_target_is_its_label_is_skipped(ensemble_run):
    examples = ensemble_run.examples
    is_target_label = examples["target"] == examples["label"]
    assert set(examples["goal"][is_target_label]) == {str(int(ensemble_run.labels[0]))}
    assert examples["status"].tolist() == np.where(is_target_label, "skipped", "success").tolist()
    assert not ensemble_run.verdicts.query("status == 'skipped'")["counted"].any()


def test_8_bit_images_are_stored_losslessly(ensemble_run):
    results = ensemble_run.results
    assert set(pd.read_parquet(results.output_directory.path / "images")["dtype"]) == {"uint8"}
    assert np.array_equal(results.inputs(range(6)), ensemble_run.images.numpy())


def test_verdicts_are_the_predictions_on_the_stored_images(ensemble_run):
    verdicts = ensemble_run.verdicts.query("victim == 'b' and status == 'success'")
    stored_images = torch.tensor(ensemble_run.results.images(verdicts["example_id"]))
    assert ensemble_run.models["b"](stored_images).argmax(1).tolist() == verdicts["prediction"].tolist()


@pytest.fixture
def function_attack_project(project, skip_figures):
    # The file has the same name as the `attacks` package, and must not shadow it.
    (project.directory / "attacks.py").write_text(FUNCTION_ATTACK_SOURCE)
    project.config["attacks"] = [{"name": "attacks.py:brighten_images", "epsilon": [0.05, "51/255"]}]
    return project


def test_user_function_and_subclass_settings_are_grid_axes(function_attack_project):
    project = function_attack_project
    (project.directory / "custom").mkdir()
    (project.directory / "custom" / "subclass.py").write_text(SUBCLASS_ATTACK_SOURCE)
    project.config["attacks"].append({"name": "custom/subclass.py:ExtraMargin", "extra_margin": [0.5, 1]})
    assert project.run().exit_code == 0

    results = analysis.load(project.output)
    function_rates = results.where(attack="attacks:brighten_images").rates().sort_values("epsilon")
    assert function_rates[["epsilon", "fooled"]].values.tolist() == [[0.05, 1], [0.2, 3]]
    subclass_rows = results.examples.query("attack == 'subclass:ExtraMargin' and index == 0")
    assert sorted(subclass_rows["l2"]) == pytest.approx([0.2, 0.3], rel=0.01)


def test_unknown_setting_of_a_user_attack_is_rejected(function_attack_project):
    assert "'sing'" in function_attack_project.run("attacks.0.sing=1").stderr


def test_edited_user_attack_is_a_new_revision(function_attack_project):
    project = function_attack_project
    assert project.run().exit_code == 0
    (project.directory / "attacks.py").write_text(FUNCTION_ATTACK_SOURCE.replace("sign *", "sign / 2 *"))
    assert "revision" in project.run().stderr
