"""Random crops and flips of training images. They use torch's global generator, which the loop seeds per epoch."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def crop_randomly(images: Tensor, padding: int) -> Tensor:
    """Surround each image with `padding` black pixels, and cut a random window of its original size from it.

    Args:
        images: Shape (batch_size, channels, height, width).
        padding: The largest shift along each axis, in pixels.
    """
    batch_size, _, height, width = images.shape
    windows = pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    row_offsets, column_offsets = torch.randint(2 * padding + 1, (2, batch_size), device=images.device)
    return windows[torch.arange(batch_size, device=images.device), :, row_offsets, column_offsets]


def flip_randomly(images: Tensor) -> Tensor:
    """Mirror each of `images` (batch_size, channels, height, width) horizontally with probability 0.5."""
    is_flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(is_flipped, images.flip(3), images)
