import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import analysis
import sweep
from analysis.storage.progress import measure_progress
from sweep.cli import main
from sweep.config.added_victims import create_scoring_config
from sweep.storage.run_log import may_contain_secrets
from tests.linear_models import create_affine_model, create_linear_model

pytestmark = pytest.mark.usefixtures("skip_figures")


def read_verdicts(output, victim):
    verdicts = analysis.load(output).verdicts
    return verdicts[verdicts["victim"] == victim].drop(columns="victim").sort_values("example_id", ignore_index=True)


def test_added_victims_equal_configured_ones_and_survive_a_rerun(completed_project, tmp_path_factory):
    project = completed_project
    # This copy has neither the config, nor the data, nor the models.
    output = shutil.copytree(project.output, tmp_path_factory.mktemp("copy") / "out")
    manifest = analysis.load(output).manifest
    models = {"other": create_affine_model([[0, 0], [3, 4]], [0, -4.3]), "same": create_linear_model()}
    results = sweep.add_victims(output, ("other", "same"), ["victims=[[other, same]]"], models=models)

    pd.testing.assert_frame_equal(read_verdicts(output, "other"), read_verdicts(output, "shifted"))
    pd.testing.assert_frame_equal(read_verdicts(output, "same"), read_verdicts(output, "linear"))
    is_white_box = results.rates().groupby("victim")["white_box"].all()
    assert is_white_box[["other", "same", "other+same"]].tolist() == [False, True, True]
    changed_keys = {key for key, value in results.manifest.items() if value != manifest[key]}
    assert changed_keys == {"models", "groups", "planned"}
    assert results.manifest["planned"] | {"victims": []} == manifest["planned"] | {"victims": []}
    assert measure_progress(results.output_directory, results.runs.manifests[0]).is_complete

    assert "40 already stored, 0 to attack" in project.run(f"output={output}").stdout
    pd.testing.assert_frame_equal(analysis.load(output).rates(), results.rates())


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_command_scores_a_selection_of_8_bit_images(project, dtype, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(10, 1, 1, 2)).astype(dtype)
    images = pixels if dtype == np.uint8 else pixels / 255
    np.savez(project.directory / "data.npz", images=images, labels=(pixels[:, 0, 0] @ [3.0, 4.0] > 1020).astype(int))
    project.config["attacks"] = [{"name": "ifgm", "epsilon": 0.1}]
    assert project.run("data.indices=[2,5,9]", "goal=1").exit_code == 0
    monkeypatch.chdir(project.directory)
    entry = "models.mine={factory: 'networks.py:build_model', weights: linear.pt}"
    for verdict_count in (3, 0):
        result = CliRunner().invoke(main, ["add-victims", "out", "mine", entry], catch_exceptions=False)
        assert f"3 stored rows: {verdict_count}\n" in result.stdout, result.stderr
    pd.testing.assert_frame_equal(read_verdicts(project.output, "mine"), read_verdicts(project.output, "linear"))


@pytest.mark.parametrize(
    ("name", "model", "overrides", "message"),
    [
        ("new", create_affine_model([[0, 0], [3, 4], [1, 1]], [0, 0, 0]), [], "new has 3 classes and the models in"),
        ("new", torch.nn.Sequential(create_linear_model(), torch.nn.Softmax(1)), [], "probabilities"),
        ("new", torch.nn.Linear(5, 2), [], "model new: .*forward pass failed"),
        ("linear", create_affine_model([[0, 0], [1, 1]], [0, 0]), [], "same name.*its weights differ"),
        ("new", create_linear_model(), ["redo=true"], "unknown key 'redo'"),
        ("new", {"factory": create_linear_model, "train": {"data": "mnist"}}, [], "has a `train` recipe"),
    ],
)
def test_invalid_victim_changes_nothing(completed_project, name, model, overrides, message):
    files = completed_project.read_output_files()
    with pytest.raises(sweep.InputError, match=message):
        sweep.add_victims(completed_project.output, name, overrides, models={name: model})
    assert completed_project.read_output_files() == files


def test_missing_output_and_omitted_images_are_reported(project):
    with pytest.raises(sweep.InputError, match=r"has no manifest\.json"):
        sweep.add_victims(project.output, "mnist-cw-a")
    with pytest.raises(sweep.InputError, match="at least one victim"):
        sweep.add_victims(project.output, [])
    assert not project.output.exists()
    project.config["attacks"] = [{"name": "ifgm", "epsilon": 0.1}]
    project.run("store_images=3")
    with pytest.raises(sweep.InputError, match=r"7 of 10 examples and 7 of 10 clean images.*`store_images` omitted"):
        sweep.add_victims(project.output, "mnist-cw-a")
    project.run("store_images=all", "redo=true")
    assert "new" in sweep.add_victims(project.output, "new", models={"new": create_linear_model()}).victims


@pytest.mark.parametrize("command", ["add-victims", "run"])
@pytest.mark.parametrize("has_code_record", [True, False])
def test_source_with_incomparable_code_is_never_marked_as_black_box(completed_project, command, has_code_record):
    project = completed_project
    manifest = json.loads((project.output / "manifest.json").read_text())
    for record in manifest["models"].values():
        record["code"] = record["code"] | {"python": "3.0"} if has_code_record else None
    (project.output / "manifest.json").write_text(json.dumps(manifest))
    models = {name: create_linear_model() for name in ("same", "copy")}

    def score_victims(*names):
        if command == "add-victims":
            return sweep.add_victims(project.output, names, models=models)
        overrides = ["sources=[shifted]", f"victims=[{','.join(names)}]", "attacks=[{name: ifgm, epsilon: 0.1}]"]
        return sweep.run(project.save_config(), overrides, models=models)

    files = project.read_output_files()
    with pytest.raises(sweep.InputError, match="same has the weights and logits of the stored model copy"):
        score_victims("same")
    assert project.read_output_files() == files
    assert score_victims("same", "copy").where(victims="same", source="linear").rates()["white_box"].all()


def test_error_messages_are_omitted_if_a_victim_reads_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_TOKEN", "secret-value")
    entry = "models.mine={factory: 'sweep.nets:cw_mnist', args: {token: '${oc.env:MODEL_TOKEN}'}}"
    assert may_contain_secrets(create_scoring_config(str(tmp_path), "mine", [entry], None).redacted_values)


def test_format_1_output_gains_a_victim_and_keeps_its_rates(tmp_path):
    output = shutil.copytree(Path(__file__).parents[1] / "analysis" / "format-1", tmp_path / "out")
    original_results = analysis.load(output)
    expected_rates = original_results.rates()
    results = sweep.add_victims(output, "mnist-madry-c")
    pd.testing.assert_frame_equal(results.where(victims=original_results.victims).rates(), expected_rates)
    assert len(read_verdicts(output, "mnist-madry-c")) == len(results.examples)


def test_victim_with_lexicographic_class_order_is_rejected(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.eye(12, dtype=np.float32)[:, None, None], labels=np.arange(12))
    lexicographic_order = np.arange(12).astype(str).argsort()
    models = {
        "numeric": create_affine_model((5 * np.eye(12)).tolist(), [0] * 12),
        "sorted": create_affine_model((5 * np.eye(12)[lexicographic_order]).tolist(), [0] * 12),
    }
    config = {"data": tmp_path / "data.npz", "sources": "numeric", "attacks": {"name": "fgsm", "epsilon": 0.1}}
    sweep.run(config, [f"output={tmp_path}/out", "executor=in_process"], models=models)
    with pytest.raises(sweep.InputError, match="lexicographic order"):
        sweep.add_victims(tmp_path / "out", "sorted", models=models)
