"""The transforms that improve transfer."""

import pytest
import torch

import attacks
from tests.linear_models import create_affine_model, create_test_problem


def test_smoothing_reduces_the_differences_between_adjacent_pixels():
    model, images, labels, targets = create_test_problem()

    def compute_variation(smoothing):
        result = attacks.FGSM(norm="l2", smoothing=smoothing)(model, images, labels, targets)
        return (result.images - images).diff(dim=3).norm()

    assert compute_variation(1.5) < compute_variation(0) / 2


@pytest.mark.parametrize("diversity", [0.3, 1.0])
def test_diversity_is_the_fraction_of_downscaled_model_inputs(diversity):
    def record_inputs(images):
        if images.requires_grad and len(images) == 400:
            gradient_inputs.append(images.detach())
        return create_affine_model([[0] * 1600, [1e-4] * 1600], [0, -1])(images)

    gradient_inputs = []
    images = torch.linspace(0.5, 1, 400).reshape(-1, 1, 1, 1).repeat(1, 1, 40, 40)
    attacks.FGSM(diversity=diversity)(record_inputs, images, torch.zeros(400, dtype=torch.long), batch_size=400)
    # Downscaling a constant image by a factor in [0.9, 1] and zero-padding it scales its mean by the squared factor.
    area_ratios = gradient_inputs[0].mean((1, 2, 3)) / images.mean((1, 2, 3))
    assert (area_ratios < 0.9999).double().mean().item() == pytest.approx(diversity, abs=0.06)
    assert area_ratios.min().item() == pytest.approx(0.81, abs=0.02)
