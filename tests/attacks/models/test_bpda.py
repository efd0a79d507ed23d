"""Preprocessing steps, surrogates, and models without a gradient."""

import numpy as np
import pytest
import torch
from torch import nn

from attacks import PGD, Classifier, Ensemble, InputError, MaxMargin, MinNorm, Square, judge
from tests.linear_models import create_affine_model, create_center_batch, create_images, create_linear_model


def round_with_numpy(images, decimals=1):
    return np.round(images.numpy(), decimals)


def compute_numpy_logits(images):
    return create_linear_model()(torch.from_numpy(images.numpy()))


def compute_detached_logits(images):
    return create_linear_model()(images.detach())


def compute_floor_division_logits(images):
    return create_linear_model()(images // 0.01 * 0.01)


def compute_logits_and_gradient(model, images):
    images = images.clone().requires_grad_()
    logits = model(images)
    (gradient,) = torch.autograd.grad(logits[:, 1].sum(), images)
    return logits.detach(), gradient.flatten().tolist()


parametrize_models_without_gradient = pytest.mark.parametrize(
    "model", [compute_numpy_logits, compute_detached_logits, compute_floor_division_logits]
)


def test_step_is_exact_in_the_forward_pass_and_the_identity_in_the_backward_pass():
    model = create_linear_model()
    classifier = Classifier(model, std=0.5, preprocess=round_with_numpy, preprocess_args={"decimals": 0})
    logits, gradient = compute_logits_and_gradient(classifier, create_images((0.3, 0.7)))
    assert torch.equal(logits, model(create_images((0, 2))))
    assert gradient == [6, 8]


def test_step_may_modify_its_input():
    images = create_images((0.3, 0.7))
    Classifier(create_linear_model(), preprocess=torch.Tensor.round_)(images)
    assert torch.equal(images, create_images((0.3, 0.7)))


@pytest.mark.parametrize("step", [lambda images: images[..., :1], lambda images: images.byte(), lambda images: None])
def test_invalid_step_output_is_rejected(step):
    with pytest.raises(InputError, match="preprocess must return"):
        judge(Classifier(create_linear_model(), preprocess=step), *create_center_batch())


def test_surrogate_replaces_only_the_gradient():
    surrogate = create_affine_model([[0, 0], [1, 2]], [-torch.inf, 7])
    images = create_images((0.3, 0.7))
    logits, gradient = compute_logits_and_gradient(Classifier(compute_numpy_logits, surrogate=surrogate), images)
    assert torch.equal(logits, compute_numpy_logits(images))
    assert gradient == [1, 2]


def test_surrogate_receives_the_preprocessed_pixels_without_normalization():
    classifier = Classifier(
        create_linear_model(), std=0.5, preprocess=torch.round, surrogate=lambda images: images.flatten(1).square()
    )
    assert compute_logits_and_gradient(classifier, create_images((0.3, 0.7)))[1] == [0, 2]


def test_evaluator_does_not_call_the_surrogate():
    classifier = Classifier(create_linear_model(), surrogate=lambda images: pytest.fail("the surrogate was called"))
    assert judge(classifier, *create_center_batch()).margin.tolist() == [-0.5]


def test_dtype_conversion_includes_the_surrogate():
    surrogate = create_linear_model()
    Ensemble([Classifier(create_linear_model(), surrogate=surrogate)]).double()
    assert surrogate[1].weight.dtype == torch.float64


def test_surrogate_is_in_evaluation_mode_only_during_the_attack():
    surrogate = nn.Sequential(nn.Dropout(1.0), create_linear_model())
    result = MinNorm()(Classifier(compute_numpy_logits, surrogate=surrogate), *create_center_batch())
    assert result.l2.item() == pytest.approx(0.1, abs=1e-3)
    assert surrogate.training


@pytest.mark.parametrize(
    ("surrogate", "expected_message"),
    [
        (nn.Sequential(create_linear_model(), nn.Softmax(1)), "surrogate: the model returns probabilities"),
        (create_affine_model(torch.ones(3, 2), [0, 1, 2]), "the surrogate has 3 classes, but the model has 2"),
        (Ensemble([create_linear_model()], fusion="every"), "fusion `every`"),
        (Classifier(create_linear_model(), draws=2), "surrogate cannot have `draws`"),
        (compute_numpy_logits, "the surrogate has no gradient"),
        ("network", "surrogate must be a function"),
    ],
)
def test_invalid_surrogate_is_rejected(surrogate, expected_message):
    with pytest.raises(InputError, match=expected_message):
        PGD()(Classifier(create_linear_model(), surrogate=surrogate), *create_center_batch())


@pytest.mark.parametrize("attack", [MaxMargin(epsilon=0.3, eot_samples=3), PGD(epsilon=0.3, steps=10, step_size=0.1)])
def test_ensemble_of_randomized_bpda_members_is_attacked(attack):
    def add_noise(images):
        return images.numpy() + np.float32(0.01) * torch.randn_like(images).numpy()

    members = [
        Classifier(create_linear_model(), preprocess=add_noise, draws=2),
        Classifier(compute_numpy_logits, preprocess=add_noise, surrogate=create_linear_model(), draws=2),
    ]
    assert attack(Ensemble(members, fusion="every"), *create_center_batch()).status == ["success"]


@parametrize_models_without_gradient
def test_gradient_attack_on_a_model_without_a_gradient_names_the_alternatives(model):
    with pytest.raises(InputError, match=r"no gradient.*BPDA.*`preprocess`.*`surrogate`.*`square`"):
        MaxMargin()(model, *create_center_batch())


def test_ensemble_with_one_member_without_a_gradient_is_rejected():
    detached_model = create_linear_model().requires_grad_(False)
    ensemble = Ensemble([create_linear_model(), lambda images: detached_model(images.detach())])
    with pytest.raises(InputError, match="member at index 1 has no gradient"):
        PGD()(ensemble, *create_center_batch())


@parametrize_models_without_gradient
def test_square_needs_no_gradient(model):
    result = Square(epsilon=0.3, queries=50)(model, *create_center_batch())
    assert result.status == ["success"]
    assert result.backward_passes.tolist() == [0]
