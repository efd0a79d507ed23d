"""The keys `preprocess` and `surrogate` of a model entry, and sources without a gradient."""

import pytest
import torch

import analysis
import sweep
from attacks import Classifier
from sweep.defenses import reduce_bit_depth
from tests.linear_models import create_linear_model

DEFENCE_SOURCE = """
import numpy as np
import torch
from torch import nn

def round_pixels(images, decimals):
    return np.round(images.numpy(), decimals)

class NumpyModel(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(2, 2))

    def forward(self, images):
        return super().forward(torch.from_numpy(images.numpy()))

def brighten_images(model, images, labels, targets, epsilon):
    return (images + epsilon).clamp(0, 1)

brighten_images.model_access = "scores"
"""
NUMPY_ENTRY = {"factory": "defence.py:NumpyModel", "weights": "linear.pt"}
STEP_KEYS = {"preprocess": "defence.py:round_pixels", "preprocess_args": {"decimals": 4}}


@pytest.fixture(autouse=True)
def configure_project(project, skip_figures):
    (project.directory / "defence.py").write_text(DEFENCE_SOURCE)
    torch.save(create_linear_model(scale=2).state_dict(), project.directory / "surrogate.pt")
    project.config["models"] |= {
        "numpy": dict(NUMPY_ENTRY),
        "smooth": {"factory": "networks.py:build_model", "weights": "surrogate.pt"},
        "defended": NUMPY_ENTRY | STEP_KEYS | {"surrogate": "smooth"},
    }
    project.config["data"]["count"] = 3
    project.config["sources"] = ["defended"]
    project.config["attacks"] = [{"name": "ifgm", "epsilon": 0.2}]


def get_statuses(project):
    return set(analysis.load(project.output).examples["status"])


def edit_file(path, old_text, new_text):
    path.write_text(path.read_text().replace(old_text, new_text))


@pytest.mark.parametrize("surrogate", ["smooth", {"factory": "networks.py:build_model", "weights": "surrogate.pt"}])
def test_bpda_model_is_attacked_alone_and_in_an_ensemble(project, surrogate):
    project.config["models"]["defended"]["surrogate"] = surrogate
    project.config["sources"].append(["defended", "linear"])
    assert project.run().exit_code == 0
    assert get_statuses(project) == {"success"}


def test_classifier_instance_keeps_its_surrogate(project):
    model = create_linear_model()
    classifier = Classifier(lambda images: model(images.detach()), surrogate=create_linear_model())
    sweep.run(project.save_config(), models={"defended": classifier})
    assert get_statuses(project) == {"success"}


def test_unchanged_bpda_model_resumes_after_its_surrogate_is_renamed(project):
    assert project.run().exit_code == 0
    project.config["models"]["renamed"] = project.config["models"].pop("smooth")
    assert project.run("models.defended.surrogate=renamed", "data.count=4").exit_code == 0
    assert len(analysis.load(project.output).examples) == 4


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("models.defended.preprocess_args.decimals=5", "arguments differ"),
        ("models.defended.surrogate=linear", "preprocess, surrogate"),
        ("models.defended.surrogate=null", "preprocess, surrogate"),
        ("models.smooth.mean=0.1", "arguments differ"),
    ],
)
def test_changed_declaration_is_a_different_model(project, override, expected_message):
    assert project.run().exit_code == 0
    result = project.run(override)
    assert result.exit_code == 2
    assert expected_message in result.stderr


def test_edit_to_the_step_is_a_different_model(project):
    assert project.run().exit_code == 0
    edit_file(project.directory / "defence.py", "numpy(), decimals)", "numpy(), decimals + 1)")
    assert "its code differs (defence.py: round_pixels)" in project.run().stderr


def test_cell_id_depends_on_the_arguments_of_a_library_step(project):
    cell_ids = set()
    for bit_count in (7, 8):
        output_directory = project.directory / f"bits-{bit_count}"
        # The constant logits leave only the arguments to distinguish the models.
        network = create_linear_model(scale=0, shift=1)
        entry = {"factory": network, "preprocess": reduce_bit_depth, "preprocess_args": {"bits": bit_count}}
        sweep.run(project.save_config(), [f"output={output_directory}"], models={"defended": entry})
        cell_ids |= set(analysis.load(output_directory).examples["cell_id"])
    assert len(cell_ids) == 2


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"preprocess": {"name": "jpeg"}}, "belong in preprocess_args"),
        ({"preprocess": "jpeg"}, "preprocess: expected file.py:name"),
        ({"preprocess_args": {"bits": 3}}, "preprocess_args requires preprocess"),
        (STEP_KEYS | {"preprocess_args": {"digits": 3}}, "unexpected keyword argument 'digits'"),
        ({"surrogate": "smoth"}, "Did you mean 'smooth'?"),
        ({"surrogate": "defended"}, "a surrogate cannot have a `surrogate`"),
        ({"surrogate": {"factory": "networks.py:build_model", "train": {}}}, "a surrogate cannot have `train`"),
        ({"surrogate": "smooth", "weights": None, "train": {}}, "cannot be combined with train"),
        ({"surrogate": {"factory": "networks.py:build_model", "args": {"class_count": 3}}}, "surrogate has 3 classes"),
    ],
)
def test_invalid_declaration_is_rejected(project, keys, expected_message):
    project.config["models"]["defended"] = NUMPY_ENTRY | keys
    result = project.run("--dry-run")
    assert result.exit_code == 2
    assert expected_message in result.stderr


@pytest.mark.parametrize("source", ["numpy", ["linear", "numpy"]])
def test_source_without_a_gradient_is_rejected_for_a_gradient_attack(project, source):
    project.config["sources"] = [source]
    project.config["attacks"].append({"name": "square"})
    with pytest.raises(sweep.InputError, match=r"source numpy: attack ifgm: .*BPDA.*`surrogate`.*`square`"):
        sweep.dry_run(project.save_config())


@pytest.mark.parametrize("attack_keys", [{"name": "square", "queries": 50}, {"name": "defence.py:brighten_images"}])
def test_source_without_a_gradient_is_attacked_with_scores(project, attack_keys):
    project.config["sources"] = ["numpy"]
    project.config["attacks"] = [attack_keys | {"epsilon": 0.2}]
    assert project.run().exit_code == 0
    assert get_statuses(project) == {"success"}


def test_invalid_model_access_is_rejected(project):
    edit_file(project.directory / "defence.py", '"scores"', '"logits"')
    project.config["attacks"] = [{"name": "defence.py:brighten_images", "epsilon": 0.2}]
    assert "`model_access` attribute" in project.run().stderr
