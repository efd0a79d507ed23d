"""Quantization preserves a minimum-norm success, and never exceeds a budget."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from attacks import MinNorm
from attacks.algorithms.custom import create_function_attack
from attacks.runtime.quantization import quantize_within_budget
from tests.attacks.table import parametrize_attacks, parametrize_linf_budget_attacks
from tests.linear_models import create_affine_model, create_images, create_test_problem


def test_quantization_adds_at_most_one_level_in_linf_and_no_pixel_in_l0():
    for norm, max_increase in (("linf", 1 / 255), ("l0", 0)):
        float_result, quantized_result = (
            MinNorm(norm=norm)(*create_test_problem(), levels=levels) for levels in (None, 256)
        )
        assert (getattr(quantized_result, norm) <= getattr(float_result, norm) + max_increase).all()


def test_l2_quantization_preserves_a_perturbation_below_one_level_per_pixel():
    clean_images = torch.full((1, 10_000), 100 / 255)
    quantized_images = quantize_within_budget(clean_images + 0.001, clean_images, torch.tensor([0.1]), "l2", 256)
    assert 0.099 < (quantized_images - clean_images).norm() <= 0.1


def test_l0_repair_adds_few_pixels_between_tied_classes():
    """Pixel 0 raises the margin over one class and lowers it over the other, so the margins tie between levels."""
    weights = torch.zeros(3, 40)
    weights[:, 0] = torch.tensor([-255.0, 255.0, 0.0])
    weights[2, 1:] = 3
    model = create_affine_model(weights, [100.4, -100.6, 0])
    clean_images = torch.zeros(1, 1, 1, 40)

    def set_first_pixel(model, images, labels, targets, norm="l0"):
        return images.index_fill(3, torch.tensor([0]), 100.5 / 255)

    attack = create_function_attack(set_first_pixel, "set_first_pixel")()
    result = attack(model, clean_images, torch.tensor([0]), torch.tensor([2]), levels=256)
    assert result.success.item()
    assert result.l0.item() <= 5


# JSMA always saturates its pixels, and in L0 every level past the boundary has the same distance.
@parametrize_attacks(lambda attack: not attack.has_fixed_budget and attack.norm != "l0")
def test_quantized_example_succeeds_after_png_encoding(attack):
    model = create_affine_model([[0], [255]], [0, -100.3])
    if attack.name != "minnorm":
        attack = type(attack)()
    result = attack(model, create_images((100 / 255,)), torch.tensor([0]), levels=256)
    png_buffer = io.BytesIO()
    Image.fromarray((result.images[0, 0] * 255).round().byte().numpy()).save(png_buffer, "png")
    decoded_pixels = np.array(Image.open(png_buffer))
    assert decoded_pixels.tolist() == [[101]]
    assert model(torch.tensor(decoded_pixels)[None] / 255).argmax() == 1


@parametrize_linf_budget_attacks
@pytest.mark.parametrize(("epsilon", "expected_level"), [(0.3, 176), (8 / 255, 108), (0, 100), (1.0, 255)])
def test_linf_quantization_rounds_toward_the_clean_image(attack, epsilon, expected_level):
    model = create_affine_model([[0], [1]], [0, -2])
    result = replace(attack, epsilon=epsilon)(model, create_images((100 / 255,)), torch.tensor([0]), levels=256)
    assert round(result.images.item() * 255) == expected_level


# The stages of AutoAttack are in the table separately.
@parametrize_attacks(lambda attack: attack.has_fixed_budget and attack.name != "autoattack")
@given(epsilon=st.floats(0.07, 1), levels=st.sampled_from([None, 16, 256]), seed=st.integers(0, 99))
def test_budget_is_never_exceeded(attack, epsilon, levels, seed):
    result = replace(attack, epsilon=epsilon)(*create_test_problem(3, seed), levels=levels)
    assert getattr(result, attack.norm).max() <= epsilon + 1e-6
