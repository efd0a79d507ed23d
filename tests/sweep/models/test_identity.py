"""Stored rows are reused exactly when the model and the attack are the same computation."""

import importlib
import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import analysis
import sweep
from sweep.user_code.importer import unload_user_modules_on_exit
from sweep.user_code.serialization import deserialize_object, serialize_object
from tests.linear_models import create_linear_model

DEFENCE_SOURCE = '''
"""Bit-depth reduction."""
import torch
from torch import nn

import helpers
from constants import OFFSET

LEVEL_COUNT = 64


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, images):
        return torch.round(images)

    @staticmethod
    def backward(context, gradient):
        return gradient


def quantize(images):
    # Round to the grid.
    return torch.round(images * LEVEL_COUNT) / LEVEL_COUNT


def plot_results():
    return "unrelated"


class Defence(nn.Sequential):
    """Quantizes its input."""

    def __init__(self, bpda=False, threshold=5.0):
        super().__init__(nn.Flatten(), nn.Linear(2, 2))
        self.bpda = bpda
        self.threshold = threshold
        self.call_count = 0

    def describe(self):
        return "unused method"

    def forward(self, images):
        from deferred import limit_pixels

        self.call_count += 1
        self.last_images = images.detach()
        images = limit_pixels(helpers.clip_pixels(images, self.threshold + OFFSET))
        images = StraightThrough.apply(images * LEVEL_COUNT) / LEVEL_COUNT if self.bpda else quantize(images)
        return super().forward(images)
'''
SOURCE_FILES = {
    "defence.py": DEFENCE_SOURCE,
    "helpers.py": """
def clip_pixels(images, limit):
    return images.clamp(max=limit)

def log_status():
    return 1
""",
    "constants.py": "OFFSET = 0.0\nUNUSED = 1\n",
    "deferred.py": """
def limit_pixels(images):
    return images.clamp(min=-5)

def save_images():
    return 1
""",
    "user_attack.py": """
from attack_settings import get_sign

SCALE = 1.0

def add_budget(images, epsilon):
    return images + get_sign() * SCALE * epsilon

def print_summary():
    return 1

def brighten_images(model, images, labels, targets, epsilon=0.1):
    from deferred_range import MAX_VALUE

    # Perturb every pixel.
    return add_budget(images, epsilon).clamp(0, MAX_VALUE)
""",
    "deferred_range.py": "MAX_VALUE = 1\n",
    "attack_settings.py": "def get_sign():\n    return 1\n",
}


def edit_file(project, name, old_text, new_text):
    path = project.directory / name
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))


def configure_project(project):
    for name, text in SOURCE_FILES.items():
        (project.directory / name).write_text(text)
    project.config["models"]["defence"] = {"factory": "defence.py:Defence", "weights": "linear.pt"}
    project.config["sources"] = ["linear", "defence"]
    project.config["attacks"] = [{"name": "fgsm", "epsilon": 0.2}, {"name": "user_attack.py:brighten_images"}]
    return project


