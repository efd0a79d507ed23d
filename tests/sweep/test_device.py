"""Sweeps and training on each available device. This module imports only the libraries that a GPU test host has."""

import numpy as np
import pytest
import torch

import sweep
from sweep.models.checkpoints import read_training_metadata
from sweep.workers.device import get_device_name
from tests.bundled_models import load_bundled_model, load_mnist
from tests.linear_models import create_linear_model


@pytest.fixture
def base_config(device, tmp_path):
    resources = {"gpus": 1 if device.type == "cuda" else 0}
    return {"output": tmp_path / "output", "executor": "in_process", "resources": resources}


def test_stored_verdicts_match_cpu_predictions(device, base_config):
    config = base_config | {
        "data": {"source": "mnist", "count": 6},
        "sources": [["mnist-cw-a", "mnist-cw-b"]],
        "goal": ["least_likely", "untargeted"],
        "attacks": [{"name": "minnorm", "steps": 30}, {"name": "pgd", "epsilon": "51/255", "steps": 12}],
    }
    results = sweep.run(config)
    assert results.output_directory.read_manifest().devices == [get_device_name(device)]
    assert set(results.examples.query("attack == 'minnorm'")["status"]) == {"success"}
    verdicts = results.verdicts.query("victim == 'mnist-cw-b'")
    stored_images = torch.tensor(results.images(verdicts["example_id"]))
    predictions = load_bundled_model("mnist-cw-b")(stored_images).argmax(1)
    assert predictions.tolist() == verdicts["prediction"].tolist()


def test_randomized_model_is_attacked_with_seeded_samples(base_config, tmp_path):
    class RandomizedModel(torch.nn.Sequential):
        def forward(self, images):
            return super().forward(images + 0.01 * torch.randn_like(images))

    np.savez(tmp_path / "data.npz", images=np.float32([(0.5, 0.5)]), labels=[0])
    config = base_config | {
        "data": {"source": tmp_path / "data.npz"},
        "sources": ["randomized"],
        "attacks": [{"name": "minnorm", "kappa": 1, "steps": 40}],
    }
    models = {"randomized": {"factory": RandomizedModel(*create_linear_model()), "draws": 2}}
    results = sweep.run(config, models=models)
    assert results.examples["l2"].item() == pytest.approx(0.3, abs=0.03)
    assert results.verdicts["fooled"].item()


def test_adversarial_training_reaches_robust_accuracy(device, base_config, tmp_path):
    def build_model():
        return torch.nn.Sequential(torch.nn.Conv2d(1, 4, 4, 4), torch.nn.Flatten(), torch.nn.Linear(196, 10))

    images, labels = load_mnist(500)
    np.savez(tmp_path / "train.npz", images=images, labels=labels)
    recipe = {"epochs": 4, "batch_size": 50, "optimizer": "adam", "epsilon": 0.02, "pgd_steps": 2}
    recipe |= {"data": {"source": tmp_path / "train.npz"}, "test": {"source": "mnist", "start": 500, "count": 100}}
    weight_paths = sweep.train(base_config, models={"model": {"factory": build_model, "train": recipe}})
    metadata = read_training_metadata(weight_paths["model"])
    assert metadata["device"] == get_device_name(device)
    assert metadata["accuracy"] >= metadata["pgd_accuracy"] > 0.5
