"""Non-differentiable input transformations, for the `preprocess` key of a model entry."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from attacks.core.errors import InputError

_MAX_PIXEL_VALUE = 255


def compress_jpeg(images: Tensor, quality: int = 75) -> Tensor:
    """Round images to 8 bits, encode them as JPEG with Pillow, and decode them (Guo et al., arXiv:1711.00117).

    Args:
        images: Floats in [0, 1], with shape (batch_size, channel_count, height, width) and 1 or 3 channels.
        quality: The JPEG quality, from 1 to 100.

    Returns:
        The decoded images, with the shape, dtype and device of `images`.

    Raises:
        InputError: `quality` or the shape of `images` is invalid.
    """
    _check_integer_range("quality", quality, maximum=100)
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise InputError(f"JPEG requires images of shape (1 or 3, height, width), got {tuple(images.shape[1:])}")
    pixels = (images.detach().clamp(0, 1) * _MAX_PIXEL_VALUE).round().to(torch.uint8)
    arrays = pixels.permute(0, 2, 3, 1).cpu().numpy()
    decoded_arrays = np.empty_like(arrays)
    for index, array in enumerate(arrays):
        buffer = io.BytesIO()
        Image.fromarray(array[..., 0] if array.shape[2] == 1 else array).save(buffer, "JPEG", quality=int(quality))
        with Image.open(buffer) as decoded_image:
            decoded_arrays[index] = np.asarray(decoded_image).reshape(array.shape)
    return torch.from_numpy(decoded_arrays).permute(0, 3, 1, 2).contiguous().to(images) / _MAX_PIXEL_VALUE


def reduce_bit_depth(images: Tensor, bits: int = 3) -> Tensor:
    """Round each value to the nearest of 2**bits evenly spaced levels (Xu et al., arXiv:1704.01155).

    Args:
        images: Floats in [0, 1], with any shape.
        bits: The bits per value, from 1 to 8.

    Returns:
        The rounded images.

    Raises:
        InputError: `bits` is invalid.
    """
    _check_integer_range("bits", bits, maximum=8)
    max_level: int = 2**bits - 1
    return (images * max_level).round() / max_level


def _check_integer_range(name: str, value: int, maximum: int) -> None:
    if isinstance(value, bool) or value not in range(1, maximum + 1):
        raise InputError(f"{name} must be an integer from 1 to {maximum}, got {value!r}")
