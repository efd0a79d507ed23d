"""Conversion of arrays to an `ImageCollection`."""

import numpy as np
import torch

from attacks.core.errors import InputError
from attacks.models.validation import check_pixels
from sweep.data.collection import ImageCollection
from sweep.data.readers.npz_member import NpzMember
from sweep.validation import add_error_context

# An axis with more elements than RGBA has channels is a spatial axis.
_MAX_CHANNEL_COUNT = 4


def create_array_collection(
    images: np.ndarray | NpzMember, labels: np.ndarray, targets: np.ndarray | None, layout: str | None
) -> ImageCollection:
    """Validate the arrays of a split, and convert its images to channels-first uint8 or float32.

    Args:
        images: Integers in [0, 255] or floats in [0, 1], with shape (image_count, feature_count),
            (image_count, height, width), or four dimensions with the channels first or last. The pixels of an
            `NpzMember` are validated when they are read.
        labels: Classes with shape (image_count,) or (image_count, 1), or one-hot (image_count, class_count).
        targets: Target classes in any of the shapes of `labels`, or None.
        layout: The setting `data.layout`. If None, the channel axis is inferred from the shape.

    Raises:
        InputError: A shape, dtype or pixel range is invalid, or the layout is ambiguous.
    """
    shape = images.shape
    if len(shape) not in (2, 3, 4) or 0 in shape:
        raise InputError(
            f"images must be a non-empty array of 2 to 4 dimensions, starting with the image index, got shape {shape}"
        )
    if images.dtype.kind not in "fbiu":
        raise InputError(f"images must have an integer or float dtype, got {images.dtype}")
    has_channels_last = len(shape) == 4 and (layout or _infer_layout(shape)) == "channels_last"
    if isinstance(images, np.ndarray):
        images = _convert_pixels(images)

    def read_image(index: int, channel_count: int) -> np.ndarray:
        image: np.ndarray = images[index]
        if isinstance(images, NpzMember):
            with add_error_context(f"image {index}"):
                image = _convert_pixels(image)
        if has_channels_last:
            return image.transpose(2, 0, 1)
        return image[np.newaxis] if image.ndim == 2 else image

    return ImageCollection(
        labels=_convert_to_class_vector("labels", labels, shape[0]),
        targets=None if targets is None else _convert_to_class_vector("targets", targets, shape[0]),
        read_image=read_image,
        has_unlabeled_axes=len(shape) < 4,
    )


def _infer_layout(shape: tuple[int, ...]) -> str:
    _, first_size, _, last_size = shape
    if first_size == 1 or first_size <= _MAX_CHANNEL_COUNT < last_size:
        return "channels_first"
    if last_size <= _MAX_CHANNEL_COUNT < first_size:
        return "channels_last"
    # Both sizes are on the same side of the limit, so only a standard channel count on one axis is conclusive.
    if first_size == 3 and last_size not in (1, 3):
        return "channels_first"
    if first_size != 3 and last_size in (1, 3):
        return "channels_last"
    raise InputError(
        f"images of shape {shape} could have the channels first or last; set `layout` to channels_first or"
        " channels_last"
    )


def _convert_pixels(images: np.ndarray) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind in "fb":
        return check_pixels(torch.from_numpy(images.astype(np.float32))).numpy()
    if images.min() < 0 or images.max() > 255:
        raise InputError(f"integer pixels must be in [0, 255], got [{images.min()}, {images.max()}]")
    return images.astype(np.uint8)


def _convert_to_class_vector(array_name: str, classes: np.ndarray, image_count: int) -> np.ndarray:
    if classes.ndim == 2 and classes.shape[1] == 1:
        classes = classes[:, 0]
    elif classes.ndim == 2 and _is_one_hot(classes):
        classes = classes.argmax(1)
    if classes.shape != (image_count,):
        raise InputError(
            f"{array_name} must have one class for each of the {image_count} images, got shape {classes.shape}"
        )
    return classes


def _is_one_hot(matrix: np.ndarray) -> bool:
    return bool(np.isin(matrix, (0, 1)).all() and (matrix.sum(1) == 1).all())
