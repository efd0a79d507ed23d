"""The clean images that an output directory stores, as a dataset."""

import time
from functools import lru_cache
from typing import override

import numpy as np

from analysis.storage.image_codec import compact_image, convert_to_float, decode_images
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import HAS_PIXELS
from attacks.core.errors import InputError
from sweep.data.collection import ImageCollection
from sweep.data.dataset import Dataset
from sweep.data.settings import DataSettings
from sweep.identity import compute_image_digest

# The images of runs that extended a sweep can interleave, so consecutive indices may lie in several parts.
_CACHED_PART_COUNT = 4


class StoredInputs(Dataset):
    """The images of the `inputs` table that have pixels, with their original indices, dtype and class indices.

    Args:
        output_directory: Must contain at least one such image.
        class_count: The number of classes of the stored models.
    """

    def __init__(self, output_directory: OutputDirectory, class_count: int) -> None:
        self._output_directory = output_directory
        self._class_count = class_count
        self._locations: dict[int, tuple[str, str]] = {}
        labels_by_index = {}
        for part in output_directory.list_parts("inputs"):
            for row in output_directory.read_table(
                "inputs", ["index", "label", "digest"], HAS_PIXELS, [part]
            ).to_pylist():
                self._locations[row["index"]] = (part, row["digest"])
                labels_by_index[row["index"]] = row["label"]
        self._read_part = lru_cache(_CACHED_PART_COUNT)(self._decode_part)

        self.settings = DataSettings(source=output_directory.location)
        self.open_time_ns = time.time_ns()
        self.indices = np.array(sorted(labels_by_index))
        self.split_size = int(self.indices[-1]) + 1
        self.has_targets = False
        labels = np.zeros(self.split_size, np.int64)
        labels[list(labels_by_index)] = list(labels_by_index.values())
        self.collection = ImageCollection(labels=labels, read_image=self._read_stored_image, is_sequential=True)

    @override
    def get_labels(self, indices: np.ndarray) -> np.ndarray:
        labels: np.ndarray = self.collection.labels[indices]
        return labels

    @override
    def get_lexicographic_labels(self) -> np.ndarray:
        # The output does not record whether the labels were directory names, so the order is always checked.
        ranks = np.arange(self._class_count).astype(str).argsort().argsort()
        labels: np.ndarray = ranks[self.collection.labels]
        return labels

    @override
    def check_class_count(self, model_name: str, class_count: int) -> None:
        if class_count != self._class_count:
            raise InputError(
                f"{model_name} has {class_count} classes and the models in {self._output_directory.format_path()} have"
                f" {self._class_count}; all models must have the same classes"
            )

    def _decode_part(self, part: str) -> dict[int, np.ndarray]:
        rows = self._output_directory.read_table("inputs", row_filter=HAS_PIXELS, parts=[part])
        images = {}
        for row_index, index in enumerate(rows["index"].to_pylist()):
            images[index] = compact_image(decode_images(rows.slice(row_index, 1))[0])
        return images

    def _read_stored_image(self, index: int, channel_count: int) -> np.ndarray:
        part, digest = self._locations[index]
        image = self._read_part(part)[index]
        # A float image is stored as uint8 if that is lossless. Only its digest has the original dtype.
        if compute_image_digest(image, self.collection.labels[index]) == digest:
            return image
        return convert_to_float(image)
