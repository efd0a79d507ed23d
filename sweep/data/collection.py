"""The interface between the readers and `Dataset`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from attacks.core.errors import InputError


def _do_nothing() -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class ImageCollection:
    """All images of one split, as a reader returns them.

    Attributes:
        labels: Class indices or names as the data stores them, with shape (image_count,).
        read_image: Takes an image index and a channel count, and returns uint8 or float32 pixels with shape
            (channels, height, width) or (feature_count,). The channel count applies only to encoded images. It may be
            called from several threads if `is_encoded`.
        get_image_name: Takes an image index, and returns a name for error messages. For a file, this is its path.
        locate_image: Takes an image index, and returns the path of its file and a string that identifies the pixels
            within that file. None if the images are held in memory.
        verify_content: Raises `InputError` if the data is damaged in a way that `read_image` would not detect.
        targets: Attack targets in the same form as `labels`, if the data has any.
        class_count: The number of classes, if the data declares it. It is never inferred from the largest label.
        class_names: The name of each integer label, if the data declares them.
        is_sequential: Whether reading an image requires decompressing all earlier ones.
        has_unlabeled_axes: Whether the array has no channel axis, so that its rows may be series instead of images.
        is_encoded: Whether the images are stored in an image file format and decoded on demand.
        has_class_directories: Whether the labels are the names of directories.
    """

    labels: np.ndarray
    read_image: Callable[[int, int], np.ndarray]
    get_image_name: Callable[[int], str] = "image {}".format
    locate_image: Callable[[int], tuple[str, str]] | None = None
    verify_content: Callable[[], None] = _do_nothing
    targets: np.ndarray | None = None
    class_count: int | None = None
    class_names: Sequence[str] | None = None
    is_sequential: bool = False
    has_unlabeled_axes: bool = False
    is_encoded: bool = False
    has_class_directories: bool = False


def check_default_split(split: str | None, path: Path) -> None:
    """Raise `InputError` unless `split` is the default. Data without splits, at `path`, counts as a test split."""
    if split not in (None, "test"):
        raise InputError(f"{path} has no split {split!r}; set `source` to the path of that split")
