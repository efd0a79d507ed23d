"""Decoding of image files."""

import re
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageFile, ImageOps

from attacks.core.errors import InputError


def decode_image(
    file: Path | IO[bytes], channel_count: int, image_name: str, *, applies_exif_orientation: bool
) -> np.ndarray:
    """Return uint8 pixels with shape (channel_count, height, width). Alpha is discarded, as in torchvision's loader.

    Args:
        file: The encoded image.
        channel_count: 1 for grayscale, or 3 for RGB.
        image_name: Identifies the image in error messages.
        applies_exif_orientation: Rotate the image by its EXIF orientation. Hugging Face's loader does, and
            torchvision's does not.

    Raises:
        InputError: The image cannot be decoded, or has more than 8 bits per channel.
    """
    try:
        with Image.open(file) as image:
            if _has_high_bit_depth(image):
                raise InputError("it has more than 8 bits per channel; store such images as floats in an .npz file")
            if applies_exif_orientation:
                ImageOps.exif_transpose(image, in_place=True)
            # Pillow warns if a palette with transparency is converted to a mode without alpha.
            expanded_image = image.convert("RGBA") if image.mode == "P" else image
            pixels = np.asarray(expanded_image.convert("L" if channel_count == 1 else "RGB"))
            return np.ascontiguousarray(np.atleast_3d(pixels).transpose(2, 0, 1))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {image_name}: {error}") from None


def _has_high_bit_depth(image: ImageFile.ImageFile) -> bool:
    if image.mode.startswith(("I", "F")):
        return True
    # Pillow opens a 16-bit color file in an 8-bit mode, so only the decoder arguments show the depth.
    if image.format == "PPM":
        return any(isinstance(tile.args, tuple) and tile.args[-1] > 255 for tile in image.tile)
    return any(re.search(r";16[BLN]", str(tile.args)) for tile in image.tile)
