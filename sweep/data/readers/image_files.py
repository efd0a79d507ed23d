"""Conversion of a list of image files to an `ImageCollection`, for the CSV and image directory readers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sweep.data.collection import ImageCollection
from sweep.data.decoding import decode_image


def create_file_collection(
    paths: Sequence[str],
    labels: np.ndarray,
    targets: np.ndarray | None = None,
    *,
    has_class_directories: bool = False,
    applies_exif_orientation: bool = False,
) -> ImageCollection:
    """Return a collection that decodes a file when its image is read.

    Args:
        paths: The image files.
        labels: The label of each file, with shape (image_count,).
        targets: The target of each file, with shape (image_count,), or None.
        has_class_directories: Whether the labels are the names of directories.
        applies_exif_orientation: Whether to rotate each image by its EXIF orientation.
    """

    def read_image(index: int, channel_count: int) -> np.ndarray:
        path = paths[index]
        return decode_image(Path(path), channel_count, path, applies_exif_orientation=applies_exif_orientation)

    return ImageCollection(
        labels=labels,
        targets=targets,
        read_image=read_image,
        get_image_name=paths.__getitem__,
        locate_image=lambda index: (paths[index], f"exif={applies_exif_orientation}"),
        is_encoded=True,
        has_class_directories=has_class_directories,
    )
