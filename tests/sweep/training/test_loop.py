"""The training loop."""

import copy

import pytest
import torch
from torch import nn

from attacks import PGD
from sweep.training.loop import train_model
from sweep.training.settings import TrainingRecipe
from tests.sweep.training.datasets import create_two_feature_dataset

BASE_RECIPE = TrainingRecipe(epochs=6, batch_size=20, optimizer="adam", learning_rate=0.03)
IMAGES, LABELS = map(torch.from_numpy, create_two_feature_dataset())


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))


def create_trained_model(recipe, checkpoint=None):
    model = create_model()
    list(train_model(model, recipe, IMAGES.numpy(), LABELS, checkpoint))
    return model.eval()


def create_checkpoint(recipe, epoch_count):
    checkpoints = train_model(create_model(), recipe, IMAGES.numpy(), LABELS)
    return copy.deepcopy(next(checkpoint for checkpoint in checkpoints if checkpoint["epochs_done"] == epoch_count))


def measure_attack_success_rate(model):
    return PGD(epsilon=0.2)(model, IMAGES, LABELS).success.double().mean()


@pytest.mark.parametrize("completed_epoch_count", [1, 3, 7, 9])
def test_resumed_training_produces_the_same_weights(completed_epoch_count):
    recipe = BASE_RECIPE.copy_with(temperature=5, epsilon=0.05, pgd_steps=2, schedule="triangle")
    resumed_model = create_trained_model(recipe, create_checkpoint(recipe, completed_epoch_count))
    assert torch.equal(resumed_model[0].weight, create_trained_model(recipe)[0].weight)


def test_adversarial_training_ignores_the_non_robust_feature():
    adversarial_recipe = BASE_RECIPE.copy_with(epsilon=0.2, pgd_steps=3, pgd_relative_step_size=0.7, ramp_epochs=1)
    assert measure_attack_success_rate(create_trained_model(BASE_RECIPE.copy_with(epochs=15))) > 0.8
    assert measure_attack_success_rate(create_trained_model(adversarial_recipe)) < 0.25


def test_distillation_increases_the_logit_scale():
    undefended_model = create_trained_model(BASE_RECIPE.copy_with(epochs=15))
    distilled_model = create_trained_model(BASE_RECIPE.copy_with(epochs=15, temperature=30))
    assert distilled_model(IMAGES).abs().mean() > 5 * undefended_model(IMAGES).abs().mean()


def test_weight_decay_reduces_the_weights():
    for recipe in (BASE_RECIPE, BASE_RECIPE.copy_with(optimizer="sgd")):
        decayed_model = create_trained_model(recipe.copy_with(weight_decay=0.1))
        assert decayed_model[0].weight.norm() < 0.7 * create_trained_model(recipe)[0].weight.norm()


@pytest.mark.parametrize(
    ("augmentation", "expected_columns"), [({"flip": True}, {1, 4}), ({"crop_padding": 1}, {0, 1, 2})]
)
def test_model_trains_on_augmented_images_in_mixed_precision(augmentation, expected_columns):
    images = torch.zeros(60, 1, 6, 6)
    images[..., 1] = 1
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    calls = []
    model.register_forward_hook(lambda _, inputs, logits: calls.append((inputs[0], logits.dtype)))
    recipe = BASE_RECIPE.copy_with(epochs=1, batch_size=60, bfloat16=True, **augmentation)
    list(train_model(model, recipe, images.numpy(), LABELS[:60]))
    ((inputs, logit_dtype),) = calls
    assert set(inputs[:, 0, 3].argmax(1).tolist()) == expected_columns
    assert logit_dtype == torch.bfloat16
    assert model[1].weight.dtype == torch.float32
