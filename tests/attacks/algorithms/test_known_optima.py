"""Minimum-norm attacks against closed-form optima, and against foolbox."""

from functools import partial

import pytest
import torch

import attacks
from attacks import EAD, CarliniWagnerL2, MinNorm
from tests.linear_models import (
    create_affine_model,
    create_center_batch,
    create_images,
    create_linear_model,
    create_test_problem,
)


@pytest.mark.parametrize("attack", [MinNorm, partial(CarliniWagnerL2, initial_c=0.1, search_steps=4)])
@pytest.mark.parametrize(("pixel_value", "kappa", "expected_distance"), [(0.5, 0, 0.1), (0.5, 1, 0.3), (0.0, 0, 0.8)])
def test_l2_distance_is_optimal_for_two_pixels(attack, pixel_value, kappa, expected_distance):
    result = attack(kappa=kappa)(create_linear_model(), create_images((pixel_value, pixel_value)), torch.tensor([0]))
    assert expected_distance <= result.l2.item() <= 1.01 * expected_distance


# Untargeted, the published attack follows the second most likely class, whose boundary need not be the nearest.
# At the default step size, Adam's momentum crosses the boundary at too small a c: 4% error here, as in foolbox.
@pytest.mark.parametrize(
    ("attack", "class_count"), [(MinNorm, 2), (MinNorm, 5), (partial(CarliniWagnerL2, step_size=0.002), 2)]
)
def test_l2_distance_is_optimal_for_a_linear_model(attack, class_count):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(class_count, 200, generator=generator)
    model = create_affine_model(weight, -weight.sum(1) / 2)
    images = 0.35 + 0.3 * torch.rand(8, 200, generator=generator)
    logits = model(images).detach()
    labels = logits.argmax(1)
    boundary_distances = (logits.amax(1, keepdim=True) - logits + 2) / (weight[labels, None] - weight).norm(dim=2)
    distance_ratios = attack(kappa=2)(model, images, labels).l2 / boundary_distances.amin(1)
    assert distance_ratios.min() >= 1
    assert distance_ratios.max() <= 1.01


@pytest.mark.parametrize(
    ("attack", "expected_distance", "tolerance"),
    [
        (MinNorm(norm="l1"), 0.125, 0.01),
        (MinNorm(norm="linf"), 1 / 14, 0.01),
        (MinNorm(norm="l0"), 1, 0),
        (attacks.CarliniWagnerL0(initial_c=0.1, largest_c=10), 1, 0),
        (attacks.CarliniWagnerLinf(initial_c=0.2, largest_c=1, steps=300), 1 / 14, 0.03),
        (attacks.CarliniWagnerL2(box="projected", search_steps=6, steps=300), 0.1, 0.01),
        (attacks.CarliniWagnerL2(box="clipped", search_steps=6, steps=300), 0.1, 0.01),
        (attacks.LBFGS(), 0.1, 0.01),
        (attacks.DeepFool(overshoot=0), 0.1, 0.01),
        (attacks.FGS(), 19 / 255, 1e-5),
        (attacks.IGS(), 19 / 255, 1e-5),
    ],
    ids=lambda value: f"{value.name}-{value.norm}" if hasattr(value, "name") else "",
)
def test_distance_is_optimal_in_each_norm(attack, expected_distance, tolerance):
    result = attack(create_linear_model(), *create_center_batch())
    assert getattr(result, attack.norm).item() == pytest.approx(expected_distance, rel=tolerance)


@pytest.mark.parametrize(
    "attack", [MinNorm(norm="l0"), attacks.CarliniWagnerL0(steps=200, step_size=0.05)], ids=["minnorm", "cw"]
)
def test_l0_counts_an_rgb_pixel_once(attack):
    # Success requires the three channels of the first pixel, or two channel values of different pixels.
    model = create_affine_model([[0] * 6, [2, 2.5, 2, 0, 2, 0]], [0, -4.25 - 2.2])
    result = attack(model, torch.full((1, 3, 1, 2), 0.5), torch.tensor([0]), levels=255)
    assert result.l0.item() == 1


@pytest.mark.parametrize("targeted", [True, False])
@pytest.mark.parametrize("name", ["cw_l2", "ead"])
def test_published_attacks_agree_with_foolbox(name, targeted):
    foolbox = pytest.importorskip("foolbox")
    model, images, labels, targets = create_test_problem(48)
    common_settings = {"steps": 150 if name == "ead" else 100, "abort_early": False}
    foolbox_settings = {"binary_search_steps": 6, "confidence": 1.0, "initial_const": 0.01, **common_settings}
    advsweep_settings = {"search_steps": 6, "kappa": 1.0, "initial_c": 0.01, **common_settings}
    foolbox_attack, attack = {
        "cw_l2": (foolbox.attacks.L2CarliniWagnerAttack(**foolbox_settings), CarliniWagnerL2(**advsweep_settings)),
        "ead": (
            foolbox.attacks.EADAttack(**foolbox_settings, regularization=0.003),
            EAD(**advsweep_settings, beta=0.003),
        ),
    }[name]
    goal = foolbox.TargetedMisclassification(targets) if targeted else foolbox.Misclassification(labels)
    perturbation = (foolbox_attack.run(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, goal) - images).flatten(1)
    result = attack(model, images, labels, targets if targeted else None)
    assert result.l2.mean().item() == pytest.approx(perturbation.norm(dim=1).mean().item(), rel=0.02)
    assert result.l1.mean().item() == pytest.approx(perturbation.norm(1, dim=1).mean().item(), rel=0.02)
