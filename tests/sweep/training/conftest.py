import numpy as np
import pytest

from tests.sweep.training.datasets import create_two_feature_dataset


@pytest.fixture
def training_project(project):
    """A project whose only source, `network`, has a recipe and no weights."""
    images, labels = create_two_feature_dataset()
    np.savez(project.directory / "train.npz", images=images[:300], labels=labels[:300])
    np.savez(project.directory / "data.npz", images=images[300:], labels=labels[300:])
    recipe = {"epochs": 8, "batch_size": 20, "optimizer": "adam", "learning_rate": 0.1, "data": "train.npz"}
    project.config["models"] = {"network": {"factory": "networks.py:build_model", "mean": 0.5, "train": recipe}}
    project.config["sources"] = ["network"]
    return project