@pytest.fixture(autouse=True)
def isolate_imports(monkeypatch, skip_figures):
    """Every project has a deferred.py, which must not be found in an earlier test's directory."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def finished_project(project):
    assert configure_project(project).run().exit_code == 0
    return project


def get_fooled_count(results, source, victim):
    return results.where(source=source, victims=victim, attack="fgsm").rates()["fooled"].item()


# No edit to the model changes the smallest or largest logit of any image.
@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "expected_text"),
    [
        ("defence.py", "return gradient", "return 2 * gradient", "defence.py: StraightThrough.backward"),
        ("defence.py", "threshold=5.0", "threshold=6.0", "attribute threshold"),
        ("helpers.py", "max=limit", "max=2 * limit", "helpers.py: clip_pixels"),
        ("constants.py", "OFFSET = 0.0", "OFFSET = 1.0", "defence.py: OFFSET"),
        ("deferred.py", "min=-5", "min=-50", "deferred.py: limit_pixels"),
        ("defence.py", "forward(images)\n", "forward(images).flip(1)\n", "defence.py: Defence.forward"),
        ("user_attack.py", "images + get_sign", "images - get_sign", "user_attack.py: add_budget"),
        ("user_attack.py", "SCALE = 1.0", "SCALE = 0.5", "user_attack.py: SCALE"),
        ("deferred_range.py", "= 1", "= 0.95", "deferred_range.py: MAX_VALUE"),
        ("attack_settings.py", "return 1", "return -1", "attack_settings.py: get_sign"),
    ],
)
def test_edit_to_reachable_code_is_reported_and_changes_no_file(
    finished_project, file_name, old_text, new_text, expected_text
):
    stored_files = finished_project.read_output_files()
    edit_file(finished_project, file_name, old_text, new_text)
    result = finished_project.run()
    assert result.exit_code == 2
    assert expected_text in result.stderr
    assert "redo=true" in result.stderr
    assert finished_project.read_output_files() == stored_files


def test_unrelated_edits_and_a_moved_project_keep_every_row(finished_project, tmp_path_factory):
    edit_file(finished_project, "defence.py", "# Round to the grid.", '"""A docstring."""\n\n    # Another comment.')
    edit_file(finished_project, "defence.py", "Quantizes its input.", "Another docstring.")
    edit_file(
        finished_project,
        "defence.py",
        "(images * LEVEL_COUNT) / LEVEL_COUNT\n",
        "(\n images * LEVEL_COUNT\n) / LEVEL_COUNT\n",
    )
    edit_file(finished_project, "defence.py", "unrelated", "still unrelated")
    edit_file(finished_project, "defence.py", "unused method", "edited method")
    edit_file(finished_project, "user_attack.py", "Perturb every pixel", "Another comment")
    for name in ("helpers.py", "deferred.py", "user_attack.py"):
        edit_file(finished_project, name, "return 1", "return 1 + 1")
    edit_file(finished_project, "constants.py", "UNUSED = 1", "UNUSED = 22")
    finished_project.directory = finished_project.directory.rename(tmp_path_factory.mktemp("moved") / "project")
    assert "40 already stored, 0 to attack" in finished_project.run().stdout


def test_redo_recomputes_only_the_affected_rows_and_archives_the_old_ones(finished_project):
    old_results = analysis.load(finished_project.output)
    old_examples = old_results.examples
    old_verdicts = old_results.verdicts
    assert get_fooled_count(old_results, "defence", "defence") == 0
    finished_project.config["models"]["defence"]["args"] = {"bpda": True}
    assert "20 already stored, 20 to attack" in finished_project.run("redo=true", "--dry-run").stdout
    assert finished_project.run("redo=true").exit_code == 0

    new_results = analysis.load(finished_project.output)
    assert get_fooled_count(new_results, "defence", "defence") == 4
    assert (len(new_results.examples), len(new_results.verdicts)) == (40, 80)
    reused_ids = set(new_results.examples["example_id"]) & set(old_examples["example_id"])
    assert reused_ids == set(old_examples.query("source == 'linear'")["example_id"])
    assert new_results.runs.measure_progress().is_complete
    (archive_path,) = (finished_project.output / "superseded").iterdir()
    archive = analysis.load(archive_path)
    assert get_fooled_count(archive, "defence", "defence") == 0
    assert len(archive.verdicts) == len(old_verdicts) - 20
    assert len(archive.images(archive.where(source="defence").examples["example_id"])) == 20
    assert "40 already stored, 0 to attack" in finished_project.run("redo=true").stdout


def test_redo_of_an_attack_keeps_the_baselines(finished_project):
    edit_file(finished_project, "user_attack.py", "SCALE = 1.0", "SCALE = 0.25")
    assert "20 already stored, 20 to attack" in finished_project.run("redo=true").stdout
    examples = analysis.load(finished_project.output).where(attack="user_attack:brighten_images").examples
    assert len(examples) == 20
    assert examples["linf"].max() == pytest.approx(0.025)


def test_redo_of_the_only_source_stores_each_clean_image_once(project):
    assert project.run().exit_code == 0
    torch.save(create_linear_model(2).state_dict(), project.directory / "linear.pt")
    assert project.run("redo=true").exit_code == 0
    assert sorted(pd.read_parquet(project.output / "inputs")["index"]) == list(range(10))
    assert set(analysis.load(project.output).examples.query("index == 0")["clean_margin"]) == {-1}


@pytest.mark.parametrize("adds_victim_later", [False, True])
def test_defence_with_the_weights_of_its_bpda_source_is_a_different_model(project, adds_victim_later):
    configure_project(project)
    project.config["models"]["bpda"] = project.config["models"]["defence"] | {"args": {"bpda": True}}
    project.config |= {"sources": ["bpda"], "attacks": [{"name": "fgsm", "epsilon": 0.2}]}
    if adds_victim_later:
        assert project.run("data.count=5").exit_code == 0
    results = sweep.run(project.save_config(), ["victims=[defence]"])
    assert results.rates()[["victim", "white_box", "fooled"]].values.tolist() == [
        ["bpda", True, 4],
        ["defence", False, 4],
    ]
    assert analysis.findings(results).empty


def test_defence_around_an_undefended_source_is_not_white_box(project):
    configure_project(project)
    edit_file(project, "defence.py", "LEVEL_COUNT = 64", "LEVEL_COUNT = 4")
    results = sweep.run(project.save_config(), ["sources=[linear]", "victims=[defence]", "attacks=[minnorm]"])
    assert not results.verdicts.query("victim == 'defence'")["white_box"].any()
    assert analysis.findings(results)["kind"].tolist() == ["defence not attacked"]
    accuracy = analysis.robust_accuracy(results.where(victims="defence"), "l2", [0.1, 5])
    assert "No white-box attack" in accuracy["note"][0]
    assert np.isnan(accuracy["robust_rate"][1])


def test_transfer_rate_above_the_white_box_rate_is_reported_with_shared_weights(project):
    np.savez(project.directory / "data.npz", images=np.float32([(0.5, 0.5)] * 20), labels=[0] * 20)
    results = sweep.run(configure_project(project).save_config(), ["only=fgsm"])
    assert "transfer beats white-box" in set(analysis.findings(results)["kind"])


def test_outputs_of_different_code_are_not_loaded_together(finished_project):
    other_output = finished_project.directory / "other"
    assert finished_project.run("models.defence.args={bpda: true}", f"output={other_output}").exit_code == 0
    for outputs in ((finished_project.output, other_output), (other_output, finished_project.output)):
        with pytest.raises(analysis.ResultsError, match="the model defence differs"):
            analysis.load(*outputs)


NOTEBOOK_CELL_SOURCE = """
import torch
GAIN = 1.0

