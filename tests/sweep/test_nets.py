"""The architectures that have no bundled weights."""

import torch

from sweep.nets import resnet18_cifar


def test_cifar_resnet_keeps_the_resolution_in_its_first_stage():
    network = resnet18_cifar(classes=7).eval()
    shapes = []
    network.layer1.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    assert network(torch.rand(2, 3, 32, 32)).shape == (2, 7)
    assert shapes == [(2, 64, 32, 32)]
