"""The replayed layer chain, compared with the model under autograd."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import attacks
from attacks.models.layer_chain import record_layer_chain
from attacks.models.validation import use_classifier
from attacks.runtime import runner
from tests.attacks.table import ATTACK_TABLE


class Network(nn.Module):
    """A network in the functional style, with `activation` after its second convolution."""

    def __init__(self, activation=functional.relu, channel_count=3, kernel=3, padding=1):
        super().__init__()
        torch.manual_seed(0)
        self.activation = activation
        self.first = nn.Conv2d(channel_count, 8, kernel, padding=padding)
        self.norm = nn.BatchNorm2d(8)
        self.norm.running_var.uniform_(0.1, 2)
        self.second = nn.Conv2d(8, 8, kernel, padding=padding, bias=False)
        self.head = nn.Sequential(nn.LazyLinear(16), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(16, 4))
        self.eval()(torch.zeros(1, channel_count, 10, 9))

    def forward(self, images):
        features = self.norm(self.first(2 * images - 1)).relu()
        features = functional.max_pool2d(self.activation(self.second(features)), 2, ceil_mode=True)
        return 20 * self.head(features.reshape(features.size(0), -1))


def create_images(channel_count=3):
    return torch.rand(6, channel_count, 10, 9, generator=torch.Generator().manual_seed(0))


def record_chain(model, images):
    with use_classifier(model, images) as classifier:
        return record_layer_chain(classifier, images)


@given(
    channel_count=st.sampled_from([1, 3, 5]),
    kernel=st.sampled_from([3, (2, 3)]),
    padding=st.integers(0, 1),
    row_mask=st.lists(st.booleans(), min_size=6, max_size=6),
)
def test_logits_and_gradients_match_autograd(channel_count, kernel, padding, row_mask):
    model = attacks.Classifier(Network(functional.relu, channel_count, kernel, padding), mean=0.4, std=0.3)
    images = create_images(channel_count)
    logit_gradient = torch.randn(6, 4)
    inputs = images.clone().requires_grad_()
    expected_logits = model(inputs)
    (expected_gradient,) = torch.autograd.grad(expected_logits, inputs, logit_gradient)
    row_mask = torch.tensor(row_mask)

    with use_classifier(model, images) as classifier:
        logits, backward_pass = record_layer_chain(classifier, images).run_forward(images)
        assert torch.allclose(logits, expected_logits, atol=1e-5)
        assert torch.allclose(backward_pass.compute_gradient(logit_gradient), expected_gradient, atol=1e-5)
        masked_gradient = backward_pass.compute_masked_gradient(logit_gradient, row_mask)
    assert torch.allclose(masked_gradient, expected_gradient * row_mask[:, None, None, None], atol=1e-5)


class StraightThroughReLU(torch.autograd.Function):
    @staticmethod
    def forward(context, features):
        return features.relu()

    @staticmethod
    def backward(context, gradient):
        return gradient


class CallCounter(nn.Module):
    call_count = 0

    def forward(self, features):
        self.call_count += 1
        return features


def apply_hooked_identity(features):
    if features.requires_grad:
        features.register_hook(lambda gradient: gradient)
    return features


@pytest.mark.parametrize(
    "activation",
    [
        torch.tanh,
        StraightThroughReLU.apply,
        CallCounter(),
        apply_hooked_identity,
        lambda features: features + features.relu(),
        lambda features: features if features.max() < 1000 else -features,
        lambda features: features - 0 * features.detach(),
        lambda features: features * (1 if len(features) < 3 else 1.001),
        lambda features: features if features.requires_grad else features.round(),
        lambda features: features if torch.is_grad_enabled() else features.clamp(max=1000),
    ],
)
def test_model_that_a_chain_cannot_reproduce_is_rejected(activation):
    assert record_chain(Network(), create_images()) is not None
    assert record_chain(Network(activation), create_images()) is None


def test_weight_with_a_tensor_subclass_is_rejected():
    class CustomWeight(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    model = Network()
    weight = model.head[0].weight.detach().as_subclass(CustomWeight)
    del model.head[0].weight
    model.head[0].weight = weight
    assert record_chain(model, create_images()) is None


def test_hook_disables_the_chain():
    model = Network()
    chain = record_chain(model, create_images())
    with model.second.register_forward_hook(lambda *_: None):
        assert not chain.is_applicable
        assert record_chain(model, create_images()) is None
    assert chain.is_applicable


@pytest.mark.parametrize("name", ["cw_l2", "ead", "cw_linf", "pgd", "deepfool"])
@pytest.mark.parametrize("targeted", [True, False])
def test_attack_result_does_not_depend_on_the_chain(name, targeted, monkeypatch):
    model, images = Network(), create_images()
    labels, targets = model(images).topk(2).indices.unbind(1)
    arguments = (model, images, labels, targets if targeted and name != "deepfool" else None)
    result = ATTACK_TABLE[name](*arguments)
    monkeypatch.setattr(runner, "record_layer_chain", lambda model, images: None)
    expected = ATTACK_TABLE[name](*arguments)
    assert expected.success.any()
    assert result.status == expected.status
    assert torch.allclose(result.l2, expected.l2, rtol=0.02, equal_nan=True)
    assert result.backward_passes.sum() <= expected.backward_passes.sum()
