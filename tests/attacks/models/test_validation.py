"""The Python API validates and adapts a model as a sweep does, and masked classes change no result."""

import copy
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from attacks import Classifier, Ensemble, InputError, MinNorm, judge
from tests.attacks.table import (
    create_problem,
    parametrize_all_attacks,
    parametrize_runner_attacks,
    parametrize_single_solver_attacks,
    select_targets,
)
from tests.linear_models import create_center_batch, create_images, create_linear_model, create_test_problem

parametrize_interfaces = pytest.mark.parametrize(
    "evaluate",
    [
        MinNorm(steps=20),
        judge,
        lambda model, *arguments: MinNorm(steps=20)(Ensemble([create_linear_model(), model]), *arguments),
        lambda model, *arguments: judge(Ensemble([create_linear_model(), model], fusion="every"), *arguments),
    ],
    ids=["attack", "judge", "attack-ensemble", "judge-ensemble"],
)


def append_masked_classes(model, mask_value, images):
    return nn.functional.pad(model(images), (0, 2), value=mask_value)


@parametrize_interfaces
@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [
        (lambda logits: logits + 0.1 * torch.randn_like(logits), "randomized"),
        (lambda logits: logits - logits.mean(0), "batch-dependent"),
        (lambda logits: logits.softmax(1), "probabilities"),
    ],
)
def test_invalid_model_is_rejected(evaluate, transform, expected_message):
    model = create_linear_model()
    with pytest.raises(InputError, match=expected_message):
        evaluate(lambda images: transform(model(images)), *create_center_batch())


@parametrize_interfaces
def test_pixels_from_0_to_255_are_rejected(evaluate):
    images, labels = create_center_batch()
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        evaluate(create_linear_model(), 255 * images, labels)


@parametrize_interfaces
def test_structured_output_gives_the_same_result(evaluate):
    model = create_linear_model()
    result = evaluate(lambda images: {"logits": model(images).squeeze()}, *create_center_batch())
    assert torch.equal(result.margin, evaluate(model, *create_center_batch()).margin)


def test_module_called_by_a_function_runs_in_evaluation_mode_and_is_restored():
    model, images, labels, _ = create_test_problem()
    expected = MinNorm(steps=20)(model, images, labels)
    original_state_dict = copy.deepcopy(model.train().state_dict())
    result = MinNorm(steps=20)(lambda batch: model(batch), images, labels)
    assert result.success.all()
    assert torch.allclose(result.l2, expected.l2, rtol=0.02)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, original_state_dict[name]) for name, value in model.state_dict().items())


def test_randomized_model_with_masked_classes_is_rejected():
    model = create_linear_model()
    with pytest.raises(InputError, match="randomized"):
        judge(
            partial(append_masked_classes, lambda images: model(images + 0.01 * torch.rand(())), -1e9),
            *create_center_batch(),
        )


def test_randomized_model_is_attacked_through_a_classifier():
    model = create_linear_model()
    classifier = Classifier(lambda images: model(images + 0.02 * torch.randn_like(images)), draws=2)
    result = MinNorm(steps=30)(classifier, *create_center_batch())
    assert result.success.item()
    assert judge(classifier, result.images, create_center_batch()[1]).fooled.item()
    assert 0.1 < result.l2.item() < 0.2


@parametrize_single_solver_attacks
def test_masked_classes_change_no_result(attack):
    model, images, *classes = create_problem(attack, 2)
    model, images = model.double(), images.double()
    if attack.name == "pgd":
        attack = replace(attack, stop_early=True)
    expected = attack(model, images, *classes)
    result = attack(partial(append_masked_classes, model, -1e9), images, *classes)
    assert result.status == expected.status
    assert torch.allclose(result.images, expected.images, atol=1e-6)


@pytest.mark.parametrize("mask_value", [-1e3, -1e4, torch.finfo(torch.float32).min, -torch.inf])
def test_minimum_distance_is_exact_for_any_mask_value(mask_value):
    result = MinNorm()(partial(append_masked_classes, create_linear_model(), mask_value), *create_center_batch())
    assert result.l2.item() == pytest.approx(0.1, rel=0.01)


def test_rarely_applied_random_transform_is_detected():
    model = create_linear_model()
    with pytest.raises(InputError, match="randomized"):
        judge(lambda images: model(images + (random.random() < 0.03)), *create_center_batch())


@parametrize_runner_attacks
def test_model_in_training_mode_is_attacked_in_evaluation_mode_and_restored(attack):
    model, images, labels, targets = create_problem(attack, 3)
    expected = attack(model, images, labels, targets)
    model.train()[2].eval()
    original_state_dict = copy.deepcopy(model.state_dict())
    assert torch.equal(attack(model, images, labels, targets).images, expected.images)
    assert [layer.training for layer in model] == [True, True, False, True, True, True]
    assert all(torch.equal(value, original_state_dict[name]) for name, value in model.state_dict().items())
    for parameter in model.parameters():
        assert parameter.requires_grad
        assert parameter.grad is None
        assert parameter.is_contiguous()


@parametrize_runner_attacks
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_autograd_and_autocast_modes_of_the_caller_have_no_effect(attack, context):
    model, images, labels, targets = create_problem(attack, 2)
    expected = attack(model, images, labels, targets)
    with context():
        result = attack(model, images.clone(), labels.clone(), select_targets(targets, [0, 1]))
        assert torch.equal(result.images, expected.images)


@parametrize_all_attacks
def test_model_may_use_view_and_modify_its_input(attack):
    model, images, labels, targets = create_problem(attack, 3)

    class InPlaceViewModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, images):
            features = self.model[:3](images.mul_(2).div(2))
            return self.model[-1](features.view(len(images), -1))

    result = attack(InPlaceViewModel(), images, labels, targets)
    assert result.success.any()
    assert torch.equal(judge(model, result.images, labels, targets).margin > 0, result.success)


@parametrize_runner_attacks
def test_normalized_pixels_are_rejected_but_rounding_error_is_accepted(attack):
    with pytest.raises(InputError, match=r"\[-2, 2\].*mean.*std"):
        attack(create_linear_model(), create_images((-2, 2)), torch.tensor([0]))
    assert attack(create_linear_model(), create_images((-3e-8, 1.0)), torch.tensor([1])).images.min() >= 0


@parametrize_runner_attacks
def test_invalid_models_and_labels_are_rejected(attack):
    with pytest.raises(InputError, match="probabilities"):
        attack(nn.Sequential(create_linear_model(), nn.Softmax(1)), *create_center_batch())
    with pytest.raises(InputError, match="no gradient"):
        attack(lambda images: create_linear_model()(images.detach()), *create_center_batch())
    with pytest.raises(InputError, match=r"labels contain 2.*0 to 1"):
        attack(create_linear_model(), create_center_batch()[0], torch.tensor([2]))
    with pytest.raises(InputError, match="labels must be 1 class"):
        attack(create_linear_model(), create_center_batch()[0], torch.tensor([0, 0]))
