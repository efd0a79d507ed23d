"""The bundled weights."""

import pytest
import torch

from sweep.config.loader import load_config
from sweep.config.model_catalog import ModelCatalog
from sweep.models.builder import load_model
from sweep.models.bundled import BUNDLED_MODELS, create_bundled_config, get_bundled_weights_path
from sweep.models.checkpoints import read_training_metadata
from sweep.training.settings import TrainingRecipe
from tests.bundled_models import BUNDLED_DIRECTORY, load_bundled_model, load_mnist


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_accuracy_matches_the_metadata(name):
    images, labels = load_mnist(500)
    with torch.no_grad():
        predictions = load_model(create_bundled_config(name)).classifier(images).argmax(1)
    accuracy = (predictions == labels).double().mean()
    assert accuracy == pytest.approx(read_training_metadata(get_bundled_weights_path(name))["accuracy"], abs=0.01)
    assert accuracy > 0.98


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_recorded_recipe_matches_the_preset(name):
    preset_name = "train-" + name.rpartition("-")[0]
    expected_recipe = ModelCatalog(load_config(preset_name)).models[name].training.recipe
    assert TrainingRecipe(**read_training_metadata(get_bundled_weights_path(name))["recipe"]) == expected_recipe


def test_distilled_model_has_much_larger_logits():
    images, _ = load_mnist(100)
    undefended_logits = load_bundled_model("mnist-cw-b")(images)
    distilled_logits = load_bundled_model("mnist-cw-distilled")(images)
    assert distilled_logits.abs().mean() > 30 * undefended_logits.abs().mean()


def test_bundled_files_total_less_than_32_megabytes():
    assert sum(path.stat().st_size for path in BUNDLED_DIRECTORY.iterdir()) < 32e6
