"""Rows of changed models, data or attacks are not mixed with the stored rows."""

import numpy as np
import pytest
import torch

import attacks
from tests.linear_models import create_linear_model
from tests.project import LABELS, NETWORKS_SOURCE, PIXELS

IMAGES = np.float32(PIXELS)[:, None, None]


def assert_run_is_rejected(project, expected_text):
    stored_files = project.read_output_files()
    result = project.run()
    assert result.exit_code == 2
    assert expected_text in result.stderr
    assert "another output" in result.stderr
    assert project.read_output_files() == stored_files


def test_changed_weights_are_rejected(completed_project):
    torch.save(create_linear_model(2).state_dict(), completed_project.directory / "shifted.pt")
    assert_run_is_rejected(completed_project, "the model shifted has changed")


def test_changed_model_code_is_rejected(completed_project):
    changed_source = NETWORKS_SOURCE.replace("class_count))", "class_count), nn.ELU())")
    (completed_project.directory / "networks.py").write_text(changed_source)
    assert_run_is_rejected(completed_project, "the model linear has changed")


def test_changed_preprocessing_is_rejected(completed_project):
    completed_project.config["models"]["linear"]["mean"] = 0.1
    assert_run_is_rejected(completed_project, "the model linear has changed")


def test_changed_attack_revision_is_rejected(completed_project, monkeypatch):
    monkeypatch.setattr(attacks.MinNorm, "revision", 99)
    assert_run_is_rejected(completed_project, "the attack minnorm has changed")


@pytest.mark.parametrize(
    ("images", "labels", "expected_text"),
    [
        (IMAGES * 0.99, LABELS, "image 0 has different pixels"),
        (IMAGES, [1, *LABELS[1:]], "a different label"),
        (IMAGES[:-1], LABELS[:-1], "image 9 no longer exists"),
    ],
    ids=["pixels", "labels", "size"],
)
def test_changed_data_is_rejected(completed_project, images, labels, expected_text):
    np.savez(completed_project.directory / "data.npz", images=images, labels=labels)
    assert_run_is_rejected(completed_project, expected_text)
