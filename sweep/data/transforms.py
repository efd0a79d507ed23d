"""Resizing and cropping, which precede the attack."""

import numpy as np
import torch

from attacks.core.errors import InputError
from sweep.data.settings import DataSettings, get_height_and_width


def transform_image(image: np.ndarray, settings: DataSettings, image_name: str) -> np.ndarray:
    """Apply `settings.resize` and then `settings.crop`, as torchvision's Resize and CenterCrop do.

    Args:
        image: uint8 or float32 pixels with shape (channels, height, width).
        settings: Provides `resize`, `interpolation` and `crop`.
        image_name: Identifies the image in error messages.

    Returns:
        Pixels of the same dtype, with shape (channels, new_height, new_width).

    Raises:
        InputError: The image is a flat vector, or is smaller than the crop.
    """
    if image.ndim != 3:
        raise InputError(f"resize and crop require a height and a width, but the images have shape {image.shape}")
    if settings.resize:
        image = _resize_image(image, settings.resize, settings.interpolation or "bilinear")
    if settings.crop:
        image = _crop_center(image, settings.crop, image_name)
    return image


def _resize_image(image: np.ndarray, size: int | list[int], interpolation: str) -> np.ndarray:
    if isinstance(size, int):
        shorter_side = min(image.shape[1:])
        size = [side * size // shorter_side for side in image.shape[1:]]
    batch = torch.tensor(image).unsqueeze(0)
    resized_image = torch.nn.functional.interpolate(batch, size, mode=interpolation, antialias=True)[0]
    if resized_image.is_floating_point():
        resized_image = resized_image.clamp(0, 1)  # Bicubic interpolation can overshoot the pixel range.
    pixels: np.ndarray = resized_image.numpy()
    return pixels


def _crop_center(image: np.ndarray, size: int | list[int], image_name: str) -> np.ndarray:
    crop_height, crop_width = get_height_and_width(size)
    _, height, width = image.shape
    if crop_height > height or crop_width > width:
        raise InputError(
            f"cannot crop {crop_height}x{crop_width} from {image_name}, whose size is {height}x{width};"
            " reduce `data.crop` or increase `data.resize`"
        )
    top = round((height - crop_height) / 2)
    left = round((width - crop_width) / 2)
    return image[:, top : top + crop_height, left : left + crop_width]
