"""The checks that every attack must pass."""

from dataclasses import fields, replace
from functools import cache

import pytest
import torch

from attacks import ATTACKS, InputError, judge
from tests.attacks.table import (
    ALTERNATIVE_VALUES,
    ATTACK_TABLE,
    create_problem,
    get_result_tensors,
    is_single_solver_attack,
    parametrize_all_attacks,
    parametrize_attacks,
    parametrize_linf_budget_attacks,
    parametrize_minimum_norm_attacks,
    parametrize_single_solver_attacks,
)
from tests.linear_models import (
    create_affine_model,
    create_center_batch,
    create_images,
    create_linear_model,
    create_test_problem,
)

# These settings change the number of passes. Every other setting must change the images.
COST_SETTINGS = ("abort_early", "largest_c", "extra_steps")
ALTERNATIVE_CHOICES = {
    True: False,
    False: True,
    "l2": "linf",
    "margin": "cross_entropy",
    "cross_entropy": "margin",
    "logits": "probabilities",
    "probabilities": "logits",
}


def test_attack_table_is_complete():
    assert {attack.name for attack in ATTACK_TABLE.values()} == set(ATTACKS)


@parametrize_all_attacks
@pytest.mark.parametrize("levels", [None, 256])
@pytest.mark.parametrize("targeted", [True, False])
def test_results_match_an_independent_evaluation(attack, levels, targeted, device):
    model, images, labels, targets = (value.to(device) for value in create_test_problem())
    if targeted and attack.name == "deepfool":
        with pytest.raises(InputError, match="no targeted form"):
            attack(model, images, labels, targets)
        return
    original_arguments = [value.clone() for value in (images, labels, targets)]
    result = attack(model, images, labels, targets if targeted else None, levels=levels)

    assert all(torch.equal(*pair) for pair in zip(original_arguments, (images, labels, targets), strict=True))
    assert {value.device for value in get_result_tensors(result).values()} == {images.device}
    assert result.images.min() >= 0
    assert result.images.max() <= 1
    assert result.success.sum() >= (4 if attack.name in ("fgsm", "fgs", "square") else 7)
    if levels:
        assert torch.equal(result.images.cpu(), (result.images.cpu() * 255).round() / 255)
    # One image at a time: a success must be reproducible at another batch size.
    verdict = judge(model, result.images, labels, targets if targeted else None, batch_size=1)
    assert torch.equal(verdict.hit_target if targeted else verdict.fooled, result.success)
    assert torch.allclose(verdict.margin[result.has_image], result.margin[result.has_image], atol=1e-4)
    perturbation = (result.images - images).flatten(1)[result.has_image]
    for name, order in (("l1", 1), ("l2", 2), ("linf", torch.inf)):
        assert torch.allclose(getattr(result, name)[result.has_image], perturbation.norm(order, dim=1))
    assert result.l0.nan_to_num().tolist() == (result.images != images).any(1).sum((1, 2)).tolist()


@parametrize_single_solver_attacks
def test_seed_determines_the_result(attack):
    arguments = create_problem(attack, 3)
    first_images, same_seed_images, other_seed_images = (attack(*arguments, seed=seed).images for seed in (1, 1, 2))
    assert torch.equal(first_images, same_seed_images)
    assert torch.equal(first_images, other_seed_images) == (attack.name not in ("pgd", "minnorm"))


@parametrize_attacks(lambda attack: attack.name != "deepfool")
def test_target_equal_to_the_label_is_skipped(attack):
    model = create_affine_model(torch.eye(6, 7), torch.zeros(6))
    images = create_images((0, 0, 0, 0.6, 0, 0.5, 0), (0, 0, 0, 0.5, 0, 0.6, 0))
    result = attack(model, images, torch.tensor([3, 5]), torch.tensor([3, 3]))
    assert result.status == ["skipped", "success"]
    assert result.has_image.tolist() == [False, True]


@parametrize_all_attacks
@pytest.mark.parametrize("shift", [-100.0, 100.0])
def test_logit_offset_has_no_effect(attack, shift):
    expected = attack(create_linear_model(), *create_center_batch())
    result = attack(create_linear_model(shift=shift), *create_center_batch())
    assert result.status == ["success"]
    assert result.l2.item() == pytest.approx(expected.l2.item(), rel=0.01)


@parametrize_all_attacks
@pytest.mark.parametrize("scale", [1e-12, 1e-3, 1e3, 1e6])
def test_scaled_logits_are_never_reported_as_robustness(attack, scale):
    result = attack(create_linear_model(scale), *create_center_batch())
    assert result.success.item() or result.gradient_vanished.item()


@cache
def run_with_table_settings(attack):
    return attack(*create_problem(attack))


@pytest.mark.parametrize(
    ("attack", "setting_name"),
    [
        (attack, setting.name)
        for attack in ATTACK_TABLE.values()
        for setting in fields(attack)
        if is_single_solver_attack(attack)
        and (setting.name != "beta" or attack.norm == "elastic")
        # Only some methods read the pool, which test_transfer.py checks.
        and setting.name != "reference_pool"
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_setting_changes_the_result(attack, setting_name):
    arguments = create_problem(attack)
    if setting_name in ALTERNATIVE_VALUES:
        changes = {setting_name: ALTERNATIVE_VALUES[setting_name]}
    else:
        changes = {setting_name: ALTERNATIVE_CHOICES.get(getattr(attack, setting_name), "l2")}
    if setting_name == "norm":
        changes |= {"epsilon": 0.3} if attack.has_fixed_budget else {"beta": None}
    original_result = run_with_table_settings(attack)
    changed_result = replace(attack, **changes)(*arguments)
    if setting_name in COST_SETTINGS:
        assert not torch.equal(original_result.forward_passes, changed_result.forward_passes)
    else:
        assert not torch.equal(original_result.images, changed_result.images)


@parametrize_minimum_norm_attacks
def test_unreachable_kappa_fails_without_an_image(attack):
    images, labels = create_center_batch()
    result = replace(attack, kappa=10)(create_linear_model(), images, labels, levels=256)
    assert result.status == ["failed"]
    assert not result.has_image.any()
    assert not result.gradient_vanished.any()
    assert result.l2.isnan().all()
    assert torch.equal(result.images, images)


@parametrize_minimum_norm_attacks
def test_misclassified_image_needs_no_perturbation(attack):
    result = attack(create_linear_model(), create_images((1, 1)), torch.tensor([0]), levels=256)
    assert (result.status, result.l2.item()) == (["success"], 0)


@parametrize_linf_budget_attacks
def test_budget_determines_success(attack):
    small_budget_result, large_budget_result = (
        replace(attack, epsilon=epsilon)(create_linear_model(), *create_center_batch()) for epsilon in (0.07, 0.08)
    )
    assert (small_budget_result.status, large_budget_result.status) == (["failed"], ["success"])
    assert small_budget_result.has_image.all()
    assert small_budget_result.linf.item() == pytest.approx(0.07)


@parametrize_linf_budget_attacks
def test_epsilon_above_one_or_below_one_level_is_rejected(attack):
    with pytest.raises(InputError, match="8/255"):
        replace(attack, epsilon=8)
    with pytest.raises(InputError, match="no pixel could change"):
        replace(attack, epsilon=0.001)(create_linear_model(), *create_center_batch(), levels=256)
