"""The reader for NumPy `.npz` files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from attacks.core.errors import InputError
from sweep.data.collection import ImageCollection
from sweep.data.columns import find_target_column
from sweep.data.readers.arrays import create_array_collection
from sweep.data.readers.npz_member import NpzMember, wrap_npz_errors
from sweep.data.settings import DataSettings

# A larger array is read one image at a time.
_MAX_LOADED_BYTES = 2**24


def read_npz(path: Path, settings: DataSettings) -> ImageCollection:
    """Open the arrays `images`, `labels` and optionally `targets` in `path`, with the layout `settings.layout`.

    Raises:
        InputError: The file is unreadable, or an array is missing or invalid.
    """
    with wrap_npz_errors(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        array_names = list(arrays)
        if "images" not in array_names or "labels" not in array_names:
            raise InputError(
                f"the file must contain `images` and `labels`, but contains {', '.join(array_names) or 'no arrays'}"
            )
        target_name = find_target_column(array_names, "the file")
        targets = arrays[target_name] if target_name else None
        images = NpzMember(path, "images")
        if images.nbytes <= _MAX_LOADED_BYTES or not images.is_row_major:
            return create_array_collection(arrays["images"], arrays["labels"], targets, settings.layout)
        return replace(
            create_array_collection(images, arrays["labels"], targets, settings.layout),
            locate_image=lambda index: (str(path), str(index)),
            verify_content=images.verify_checksum,
            is_sequential=images.is_compressed,
        )
