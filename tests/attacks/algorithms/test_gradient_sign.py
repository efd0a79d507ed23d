"""FGSM, I-FGM, PGD and the epsilon scan."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attacks
from attacks import FGSM, IFGM, PGD
from tests.bundled_models import load_bundled_model, load_mnist
from tests.linear_models import (
    create_affine_model,
    create_center_batch,
    create_images,
    create_linear_model,
    create_test_problem,
)


@pytest.mark.parametrize("attack", [FGSM(), IFGM(steps=5)], ids=lambda attack: attack.name)
def test_distillation_is_reported_as_vanished_gradients(attack):
    images, labels = load_mnist(20)
    result = attack(load_bundled_model("mnist-cw-distilled"), images, labels)
    assert result.success.sum() < 10
    assert torch.equal(result.gradient_vanished, ~result.success)
    assert not attack(load_bundled_model("mnist-madry-robust"), images, labels).gradient_vanished.any()


@pytest.mark.parametrize("epsilon", [0.02, 0.1, 0.3])
def test_confident_model_is_not_reported_as_vanished_gradients(epsilon):
    assert not PGD(epsilon=epsilon)(load_bundled_model("mnist-cw-a"), *load_mnist(20)).gradient_vanished.any()


def test_saturation_is_reported_only_if_the_linearized_margin_crosses_zero():
    # The logits tie at a perturbation of 0.1, but only the incorrect class contributes to the cross-entropy gradient.
    model = create_affine_model([[-400, 0], [0, 1]], [240, -0.5])
    assert not IFGM(epsilon=0.05)(model, *create_center_batch()).gradient_vanished.item()
    assert IFGM(epsilon=0.2)(model, *create_center_batch()).gradient_vanished.item()


def test_default_step_sizes_match_sharma_and_chen():
    assert PGD(epsilon=0.4).get_settings()["step_size"] == pytest.approx(0.02)
    assert IFGM(epsilon=0.4).get_settings()["step_size"] == pytest.approx(0.01)


def test_best_restart_is_selected_per_row():
    arguments = create_test_problem(20)
    single_run_margins = PGD(epsilon=0.1, steps=2)(*arguments).margin
    margin_gains = PGD(epsilon=0.1, steps=2, restarts=3)(*arguments).margin - single_run_margins
    assert (margin_gains >= -1e-5).all()
    assert (margin_gains > 1e-3).any()
    assert (margin_gains < 1e-5).any()


def test_l2_pgd_perturbs_along_the_gradient():
    small_budget_result, large_budget_result = (
        PGD(norm="l2", epsilon=epsilon, step_size=0.05)(create_linear_model(), *create_center_batch())
        for epsilon in (0.099, 0.101)
    )
    assert (small_budget_result.status, large_budget_result.status) == (["failed"], ["success"])


def test_margin_loss_succeeds_on_a_distilled_model():
    assert PGD(loss="margin")(load_bundled_model("mnist-cw-distilled"), *load_mnist(10)).success.all()


def test_scan_finds_the_minimum_epsilon_when_larger_values_fail():
    def compute_band_logits(images):
        return torch.stack([0 * images.flatten(), 0.05 - (images.flatten() - 0.3).abs()], 1)

    result = attacks.FGS()(compute_band_logits, create_images((0.1,)), torch.tensor([0]))
    assert result.linf.item() == pytest.approx(39 / 255)


@given(epsilon=st.floats(0.01, 0.2), levels=st.sampled_from([None, 128]), restarts=st.integers(1, 3))
def test_stop_early_preserves_every_success(epsilon, levels, restarts):
    model, images, labels, _ = create_test_problem(12)
    attack = attacks.PGD(epsilon=epsilon, steps=8, restarts=restarts, momentum=0.5)
    full_result, early_stop_result = (
        replace(attack, stop_early=stop_early)(model.double(), images.double(), labels, levels=levels)
        for stop_early in (False, True)
    )
    assert (early_stop_result.success >= full_result.success).all()
    assert torch.allclose(
        early_stop_result.images[~early_stop_result.success], full_result.images[~early_stop_result.success]
    )
    assert (
        not full_result.success.any()
        or early_stop_result.backward_passes.sum() <= full_result.backward_passes.sum() + 12
    )


def test_stopped_row_resumes_if_quantization_removes_its_success():
    # The boundary is at level 100.3, and the steps are a tenth of a level.
    attack = attacks.PGD(epsilon=1 / 255, step_size=0.1 / 255, steps=30, stop_early=True)
    arguments = (create_affine_model([[0], [255]], [0, -100.3]), create_images((100 / 255,)), torch.tensor([0]))
    for seed in range(5):
        assert attack(*arguments, seed=seed).backward_passes.item() < 16
        assert attack(*arguments, seed=seed, levels=256).success.item()
