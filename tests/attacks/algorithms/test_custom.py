"""Attacks that are defined by a user's function."""

import re
from pathlib import Path

import pytest
import torch

from attacks import Classifier, Ensemble, InputError, TransferModel
from attacks.algorithms.custom import create_function_attack
from tests.attacks.gradients.networks import create_batch, create_resnet
from tests.linear_models import create_center_batch, create_linear_model, create_test_problem


def test_evaluator_decides_the_success_of_a_function():
    def brighten_images(model, images, labels, targets, increment=0.1, kappa=0.0):
        model(images)
        return images + increment

    attack_class = create_function_attack(brighten_images, "brighten_images")
    assert attack_class(increment=0.05)(create_linear_model(), *create_center_batch(), levels=256).status == ["failed"]
    assert attack_class(increment=0.1)(create_linear_model(), *create_center_batch(), levels=256).status == ["success"]
    assert attack_class(kappa=1)(create_linear_model(), *create_center_batch()).status == ["failed"]
    with pytest.raises(InputError, match=r"outside \[0, 1\]"):
        attack_class(increment=0.6)(create_linear_model(), *create_center_batch())


def test_function_that_exceeds_its_budget_is_rejected():
    def scale_budget(model, images, labels, targets, epsilon, factor=1):
        return images + factor * epsilon

    attack_class = create_function_attack(scale_budget, "scale_budget")
    assert attack_class(epsilon=0.05)(create_linear_model(), *create_center_batch()).has_image.all()
    with pytest.raises(InputError, match=r"exceeds its epsilon of 0\.05"):
        attack_class(epsilon=0.05, factor=2)(create_linear_model(), *create_center_batch())


def test_zero_gradient_in_a_function_sets_gradient_vanished():
    def step_along_sign(model, images, labels, targets, epsilon=0.3):
        (gradient,) = torch.autograd.grad(model(images.requires_grad_())[:, 1].sum(), images)
        return images + epsilon * gradient.sign()

    attack = create_function_attack(step_along_sign, "step_along_sign")(epsilon=0.01)
    model = create_linear_model()
    assert attack(lambda images: model((4 * images).round() / 4), *create_center_batch()).gradient_vanished.item()
    assert not attack(model, *create_center_batch()).gradient_vanished.item()


@pytest.mark.parametrize(
    ("adapt_model", "prefix"),
    [
        (lambda model: model, ""),
        (lambda model: Classifier(model, mean=0.5), ""),
        (lambda model: Ensemble([create_resnet(1), model]), "members.1.model."),
    ],
)
def test_function_hooks_a_layer_by_its_own_name(adapt_model, prefix):
    network = create_resnet()
    # A layer of this size makes the oracle substitute CPU kernels, and so call the model through a function.
    network[-1] = torch.nn.Sequential(torch.nn.Linear(24, 1024), torch.nn.Linear(1024, 512), torch.nn.Linear(512, 5))
    feature_shapes = []

    def record_features(model, images, labels, targets, epsilon=0.1):
        layer = dict(model.named_modules())[f"{prefix}5.first"]
        layer.register_forward_hook(lambda _, inputs, output: feature_shapes.append(output.shape))
        model(images)
        return images

    create_function_attack(record_features, "record_features")()(adapt_model(network), *create_batch())
    assert feature_shapes == [(3, 6, 4, 4)]


def test_changed_layers_do_not_reach_the_evaluator():
    def change_layers(model, images, labels, targets, epsilon=0.1):
        model.get_submodule("0").register_forward_hook(lambda _, inputs, output: -output)
        model.get_submodule("1").forward = lambda features: features
        model.add_module("5", torch.nn.Identity())
        assert model(images).shape == (len(images), 96)
        model.train()
        return images

    model, images, labels, _ = create_test_problem()
    result = create_function_attack(change_layers, "change_layers")()(model, images, labels)
    assert torch.equal(result.margin, result.clean_margin)


@pytest.mark.parametrize(
    "change_model", [lambda model, _: next(model.parameters()).zero_(), lambda model, images: model.train()(images)]
)
def test_function_that_modifies_weights_is_rejected(change_model):
    def modify_weights(model, images, labels, targets, epsilon=0.1):
        change_model(model, images)
        return images

    with pytest.raises(InputError, match=r"modify_weights modified .* in place"):
        create_function_attack(modify_weights, "modify_weights")()(*create_test_problem()[:3])


def test_transfer_model_is_seeded_per_row():
    def step_with_parts(model, images, labels, targets, epsilon=0.1):
        logits = TransferModel(model, images, "noise+warp+bpa", epsilon)(images.requires_grad_())
        (gradient,) = torch.autograd.grad(logits[:, 0].sum(), images)
        return (images + 1e-2 * gradient).clamp(0, 1)

    attack = create_function_attack(step_with_parts, "step_with_parts")()
    model = create_resnet().double()
    images, labels = create_batch()
    images = images.double()
    expected = attack(model, images, labels).images[2:]
    torch.testing.assert_close(attack(model, images[2:], labels[2:]).images, expected, atol=1e-12, rtol=0)
    assert (attack(model, images[2:], labels[2:], seed=1).images - expected).abs().max() > 1e-9


@pytest.mark.parametrize("method", ["auto", "mi", "ti", "cfm", "dem"])
def test_transfer_model_rejects_a_part_that_it_cannot_apply(method):
    with pytest.raises(InputError, match=f"the part {method} is more than a change of the model"):
        TransferModel(create_resnet(), create_batch()[0], method)


def load_documented_attack(function_name):
    page = (Path(__file__).parents[3] / "docs/custom-attacks.md").read_text()
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, namespace)
    return create_function_attack(namespace[function_name], function_name)


def test_documented_feature_attack_moves_the_features_more_than_noise():
    model = create_resnet()
    images, labels = create_batch()
    examples = load_documented_attack("distort_features")(layer="4")(model, images, labels).images
    noisy_images = images + (examples - images).roll(1, 0)
    distance, noise_distance = ((model[:5](batch) - model[:5](images)).norm() for batch in (examples, noisy_images))
    assert distance > 1.5 * noise_distance


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("library_name", ["foolbox", "torchattacks"])
def test_documented_library_wrapper_succeeds(library_name):
    pytest.importorskip(library_name)
    result = load_documented_attack(f"run_{library_name}")(epsilon=0.3)(*create_test_problem()[:3])
    assert result.success.all()
    assert result.backward_passes.min() >= 10
