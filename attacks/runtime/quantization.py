"""Rounding images to a grid of levels within a budget. Images have shape (batch_size, feature_count)."""

import torch
from torch import Tensor

from attacks.geometry.linf import compute_linf_bounds

# Lets a budget such as 8/255, which floats cannot represent, reach the eighth level.
LEVEL_TOLERANCE = 4e-7


def convert_levels_to_pixels(pixel_levels: Tensor, max_level: int) -> Tensor:
    """Return `pixel_levels / max_level`, correctly rounded."""
    # A GPU divides by a Python number by multiplying with its reciprocal, which can differ in the last bit.
    return pixel_levels / torch.full((), max_level, dtype=pixel_levels.dtype, device=pixel_levels.device)


def quantize_within_budget(
    images: Tensor, clean_images: Tensor, epsilon: Tensor, norm: str, levels: int | None
) -> Tensor:
    """Return `images` on the grid of `levels`, if any, and within `epsilon` (batch_size,) in `linf`, `l2` or `l1`."""
    if levels is None:
        return images
    if norm == "linf":
        return _quantize_per_pixel(images, clean_images, epsilon, levels)
    return _quantize_greedily(images, clean_images, epsilon, levels, order=2 if norm == "l2" else 1)


def _quantize_per_pixel(images: Tensor, clean_images: Tensor, epsilon: Tensor, levels: int) -> Tensor:
    """Round each pixel to the nearest level within `epsilon` (batch_size,). If there is none, use the clean pixel."""
    max_level = levels - 1
    lower_bound, upper_bound = compute_linf_bounds(clean_images, epsilon[:, None])
    tolerance = LEVEL_TOLERANCE * max_level
    # `abs` converts -0.0 to 0.0.
    lowest_level = (lower_bound * max_level - tolerance).ceil().abs()
    highest_level = (upper_bound * max_level + tolerance).floor()
    pixel_levels = (images * max_level).round().clamp(lowest_level, highest_level)
    return torch.where(lowest_level <= highest_level, convert_levels_to_pixels(pixel_levels, max_level), clean_images)


def _quantize_greedily(images: Tensor, clean_images: Tensor, epsilon: Tensor, levels: int, order: int) -> Tensor:
    """Round towards the clean image, then round pixels outward, nearest first, within `epsilon` (batch_size,).

    Rounding inward alone would erase a perturbation that is smaller than one level per pixel.
    """
    max_level = levels - 1
    clean_levels = (clean_images * max_level).round()
    level_offsets = images * max_level - clean_levels
    inner_levels = clean_levels + level_offsets.trunc()
    inner_pixels = convert_levels_to_pixels(inner_levels, max_level)
    outer_pixels = convert_levels_to_pixels((inner_levels + level_offsets.sign()).clamp(0, max_level), max_level)
    inner_costs = (inner_pixels - clean_images).abs().pow(order)
    extra_costs = ((outer_pixels - clean_images).abs().pow(order) - inner_costs).clamp(min=0)
    remaining_budget = epsilon[:, None].pow(order) - inner_costs.sum(1, keepdim=True)

    ranking = level_offsets.frac().abs().argsort(dim=1, descending=True, stable=True)
    is_within_budget = extra_costs.gather(1, ranking).cumsum(1) <= remaining_budget
    is_rounded_outward = torch.zeros_like(is_within_budget).scatter(1, ranking, is_within_budget)
    return torch.where(remaining_budget >= 0, torch.where(is_rounded_outward, outer_pixels, inner_pixels), clean_images)
