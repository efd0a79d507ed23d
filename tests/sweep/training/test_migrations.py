"""Weights, checkpoints and rows that were stored with the key `pgd_step` remain valid."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from sweep.models.checkpoints import read_training_metadata, serialize_weights

pytestmark = pytest.mark.usefixtures("skip_figures")

# The state after 3 epochs of `adversarial_project`, and its file name, from a release that had `pgd_step`.
STORED_CHECKPOINT_PATH = Path(__file__).with_name("pgd_step.checkpoint")
STORED_CHECKPOINT_NAME = ".network-pgd_step0.5.68fd86768557a93102b83859.checkpoint"
WEIGHTS_FILE_NAME = "models/network-pgd_step0.5.safetensors"


@pytest.fixture
def adversarial_project(training_project):
    recipe = training_project.config["models"]["network"]["train"]
    recipe |= {"epsilon": 0.1, "pgd_steps": 2, "pgd_relative_step_size": [0.5]}
    return training_project


def restore_original_key(values):
    return json.loads(json.dumps(values).replace('"pgd_relative_step_size"', '"pgd_step"'))


def test_original_key_in_a_config_is_rejected_with_the_new_key(training_project):
    result = training_project.run("models.network.train.pgd_step=0.5")
    assert result.exit_code == 2
    assert "pgd_step has been renamed to pgd_relative_step_size" in result.stderr


def test_stored_checkpoint_resumes(adversarial_project, tmp_path):
    checkpoint_path = adversarial_project.output / "models" / STORED_CHECKPOINT_NAME
    checkpoint_path.parent.mkdir(parents=True)
    shutil.copy(STORED_CHECKPOINT_PATH, checkpoint_path)
    assert "3 of 8 epochs" in adversarial_project.run(command="train").stdout
    assert not checkpoint_path.exists()
    adversarial_project.run(f"output={tmp_path / 'uninterrupted'}", command="train")
    weights = safetensors.torch.load_file(adversarial_project.output / WEIGHTS_FILE_NAME)
    expected_weights = safetensors.torch.load_file(tmp_path / "uninterrupted" / WEIGHTS_FILE_NAME)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0.01)


@pytest.fixture
def stored_project(adversarial_project):
    """A finished sweep whose weights metadata and manifest have the original key."""
    assert adversarial_project.run().exit_code == 0
    weights_path = adversarial_project.output / WEIGHTS_FILE_NAME
    metadata = restore_original_key(read_training_metadata(weights_path))
    assert metadata["recipe"]["pgd_step"] == 0.5
    weights_path.write_bytes(serialize_weights(safetensors.torch.load_file(weights_path), metadata))
    manifest_path = adversarial_project.output / "manifest.json"
    manifest_path.write_text(json.dumps(restore_original_key(json.loads(manifest_path.read_text()))))
    return adversarial_project


def test_stored_weights_and_rows_are_reused(stored_project):
    weights_path = stored_project.output / WEIGHTS_FILE_NAME
    expected_content = weights_path.read_bytes()
    stdout = stored_project.run().stdout
    assert "200 already stored, 0 to attack" in stdout
    assert "To train" not in stdout
    assert weights_path.read_bytes() == expected_content


def test_stored_manifest_is_migrated_to_the_new_key(stored_project):
    stored_project.run()
    manifest = json.loads((stored_project.output / "manifest.json").read_text())
    recipe = manifest["described"]["network-pgd_step0.5"]["recipe"]
    assert recipe["pgd_relative_step_size"] == 0.5
    assert "pgd_step" not in recipe


def test_stored_weights_with_a_different_step_size_are_rejected(stored_project):
    models_directory = stored_project.output / "models"
    shutil.copy(stored_project.output / WEIGHTS_FILE_NAME, models_directory / "network-pgd_step0.25.safetensors")
    result = stored_project.run("models.network.train.pgd_relative_step_size=[0.25]")
    assert "different value of `recipe`" in result.stderr
