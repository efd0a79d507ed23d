"""Transforms that cut each image into random blocks. Each is one coordinate map, so rows differ at fixed shapes."""

import math
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from attacks.gradients.input_transforms import TransformContext

_BLOCK_COUNT = 3
_BSR_MAX_ANGLE = math.radians(24)
_SIA_NOISE_AMPLITUDE = 16 / 255


class BlockOperation(IntEnum):
    """The operations of SIA."""

    VERTICAL_ROLL = 0
    HORIZONTAL_ROLL = 1
    VERTICAL_FLIP = 2
    HORIZONTAL_FLIP = 3
    ROTATION = 4
    SCALING = 5
    NOISE = 6


def _locate_positions(boundaries: Tensor, position_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the block index of each position, its offset in that block, and the block's length.

    `boundaries` (..., 4) starts with 0. The results have shape (..., position_count).
    """
    positions = torch.arange(position_count, device=boundaries.device)
    block_indices = (positions >= boundaries[..., 1:-1, None]).sum(-2)
    offsets = positions - boundaries.gather(-1, block_indices)
    return block_indices, offsets, boundaries.diff().gather(-1, block_indices)


def _shuffle_positions(samples: Tensor, extents: Tensor, position_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cut an axis of length `extents` (...) into strips, and reorder them by `samples` (..., 2, 3).

    Returns:
        For each output position: the index of its strip, the start of that strip in the input, the position's offset
        in the strip, and the strip's length. Each has shape (..., position_count).
    """
    weights = pad((1 + samples[..., 0, :]).cumsum(-1), (1, 0))
    boundaries = (weights / weights[..., -1:] * extents[..., None]).round().long()
    order = samples[..., 1, :].argsort(-1)
    shuffled_boundaries = pad(boundaries.diff().gather(-1, order).cumsum(-1), (1, 0))
    slot_indices, offsets, lengths = _locate_positions(shuffled_boundaries, position_count)
    strip_indices = order.gather(-1, slot_indices)
    return strip_indices, boundaries.gather(-1, strip_indices), offsets, lengths


def shuffle_and_rotate_blocks(images: Tensor, context: TransformContext) -> Tensor:
    """BSR (Wang et al., 2024): shuffle three strips, rotate each, and shuffle three pieces within each."""
    sampler = context.sampler
    height, width = images.shape[2:]
    # The map is computed for horizontal strips on a square that contains the image, and then transposed per row.
    size = max(height, width)
    is_transposed = sampler.sample_index(2).bool()
    first_extents = torch.where(is_transposed, width, height)
    second_extents = torch.where(is_transposed, height, width)
    strip_samples = sampler.sample_uniform(2 * _BLOCK_COUNT).unflatten(1, (2, _BLOCK_COUNT))
    piece_samples = sampler.sample_uniform(2 * _BLOCK_COUNT**2).unflatten(1, (_BLOCK_COUNT, 2, _BLOCK_COUNT))
    angles = _BSR_MAX_ANGLE * (2 * sampler.sample_uniform(_BLOCK_COUNT) - 1)
    strip_indices, starts, offsets, lengths = _shuffle_positions(strip_samples, first_extents, size)
    _, piece_starts, piece_offsets, _ = _shuffle_positions(piece_samples, second_extents[:, None], size)

    # `first` and `second` are coordinates relative to the center of the strip.
    half_lengths = (lengths[:, :, None] - 1) / 2
    first = offsets[:, :, None] - half_lengths
    second = piece_starts + piece_offsets - (second_extents[:, None, None] - 1) / 2
    second = second.gather(1, strip_indices[:, :, None].expand(-1, -1, size))
    angles = angles.gather(1, strip_indices)[:, :, None]
    rotated_first = (angles.cos() * first).addcmul(angles.sin(), second)
    rotated_second = (-angles.sin() * first).addcmul(angles.cos(), second)
    # A strip is surrounded by black, and not by its neighbors.
    coverage = (half_lengths + 1 - rotated_first.abs()).clamp(0, 1)
    source_first = rotated_first.clamp(-half_lengths, half_lengths) + (starts[:, :, None] + half_lengths + 0.5)
    source_first = source_first * (2 / first_extents[:, None, None]) - 1
    source_second = rotated_second * (2 / second_extents[:, None, None])

    maps = torch.stack([source_second, source_first, coverage], 1)
    transposed_maps = torch.stack([source_first.mT, source_second.mT, coverage.mT], 1)
    maps = torch.where(is_transposed[:, None, None, None], transposed_maps, maps)[:, :, :height, :width]
    maps = maps.to(images.dtype)
    return grid_sample(images, maps[:, :2].permute(0, 2, 3, 1), align_corners=False) * maps[:, 2:]


def _cut_axis(samples: Tensor, extent: int) -> Tensor:
    cuts = (1 + samples.sort(1).values * (extent - 1)).long()
    return pad(pad(cuts, (1, 0)), (0, 1), value=extent)


def _permute_within_blocks(boundaries: Tensor, extent: int, roll_fractions: Tensor, is_flipped: Tensor) -> Tensor:
    """Return the input position for each position on one axis and each block on the other: (batch_size, extent, 3).

    `roll_fractions` and `is_flipped` have shape (batch_size, block on this axis, block on the other axis).
    """
    block_indices, offsets, lengths = (values[:, :, None] for values in _locate_positions(boundaries, extent))
    shifts = (roll_fractions.take_along_dim(block_indices, 1) * lengths).long()
    is_flipped = is_flipped.take_along_dim(block_indices, 1)
    source_offsets = torch.where(is_flipped, lengths - 1 - offsets, (offsets - shifts) % lengths)
    return torch.arange(extent, device=boundaries.device)[:, None] - offsets + source_offsets


def transform_blocks(images: Tensor, context: TransformContext) -> Tensor:
    """SIA (Wang et al., 2023): cut each image into 3 x 3 blocks, and apply a random `BlockOperation` to each."""
    sampler = context.sampler
    height, width = images.shape[2:]
    row_boundaries = _cut_axis(sampler.sample_uniform(_BLOCK_COUNT - 1), height)
    column_boundaries = _cut_axis(sampler.sample_uniform(_BLOCK_COUNT - 1), width)
    block_shape = (_BLOCK_COUNT, _BLOCK_COUNT)
    operations = (len(BlockOperation) * sampler.sample_uniform(_BLOCK_COUNT**2)).long().unflatten(1, block_shape)
    amounts = sampler.sample_uniform(_BLOCK_COUNT**2).unflatten(1, block_shape)

    is_rotated = operations == BlockOperation.ROTATION
    source_rows = _permute_within_blocks(
        row_boundaries,
        height,
        amounts * (operations == BlockOperation.VERTICAL_ROLL),
        is_rotated | (operations == BlockOperation.VERTICAL_FLIP),
    )
    source_columns = _permute_within_blocks(
        column_boundaries,
        width,
        (amounts * (operations == BlockOperation.HORIZONTAL_ROLL)).mT,
        (is_rotated | (operations == BlockOperation.HORIZONTAL_FLIP)).mT,
    )
    row_blocks = _locate_positions(row_boundaries, height)[0][:, :, None]
    column_blocks = _locate_positions(column_boundaries, width)[0][:, None, :]

    def expand_columns(values: Tensor) -> Tensor:
        return values.gather(2, column_blocks.expand(-1, values.shape[1], -1))

    def expand_rows(values: Tensor) -> Tensor:
        return values.gather(1, row_blocks.expand(-1, -1, width))

    def expand_blocks(values: Tensor) -> Tensor:
        return expand_rows(expand_columns(values.to(images.dtype)))[:, None]

    pixel_indices = expand_columns(source_rows * width) + expand_rows(source_columns.mT)
    pixel_indices = pixel_indices.flatten(1)[:, None].expand(-1, images.shape[1], -1)
    permuted_images = images.flatten(2).gather(2, pixel_indices).view(images.shape)
    scales = expand_blocks(torch.where(operations == BlockOperation.SCALING, amounts, 1))
    is_noisy = expand_blocks(operations == BlockOperation.NOISE)
    noise = sampler.sample_noise(images[0].numel()).to(images.dtype).view(images.shape)
    noisy_images = permuted_images.add(noise, alpha=_SIA_NOISE_AMPLITUDE).clamp(0, 1)
    return (permuted_images * (scales - is_noisy)).addcmul(noisy_images, is_noisy)
