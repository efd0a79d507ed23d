"""The checks that a model must pass before it is attacked."""

import random

import numpy as np
import pytest
import torch

from attacks import Classifier, InputError
from sweep.models.checks import check_accuracy, validate_classifier, validate_gradient
from tests.bundled_models import load_bundled_model, load_mnist
from tests.linear_models import create_center_batch, create_linear_model, create_test_problem

parametrize_noise_sources = pytest.mark.parametrize(
    "sample_noise", [lambda: torch.rand(()), random.random, np.random.rand, lambda: random.choice([0, 1])]
)


def test_model_without_a_gradient_fails_only_the_gradient_check():
    classifier = Classifier(lambda images: create_linear_model()(torch.from_numpy(images.numpy())))
    images, _ = create_center_batch()
    assert validate_classifier(classifier, images) == 2
    with pytest.raises(InputError, match=r"no gradient.*BPDA.*`square`"):
        validate_gradient(classifier, images)


@parametrize_noise_sources
def test_randomized_model_requires_draws(sample_noise):
    model, images, _, _ = create_test_problem()
    with pytest.raises(InputError, match="Set `draws`"):
        validate_classifier(Classifier(lambda batch: model(batch + sample_noise())), images)


@parametrize_noise_sources
def test_randomized_model_with_draws_is_seeded_per_image(sample_noise):
    model, images, _, _ = create_test_problem()
    classifier = Classifier(lambda batch: model(batch + sample_noise()), draws=4)
    initial_random_state = torch.get_rng_state()
    assert validate_classifier(classifier, images) == 4
    assert torch.equal(classifier(images)[3:], classifier(images[3:]))
    assert torch.equal(torch.get_rng_state(), initial_random_state)


def test_batch_dependent_model_is_rejected():
    model, images, _, _ = create_test_problem()
    with pytest.raises(InputError, match="batch-dependent"):
        validate_classifier(Classifier(lambda batch: model(batch - batch.mean())), images)


def test_chance_accuracy_is_rejected_only_with_enough_images():
    model = load_bundled_model("mnist-cw-a")
    images, labels = load_mnist(64)
    wrong_labels = (labels + 1) % 10
    check_accuracy(model, images[:3], wrong_labels[:3], class_count=10)
    with pytest.raises(InputError, match="at chance"):
        check_accuracy(model, images, wrong_labels, class_count=10)
