"""Winograd's convolution, compared with torch's kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import attacks
from attacks.models import winograd
from attacks.models.autograd import find_graph_nodes
from attacks.models.evaluation_mode import use_evaluation_mode


def create_network(wide_layer, activation=None):
    layers = [nn.Conv2d(3, 64, 1), nn.Tanh(), wide_layer, activation or nn.ELU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(9 * wide_layer.out_channels, 5))


def uses_winograd(model, images):
    with use_evaluation_mode(model, images), torch.enable_grad():
        logits = winograd.enable_winograd(model, model, images[:1])(images.clone().requires_grad_())
    return any("Winograd" in node.name() for node in find_graph_nodes(logits))


@settings(max_examples=15)
@given(height=st.integers(13, 21), width=st.integers(13, 21), batch_size=st.integers(1, 3), bias=st.booleans())
def test_values_and_gradients_match_torch(height, width, batch_size, bias):
    torch.manual_seed(0)
    model = create_network(nn.Conv2d(64, 70, 3, padding=1, bias=bias))
    images = torch.rand(batch_size, 3, height, width)
    assert uses_winograd(model, images)
    results = []
    with use_evaluation_mode(model, images), torch.enable_grad():
        for function in (winograd.enable_winograd(model, model, images[:1]), model):
            inputs = images.clone().requires_grad_()
            logits = function(inputs)
            results.append((logits, *torch.autograd.grad(logits.square().sum(), inputs)))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"padding_mode": "reflect"}])
def test_other_convolution_is_unchanged(options):
    model = create_network(nn.Conv2d(64, 64, 3, **{"padding": 1} | options))
    assert not uses_winograd(model, torch.rand(1, 3, 32, 32))


def test_model_that_depends_on_exact_zeros_is_unchanged():
    class SignActivation(nn.Module):
        def forward(self, features):
            return features + features.sign()

    torch.manual_seed(0)
    model = create_network(nn.Conv2d(64, 64, 3, padding=1, bias=False), SignActivation())
    nn.init.zeros_(model[0].bias)
    assert not uses_winograd(model, torch.rand(1, 3, 16, 16))


def test_checkpointed_model_is_attacked():
    class CheckpointedNetwork(nn.Sequential):
        def forward(self, images):
            return checkpoint(super().forward, images, use_reentrant=False)

    torch.manual_seed(0)
    network = create_network(nn.Conv2d(64, 64, 3, padding=1))
    attack = attacks.Transfer(method="mi", norm="l2", epsilon=1, steps=2)
    images, labels = torch.rand(2, 3, 16, 16), torch.tensor([0, 1])
    examples = attack(CheckpointedNetwork(network), images, labels).images
    torch.testing.assert_close(examples, attack(network, images, labels).images)


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (attacks.Transfer(method="mi", steps=1), True),
        (attacks.MinNorm(method="di", steps=2), True),
        (attacks.MinNorm(method="ti", steps=2), False),
        (attacks.MinNorm(steps=2), False),
    ],
)
def test_algorithm_serves_only_gradients_whose_logits_decide_nothing(attack, expected):
    model = create_network(nn.Conv2d(64, 64, 3, padding=1))
    images = torch.rand(4, 3, 16, 16)
    labels = model(images).argmax(1)
    node_names = set()

    def record_nodes(_, inputs, logits):
        if len(logits) == len(images):
            node_names.update(node.name() for node in find_graph_nodes(logits))

    model.register_forward_hook(record_nodes)
    attack(model, images, labels)
    assert any("Winograd" in name for name in node_names) == expected
