"""The models, images and sizes of the GPU check. Nothing is downloaded."""

from dataclasses import dataclass

import torch
import torchvision

from tests.benchmarks.problem import Problem
from tests.bundled_models import load_bundled_model, load_mnist

BUNDLED_IMAGE_COUNT = 1000
IMAGE_SIZES = {"resnet18": 32, "resnet50": 224}
# The scale of each residual branch. Trained networks have small ones; at 1, a random network's gradient is chaotic.
RESIDUAL_SCALE = 0.2


@dataclass(frozen=True)
class CheckSize:
    """The size of each check. `row_counts` maps each model to the number of rows in its timings."""

    row_counts: dict
    image_count: int
    step_count: int
    minnorm_step_count: int
    search_settings: dict
    robust_model_name: str
    sweep_seed_count: int
    repeat_count: int
    pytest_arguments: tuple


FULL_SIZE = CheckSize(
    row_counts={"mnist-cw-a": 9000, "resnet18": 1000, "resnet50": 256},
    image_count=1000,
    step_count=40,
    minnorm_step_count=100,
    search_settings={},
    robust_model_name="mnist-madry-robust",
    sweep_seed_count=30,
    repeat_count=3,
    pytest_arguments=("--numprocesses=auto", "--maxprocesses=8"),
)
TINY_SIZE = CheckSize(
    row_counts={"mnist-cw-a": 2, "resnet18": 2, "resnet50": 1},
    image_count=2,
    step_count=2,
    minnorm_step_count=2,
    search_settings={"steps": 10, "search_steps": 1},
    # Both attacks succeed at once on an undefended model.
    robust_model_name="mnist-cw-a",
    sweep_seed_count=1,
    repeat_count=1,
    pytest_arguments=("-k", "fgsm", "--assert=plain"),
)


def create_images(model_name, image_count, device):
    """Return seeded, smooth 8-bit images of the size that the ResNet `model_name` takes."""
    coarse_images = torch.rand(image_count, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(device)
    images = torch.nn.functional.interpolate(coarse_images, IMAGE_SIZES[model_name], mode="bilinear")
    return images.mul_(255).round_().div_(255)


def build_resnet(model_name):
    """Return ResNet-18 for CIFAR-10 or ResNet-50 for ImageNet, with seeded random weights."""
    torch.manual_seed(0)
    if model_name == "resnet50":
        return torchvision.models.resnet50()
    # The CIFAR-10 variant does not downsample in its stem.
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1 = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = torch.nn.Identity()
    return model


def calibrate_resnet(model, images):
    """Give `model` the activation statistics of a trained network on `images`, and return it in evaluation mode."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
            if isinstance(module, torchvision.models.resnet.BasicBlock | torchvision.models.resnet.Bottleneck):
                getattr(module, "bn3", module.bn2).weight.fill_(RESIDUAL_SCALE)
        model.to(images.device).train()(images)
    return model.eval()


def create_problem(model_name, row_count, device, targeted=True):
    """Return a bundled model on MNIST, or a ResNet with random weights on random images."""
    if model_name.startswith("mnist"):
        images, labels = load_mnist(min(row_count, BUNDLED_IMAGE_COUNT))
        problem = Problem.from_model(model_name, load_bundled_model(model_name), images.to(device), labels, targeted)
        return problem[torch.arange(row_count) % len(problem)] if row_count > BUNDLED_IMAGE_COUNT else problem
    images = create_images(model_name, row_count, device)
    model = calibrate_resnet(build_resnet(model_name), images[:64])
    return Problem.from_model(model_name, model, images, targeted=targeted)
