"""PNG encoding. It is separate from `image_codec` so that `import analysis` does not import Pillow."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image


def is_png_shape(shape: Sequence[int]) -> bool:
    """Return whether `shape` is (1 or 3, height, width)."""
    return len(shape) == 3 and shape[0] in (1, 3)


def encode_png(image: np.ndarray) -> bytes:
    """Return the PNG file for a uint8 `image` of shape (1 or 3, height, width)."""
    pixels = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "png", compress_level=3)
    return stream.getvalue()
