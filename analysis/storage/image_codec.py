"""Lossless conversion between images and the `shape`, `dtype` and `pixels` columns."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa


def convert_to_float(images: np.ndarray) -> np.ndarray:
    """Return uint8 `images` of any shape as float32 in [0, 1]. Images of other dtypes are returned unchanged."""
    return images / np.float32(255) if images.dtype == np.uint8 else images


def compact_image(image: np.ndarray) -> np.ndarray:
    """Return `image` as uint8 if that conversion is lossless, and otherwise unchanged."""
    if image.dtype == np.uint8:
        return image
    quantized_image = np.rint(image * 255).astype(np.uint8)
    return quantized_image if np.array_equal(convert_to_float(quantized_image), image) else image


def encode_images(images: Iterable[np.ndarray]) -> dict[str, list[object]]:
    """Return the `shape`, `dtype` and `pixels` columns for `images`, which are uint8 or floats in [0, 1]."""
    compacted_images = [compact_image(image) for image in images]
    return {
        "shape": [image.shape for image in compacted_images],
        "dtype": [image.dtype.name for image in compacted_images],
        "pixels": [image.tobytes() for image in compacted_images],
    }


def decode_images(table: pa.Table) -> list[np.ndarray]:
    """Return the image in each row of `table`, as floats in [0, 1] with the stored shape."""
    return [
        convert_to_float(np.frombuffer(row["pixels"], row["dtype"]).reshape(row["shape"]))
        for row in table.select(["shape", "dtype", "pixels"]).to_pylist()
    ]
