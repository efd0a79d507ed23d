"""Noise that is constant on the blocks of a grid. It leaves flat regions that per-pixel noise averages out in."""

import math

import torch
from torch import Tensor

# The number of blocks along each axis.
COARSE_GRID_SIZE = 5
FINE_GRID_SIZE = 10


def get_image_layout(image_shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return the channel count, height and width. An input that is not an image is one row of pixels."""
    if len(image_shape) == 3:
        channel_count, height, width = image_shape
        return channel_count, height, width
    return 1, 1, math.prod(image_shape)


def expand_blocks(values: Tensor, image_shape: tuple[int, ...], grid_sizes: Tensor) -> Tensor:
    """Fill each block of each channel with its first value.

    Args:
        values: Flat images, with shape (batch_size, feature_count).
        image_shape: The shape of one image.
        grid_sizes: The number of blocks along each axis, with shape (batch_size,). A block has at least one pixel.
    """
    channel_count, height, width = get_image_layout(image_shape)
    row_indices = _find_block_starts(height, grid_sizes)
    column_indices = _find_block_starts(width, grid_sizes)
    pixel_indices = (width * row_indices[:, :, None] + column_indices[:, None, :]).flatten(1)
    channels = torch.unflatten(values, 1, (channel_count, height * width))
    return channels.gather(2, pixel_indices[:, None].expand(-1, channel_count, -1)).flatten(1)


def _find_block_starts(length: int, grid_sizes: Tensor) -> Tensor:
    """Return the first index of the block that contains each index of an axis, with shape (batch_size, length)."""
    block_counts = grid_sizes.clamp(max=length)[:, None]
    block_indices = torch.arange(length, device=grid_sizes.device) * block_counts // length
    return (block_indices * length + block_counts - 1) // block_counts
