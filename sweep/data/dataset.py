"""The selected images of a split, read on demand in the shape that the models receive."""

import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import joblib
import numpy as np

from attacks.core.errors import InputError
from sweep.data.labels import create_class_mapping
from sweep.data.readers import read_path
from sweep.data.readers.torchvision import get_split_size, read_named_dataset
from sweep.data.selection import is_sorted_by_class, select_indices
from sweep.data.settings import NAMED_DATASETS, ONE_BASED_CLASSES, DataSettings
from sweep.data.transforms import transform_image

_MAX_CHUNK_BYTES = 16 * 2**20
_MAX_CHUNK_IMAGE_COUNT = 1024
_MAX_DECODER_THREAD_COUNT = 16

ONE_BASED_HINT = f"If the labels start at 1, set `data.classes: {ONE_BASED_CLASSES}`"


class Dataset:
    """A split and a selection of its images. Every image index refers to the whole split.

    Args:
        settings: The data settings, with absolute paths.
        extra_indices: Images outside the selection that will also be read.

    Attributes:
        settings: The data settings. `resize`, `crop`, `interpolation`, `channels` and `layout: series` apply when an
            image is read, so the settings may be replaced by a copy that differs in those.
        indices: The indices of the selected images, in ascending order.
        split_size: The number of images in the split.
        collection: The reader's view of the split.
        open_time_ns: The time just before the data was opened, as from `time.time_ns`.
        has_targets: Whether the data provides attack targets.

    Raises:
        InputError: The data cannot be read, or does not contain the selection.
    """

    def __init__(self, settings: DataSettings, extra_indices: Sequence[int] = ()) -> None:
        self.settings = settings
        self.open_time_ns = time.time_ns()
        if settings.source in NAMED_DATASETS:
            if settings.labels:
                raise InputError(f"`labels` applies only to a directory of images, but source is {settings.source}")
            # The selection comes first, because it determines whether a download is needed.
            self.split_size = get_split_size(settings)
            self.indices = select_indices(settings, self.split_size, samples_by_default=False)
            self.collection = read_named_dataset(settings, max_index=max([self.indices[-1], *extra_indices]))
        else:
            self.collection = read_path(settings)
            self.split_size = len(self.collection.labels)
            is_sorted = self.collection.has_class_directories or is_sorted_by_class(self.collection.labels)
            self.indices = select_indices(settings, self.split_size, samples_by_default=is_sorted)
        if settings.layout == "series" and not self.collection.has_unlabeled_axes:
            raise InputError("layout `series` requires an array of shape (count, channels, length) or (count, length)")
        self.has_targets = self.collection.targets is not None
        self._class_mapping = create_class_mapping(
            self.collection.labels, settings.classes, self.collection.class_count, self.collection.class_names
        )

    def get_labels(self, indices: np.ndarray) -> np.ndarray:
        """Return the int64 class index of each image in `indices`, with shape (image_count,).

        Raises:
            InputError: A label is not a class.
        """
        return self._class_mapping.convert_to_indices(self.collection.labels[indices], "label")

    def get_targets(self, indices: np.ndarray) -> np.ndarray:
        """Return the int64 target class of each image in `indices`, with shape (image_count,).

        Raises:
            InputError: The data has no targets, or a target is not a class.
        """
        if self.collection.targets is None:
            raise InputError(
                "goal `given` requires a target column in the CSV or Parquet file, or `targets` in the .npz file"
            )
        return self._class_mapping.convert_to_indices(self.collection.targets[indices], "target")

    def get_lexicographic_labels(self) -> np.ndarray | None:
        """Return the labels as ImageFolder numbers them ("10" before "2"), with shape (split_size,).

        Returns None unless the labels are numeric directory names, for which both numberings are plausible.
        """
        if not self.collection.has_class_directories or self._class_mapping.indices_by_name is not None:
            return None
        labels: np.ndarray = np.unique(self.collection.labels, return_inverse=True)[1]
        return labels

    def may_have_one_based_labels(self) -> bool:
        """Return whether the labels are numbers that are used as class indices, and none in the split is 0."""
        if self.settings.classes is not None or self._class_mapping.indices_by_name or self._class_mapping.class_count:
            return False
        return not any(label.strip("0.e+") == "" for label in np.unique(self.collection.labels.astype(str)))

    def check_class_count(self, model_name: str, class_count: int) -> None:
        """Raise `InputError` if the labels are incompatible with the model `model_name` of `class_count` classes."""
        if self._class_mapping.class_count not in (None, class_count):
            raise InputError(
                f"the data has {self._class_mapping.class_count} classes and {model_name} has {class_count};"
                " set `data.classes` to map the data's classes to the model's"
            )
        max_label = self.get_labels(self.indices).max()
        if max_label >= class_count:
            hint = f". {ONE_BASED_HINT}" if max_label == class_count and self.may_have_one_based_labels() else ""
            raise InputError(
                f"the data has the label {max_label}, but {model_name} has {class_count} classes,"
                f" 0 to {class_count - 1}{hint}"
            )

    def read_image(self, index: int) -> np.ndarray:
        """Return image `index` as uint8 or float32, with shape (channels, height, width), or as a vector or series.

        Raises:
            InputError: The image cannot be decoded, resized or cropped.
        """
        image = self.collection.read_image(index, self.settings.channels or 3)
        if self.settings.layout == "series":
            image = image.reshape(-1, image.shape[-1])
        if self.settings.resize or self.settings.crop:
            image = transform_image(image, self.settings, self.collection.get_image_name(index))
        return image

    def read_images(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the images at `indices`, which must not be empty, with shape (image_count, *image_shape).

        Raises:
            InputError: An image cannot be read, or the images differ in shape.
        """
        return np.concatenate([images for _, images in self.iterate_chunks(indices)])

    def iterate_chunks(self, indices: Sequence[int] | np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Read the images at `indices` in chunks of bounded size.

        Yields:
            The indices of a chunk (chunk_size,) and its images (chunk_size, *image_shape).

        Raises:
            InputError: An image cannot be read, or the images differ in shape.
        """
        indices = np.asarray(indices)
        if len(indices) == 0:
            return
        first_image = self.read_image(indices[0])
        chunk_size = min(max(_MAX_CHUNK_BYTES // first_image.nbytes, 1), _MAX_CHUNK_IMAGE_COUNT)
        with ThreadPoolExecutor(_count_decoder_threads()) as thread_pool:
            # Only decoding is slow enough for threads to give a speedup.
            map_function = thread_pool.map if self.collection.is_encoded else map
            for start in range(0, len(indices), chunk_size):
                chunk_indices = indices[start : start + chunk_size]
                images = np.empty((len(chunk_indices), *first_image.shape), first_image.dtype)
                known_images = [first_image] if start == 0 else []
                new_images = map_function(self.read_image, chunk_indices[len(known_images) :])
                for offset, image in enumerate(itertools.chain(known_images, new_images)):
                    if image.shape != first_image.shape:
                        raise InputError(
                            f"{self.collection.get_image_name(chunk_indices[offset])} has shape {image.shape}, but"
                            f" {self.collection.get_image_name(indices[0])} has shape {first_image.shape};"
                            " set `data.resize` and `data.crop`"
                        )
                    images[offset] = image
                yield chunk_indices, images


@cache
def _count_decoder_threads() -> int:
    # joblib's count respects a container's CPU quota and a scheduler's affinity mask.
    return min(int(joblib.cpu_count()), _MAX_DECODER_THREAD_COUNT)
