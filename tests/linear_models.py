"""Small models and inputs for tests. The minimum-norm perturbations of the linear models are known in closed form."""

import torch
from torch import nn


def create_affine_model(weight, bias):
    """Return a model with the logits `weight @ image.flatten() + bias`."""
    weight = torch.as_tensor(weight, dtype=torch.float32)
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": torch.as_tensor(bias, dtype=torch.float32)})
    return nn.Sequential(nn.Flatten(), layer)


def create_linear_model(scale=1.0, shift=0.0):
    """Return a model with the logits `scale * (0, 3a + 4b - 4) + shift` for the pixels (a, b).

    From (0.5, 0.5), the minimum-norm perturbations have L2 norm 0.1, Linf norm 1/14 and L1 norm 0.125.
    """
    return create_affine_model([[0, 0], [3 * scale, 4 * scale]], [shift, shift - 4 * scale])


def create_images(*pixel_rows):
    """Return one image of shape (1, 1, width) for each sequence of pixels."""
    return torch.tensor(pixel_rows, dtype=torch.float32)[:, None, None]


def create_center_batch():
    """Return the image (0.5, 0.5) and its label under `create_linear_model`."""
    return create_images((0.5, 0.5)), torch.tensor([0])


def create_convolutional_model(seed=0, class_count=4):
    """Return a seeded model for 3x6x6 images, with dropout and batch normalization."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Tanh(), nn.Flatten(), nn.Dropout(0.5)]
        model = nn.Sequential(*layers, nn.Linear(96, class_count))
    model[0].weight.data *= 3
    model[-1].weight.data *= 6
    return model.eval()


def create_test_problem(image_count=7, seed=0):
    """Return `create_convolutional_model()`, 8-bit images, its predictions as labels, and targets."""
    model = create_convolutional_model()
    images = torch.randint(256, (image_count, 3, 6, 6), generator=torch.Generator().manual_seed(seed)) / 255
    labels = model(images).argmax(1)
    return model, images, labels, (labels + 1 + torch.arange(image_count) % 3) % 4
