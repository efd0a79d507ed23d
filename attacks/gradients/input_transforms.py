"""Random transforms of whole images. Each maps (batch_size, channel_count, height, width) to the same shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from attacks.gradients.sampling import RowSampler

_ADMIX_WEIGHT = 0.2
_MIN_LARGE_IMAGE_SIDE = 96
_DEM_SIZE_RATIOS = (1.14, 1.27, 1.4, 1.53, 1.66)


@dataclass(frozen=True)
class TransformContext:
    """The inputs of a transform, other than the images.

    Attributes:
        sampler: The source of all randomness.
        copy_index: Which of the transform's `copy_count` copies to produce.
        radius: The typical change of one pixel by the attack, with shape (batch_size,).
        reference_images: The reference pool, with shape (reference_count, ...), if the method has one.
    """

    sampler: RowSampler
    copy_index: int
    radius: Tensor
    reference_images: Tensor | None


@dataclass(frozen=True)
class InputTransform:
    """A differentiable transform of the images on which a gradient is computed.

    Attributes:
        apply: Maps images and a context to images.
        copy_count: The number of transformed copies whose gradients are averaged.
        view_count: `apply` concatenates this many batches, whose logits are averaged before the loss.
        is_spatial: Whether the images must have a height and a width.
    """

    apply: Callable[[Tensor, TransformContext], Tensor]
    copy_count: int = 1
    view_count: int = 1
    is_spatial: bool = True


def _broadcast_rows(values: Tensor, images: Tensor) -> Tensor:
    return values.to(images.dtype).reshape(-1, *[1] * (images.ndim - 1))


def apply_random_resize(
    images: Tensor, uniform_samples: Tensor, min_scale: float = 0.9, mode: str = "bilinear"
) -> Tensor:
    """Shrink each image and place it at a random offset on a black background (Xie et al., 2019).

    Args:
        images: Shape (batch_size, channel_count, height, width).
        uniform_samples: Values in [0, 1) for the scale and the two offsets, with shape (batch_size, 3).
        min_scale: The scale is uniform between this and 1.
        mode: The interpolation, `bilinear` or `nearest`.
    """
    scale_samples, horizontal_samples, vertical_samples = uniform_samples.unbind(1)
    zoom = 1 / (min_scale + (1 - min_scale) * scale_samples)
    horizontal_offset = (zoom - 1) * (2 * horizontal_samples - 1)
    vertical_offset = (zoom - 1) * (2 * vertical_samples - 1)
    zeros = torch.zeros_like(zoom)
    matrices = torch.stack([zoom, zeros, horizontal_offset, zeros, zoom, vertical_offset], 1).view(-1, 2, 3)
    grid = affine_grid(matrices, list(images.shape), align_corners=False)
    return grid_sample(images, grid, mode, align_corners=False)


def resize_and_pad(
    images: Tensor, context: TransformContext, size_ratio: float, probability: float = 1, mode: str = "bilinear"
) -> Tensor:
    """DI: with `probability`, shrink by up to `size_ratio`. One interpolation replaces the authors' two."""
    samples = context.sampler.sample_uniform(4).to(images.dtype)
    resized_images = apply_random_resize(images, samples[:, 1:], 1 / size_ratio, mode)
    return images.lerp(resized_images, _broadcast_rows(samples[:, 0] < probability, images))


def resize_at_five_ratios(images: Tensor, context: TransformContext) -> Tensor:
    """DEM (Zou et al., 2020): return the concatenation of five DI batches."""
    return torch.cat([resize_and_pad(images, context, size_ratio) for size_ratio in _DEM_SIZE_RATIOS])


def halve_pixels(images: Tensor, context: TransformContext) -> Tensor:
    """SI (Lin et al., 2020): divide copy i by 2^i."""
    return images * 0.5**context.copy_index


def add_reference_image(images: Tensor, context: TransformContext) -> Tensor:
    """Admix (Wang et al., 2021): add 0.2 times a random image of the reference pool."""
    references = context.reference_images
    assert references is not None
    return images.add(references[context.sampler.sample_index(len(references))], alpha=_ADMIX_WEIGHT)


def add_uniform_noise(images: Tensor, context: TransformContext, amplitude: float = 1) -> Tensor:
    """Add noise that is uniform within `amplitude` times the context's radius."""
    noise = context.sampler.sample_noise(images[0].numel()).to(images.dtype).view(images.shape)
    return images.addcmul(noise, _broadcast_rows(amplitude * context.radius, images))


def scale_brightness(images: Tensor, context: TransformContext, min_factor: float = 0.5) -> Tensor:
    """Multiply each image by a factor that is uniform between `min_factor` and 1."""
    return images * _broadcast_rows(context.sampler.sample_range(min_factor, 1), images)


def warp_for_image_size(images: Tensor, context: TransformContext, padding_mode: str = "zeros") -> Tensor:
    """Apply `warp_randomly` in full to large images. A model of digits or thumbnails tolerates only a slight warp."""
    if min(images.shape[2:]) >= _MIN_LARGE_IMAGE_SIDE:
        return warp_randomly(images, context, padding_mode)
    return warp_randomly(
        images, context, padding_mode, max_zoom=1.15, max_degrees=7, roll_probability=0, flip_probability=0
    )


def warp_randomly(
    images: Tensor,
    context: TransformContext,
    padding_mode: str = "zeros",
    max_zoom: float = 1.5,
    max_degrees: float = 20,
    roll_probability: float = 0.5,
    flip_probability: float = 0.5,
) -> Tensor:
    """Roll each axis, shrink, rotate, shift and mirror each image, with a single interpolation.

    Args:
        images: Shape (batch_size, channel_count, height, width).
        context: Provides the sampler.
        padding_mode: The background, `zeros` or `reflection`.
        max_zoom: The largest factor by which an image shrinks. The shift keeps an unrotated image inside the frame.
        max_degrees: The largest angle of the rotation.
        roll_probability: The probability of a cyclic shift by a uniform offset, for each axis.
        flip_probability: The probability of a horizontal flip.
    """
    sampler = context.sampler
    height, width = images.shape[2:]
    zoom = sampler.sample_range(1, max_zoom)[:, None]
    angle = sampler.sample_range(-1, 1)[:, None] * math.radians(max_degrees)
    flip_sign = 1 - 2 * (sampler.sample_uniform(1) < flip_probability)
    shift = (zoom - 1) * (2 * sampler.sample_uniform(2) - 1)
    roll = 2 * sampler.sample_uniform(2) * (sampler.sample_uniform(2) < roll_probability)

    # Coordinates span [-1, 1] on both axes, so a rotation includes the aspect ratio.
    columns = (2 * torch.arange(width, device=images.device) + 1) / width - 1
    rows = (2 * torch.arange(height, device=images.device) + 1) / height - 1
    column_direction = zoom * flip_sign * torch.cat([angle.cos(), angle.sin() * width / height], 1)
    row_direction = zoom * torch.cat([-angle.sin() * height / width, angle.cos()], 1)
    column_terms = column_direction[:, :, None] * columns + shift[:, :, None]
    grid = column_terms[:, :, None, :] + (row_direction[:, :, None] * rows)[:, :, :, None]
    # Only coordinates inside the image are rolled, so that the others still sample the background.
    roll = roll[:, :, None, None]
    grid = grid + (grid.abs() < 1) * (roll - 2 * (grid >= 1 - roll))
    return grid_sample(
        images, grid.permute(0, 2, 3, 1).to(images.dtype), padding_mode=padding_mode, align_corners=False
    )