class NotebookModel(torch.nn.Sequential):
    def forward(self, images):
        return super().forward(images.detach() + GAIN * (images - images.detach()))
"""


def test_notebook_class_is_identified_by_its_code_and_globals(project, capsys):
    def run_cell(text, file_name):
        namespace = {"__name__": "__main__"}
        exec(compile(text, file_name, "exec"), namespace)
        return namespace

    def run_sweep(namespace, *overrides):
        models = {"linear": namespace["NotebookModel"](*create_linear_model())}
        return sweep.run(project.save_config(), ["attacks=[fgsm]", *overrides], models=models)

    run_sweep(run_cell(NOTEBOOK_CELL_SOURCE, "/tmp/ipykernel_1/100.py"))
    namespace = run_cell("# A new session.\n" + NOTEBOOK_CELL_SOURCE, "/tmp/ipykernel_2/200.py")
    run_sweep(namespace)
    assert "10 already stored, 0 to attack" in capsys.readouterr().out
    namespace["GAIN"] = 0.0
    with pytest.raises(sweep.InputError, match="__main__: GAIN"):
        run_sweep(namespace)
    assert run_sweep(namespace, "redo=true").rates()["fooled"].item() == 0


def test_module_instance_matches_its_factory_and_workers_receive_its_current_globals(
    finished_project, monkeypatch, capsys
):
    monkeypatch.syspath_prepend(finished_project.directory)
    with unload_user_modules_on_exit():
        defence = importlib.import_module("defence")
        model = defence.Defence()
        model.load_state_dict(create_linear_model().state_dict())
        model(torch.rand(3, 2))
        sweep.run(finished_project.save_config(), models={"defence": model})
        assert "40 already stored, 0 to attack" in capsys.readouterr().out

        defence.LEVEL_COUNT = 2
        serialized_model = serialize_object(model)
        defence.LEVEL_COUNT = 64
        assert deserialize_object(serialized_model)(torch.tensor([[0.6, 0.6]])).tolist() == [[0, -0.5]]
        assert model(torch.tensor([[0.75, 0.75]])).tolist() == [[0, 1.25]]


def test_weights_in_a_closure_are_part_of_the_identity(project):
    def create_entry(scale):
        model = create_linear_model()
        model[1].weight.data[0, 0] = scale
        return {"linear": {"factory": lambda: lambda images: model(images)}}

    sweep.run(project.save_config(), ["attacks=[fgsm]"], models=create_entry(0))
    with pytest.raises(sweep.InputError, match="linear has changed"):
        sweep.run(project.save_config(), ["attacks=[fgsm]"], models=create_entry(1e-6))


def convert_to_format_1(output):
    """Remove what format 2 added to the manifest."""
    manifest = json.loads((output / "manifest.json").read_text())
    for key in ("plans", "attack_code", "unverified"):
        del manifest[key]
    for name, record in manifest["models"].items():
        manifest["models"][name] = {key: record[key] for key in ("digest", "content", "weights", "response")}
    (output / "manifest.json").write_text(json.dumps(manifest | {"format_version": 1}))


def test_format_1_model_is_checked_against_its_stored_verdicts(project):
    assert configure_project(project).run("only=fgsm").exit_code == 0
    convert_to_format_1(project.output)
    original_output = shutil.copytree(project.output, project.directory / "original")
    stdout = project.run("only=fgsm", f"output={original_output}").stdout
    assert "rows of defence are reused, but format 1 has no code digest" in stdout
    assert "0 to attack" in stdout

    edit_file(project, "defence.py", "forward(images)\n", "forward(images).flip(1)\n")
    assert "does not reproduce" in project.run("only=fgsm").stderr


def test_code_digest_of_another_python_version_is_not_reported_as_a_change(finished_project):
    manifest = json.loads((finished_project.output / "manifest.json").read_text())
    for record in (manifest["models"]["defence"], *filter(None, manifest["attack_code"].values())):
        record["code"] |= {"python": "3.0", "digest": "other bytecode"}
    manifest["revisions"]["user_attack:brighten_images"] += 1
    (finished_project.output / "manifest.json").write_text(json.dumps(manifest))
    stdout = finished_project.run("--dry-run").stdout
    assert stdout.count("its code digest is from Python 3.0") == 2


@pytest.mark.parametrize("change", ["code", "data"])
def test_trained_weights_are_not_reused_after_their_code_or_data_changes(project, change):
    configure_project(project)
    shutil.copy(project.directory / "data.npz", project.directory / "train.npz")
    project.config["models"] = {
        "defence": {"factory": "defence.py:Defence", "train": {"epochs": 1, "data": "train.npz"}}
    }
    assert project.run(command="train").exit_code == 0
    assert project.run(command="train").exit_code == 0, "the unchanged weights must be accepted"
    if change == "code":
        edit_file(project, "defence.py", "LEVEL_COUNT = 64", "LEVEL_COUNT = 4")
    else:
        np.savez(project.directory / "train.npz", images=np.zeros((4, 2), np.float32), labels=[0, 1, 0, 1])
    assert "out of date" in project.run(command="train").stderr


def test_format_1_rows_that_another_model_may_have_produced_are_not_reused(project):
    configure_project(project)
    project.config["models"]["bpda"] = project.config["models"]["defence"] | {"args": {"bpda": True}}
    overrides = ("only=fgsm", "sources=[bpda]")
    assert project.run(*overrides, "victims=[defence]").exit_code == 0
    convert_to_format_1(project.output)
    manifest = json.loads((project.output / "manifest.json").read_text())
    manifest["models"]["defence"] = manifest["models"]["bpda"]
    (project.output / "manifest.json").write_text(json.dumps(manifest))
    assert "but their code differs" in project.run(*overrides, "victims=[defence]").stderr
    assert "Add defence to victims" in project.run(*overrides).stderr
