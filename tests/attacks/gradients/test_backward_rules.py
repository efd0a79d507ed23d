"""Each backward rule against a network in which the same change is written by hand."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import pad, silu, unfold
from torch.utils.checkpoint import checkpoint

from attacks import Classifier, Ensemble, TransferModel
from attacks.gradients.estimator import bind_method
from attacks.gradients.methods import parse_method
from tests.attacks.gradients.networks import create_batch, create_resnet, create_transformer


def substitute_derivative(value, surrogate):
    return value.detach() + (surrogate - surrogate.detach())


def apply_smooth_relu(features, input_scale=1):
    return substitute_derivative(features.relu(), silu(input_scale * features) / input_scale)


def apply_smooth_pooling(pooling, features):
    """The derivative of a log-sum-exp is a softmax."""
    output = pooling(features)
    padded = pad(features, (pooling.padding,) * 4).flatten(0, 1)[:, None]
    windows = unfold(padded, pooling.kernel_size, pooling.dilation, 0, pooling.stride)
    return substitute_derivative(output, ((10 * windows).logsumexp(1) / 10).view(output.shape))


def assert_same_logits_and_gradient(model, expected_model):
    images = create_batch()[0].requires_grad_()
    logits, expected_logits = model(images), expected_model(images)
    gradient, expected = (torch.autograd.grad(values[:, 1].sum(), images)[0] for values in (logits, expected_logits))
    torch.testing.assert_close(logits, expected_logits)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


def apply_method(model, method):
    return TransferModel(model, create_batch()[0], method)


def rewrite_resnet(model, first_smooth_block=6, has_smooth_pooling=False, branch_factor=1, input_scale=1):
    smooth_relu = partial(apply_smooth_relu, input_scale=input_scale)

    def call_model(images):
        features = model[:2](images)
        features = apply_smooth_pooling(model[2], features) if has_smooth_pooling else model[2](features)
        for block_index, block in enumerate(model[3:9]):
            activation = smooth_relu if block_index >= first_smooth_block else torch.relu
            branch = block.second(activation(block.first(features)))
            if block_index % 2:
                branch = substitute_derivative(branch, branch_factor * branch)
            features = activation(branch + block.shortcut(features))
        return model[9:](features)

    return call_model


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("silu", {"first_smooth_block": 2}),
        ("bpa", {"first_smooth_block": 3, "has_smooth_pooling": True}),
        ("sgm", {"branch_factor": 0.2}),
        ("sgm+silu", {"first_smooth_block": 2, "branch_factor": 0.2}),
    ],
)
def test_rule_matches_a_rewritten_resnet(method, changes):
    model = create_resnet()
    assert_same_logits_and_gradient(apply_method(model, method), rewrite_resnet(model, **changes))
    assert_same_logits_and_gradient(model, rewrite_resnet(create_resnet()))


@pytest.mark.parametrize(("has_fixed_budget", "first_smooth_block", "input_scale"), [(False, 2, 1), (True, 0, 2.5)])
def test_default_rules_match_a_rewritten_resnet(has_fixed_budget, first_smooth_block, input_scale):
    classifier = Classifier(create_resnet()).eval()
    method = bind_method(parse_method("auto", has_fixed_budget), classifier, create_batch(1)[0], None)
    expected_model = rewrite_resnet(create_resnet(), first_smooth_block, True, 0.5, input_scale)
    with method.intercept_layers(torch.arange(3), torch.arange(3)):
        assert_same_logits_and_gradient(classifier, expected_model)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, features):
        context.save_for_backward(features)
        return features.square()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


@pytest.mark.parametrize("method", ["silu", "bpa+sgm"])
def test_rules_apply_inside_a_checkpoint(method):
    resnet = create_resnet()

    def model(images):
        return Square.apply(resnet(images))

    checkpointed_model = apply_method(lambda images: checkpoint(model, images, use_reentrant=False), method)
    assert_same_logits_and_gradient(checkpointed_model, apply_method(model, method))


def test_rules_apply_to_each_ensemble_member():
    members = [create_resnet(seed) for seed in (0, 1)]
    expected = Ensemble([rewrite_resnet(member, first_smooth_block=2) for member in members])
    assert_same_logits_and_gradient(apply_method(Ensemble(members), "silu"), expected)


@pytest.mark.parametrize("pooling", [nn.MaxPool2d(2), nn.MaxPool2d(3, 1, 1, dilation=2)])
def test_softmax_pooling_is_finite_for_large_activations(pooling):
    model = create_resnet()
    model[0].weight.mul_(50)
    model[2] = pooling
    model[-2] = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    expected = rewrite_resnet(model, first_smooth_block=3, has_smooth_pooling=True)
    assert_same_logits_and_gradient(apply_method(model, "bpa"), expected)


def apply_relu_as_a_statement(features):
    features.relu_()
    return features


@pytest.mark.parametrize("relu", [torch.relu, torch.Tensor.relu, nn.ReLU6(inplace=True), apply_relu_as_a_statement])
def test_silu_recognizes_every_form_of_relu(relu):
    convolution = create_resnet()[0]
    model = apply_method(lambda images: relu(convolution(images)).mean((2, 3)), "silu")
    assert_same_logits_and_gradient(model, lambda images: apply_smooth_relu(convolution(images)).mean((2, 3)))


def test_sgm_scales_the_new_features_of_a_dense_block():
    stem, block = create_resnet()[0], create_resnet()[3]

    def create_model(factor):
        def call_model(images):
            features = stem(images)
            new_features = block.first(features.tanh())
            return torch.cat([features, substitute_derivative(new_features, factor * new_features)], 1).sum(1)[:, 0]

        return call_model

    assert_same_logits_and_gradient(apply_method(create_model(1), "sgm"), create_model(0.2))


@pytest.mark.parametrize("implementation", ["fused", "explicit", "module"])
def test_pna_treats_attention_weights_as_constants(implementation):
    model = apply_method(create_transformer(implementation), "pna")
    assert_same_logits_and_gradient(model, create_transformer("detached"))


def test_rules_apply_to_an_exported_program():
    model = create_resnet()
    exported_model = torch.export.export(model, (create_batch()[0],), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    expected = rewrite_resnet(model, first_smooth_block=3, has_smooth_pooling=True, branch_factor=0.2)
    assert_same_logits_and_gradient(apply_method(exported_model, "bpa+sgm"), expected)
