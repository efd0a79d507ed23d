"""The reader for named datasets, which torchvision downloads."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from attacks.core.errors import InputError
from sweep.data.collection import ImageCollection
from sweep.data.readers.arrays import create_array_collection
from sweep.data.readers.npz import read_npz
from sweep.data.settings import NAMED_DATASETS, DataSettings

BUNDLED_MNIST_PATH = Path(__file__).parents[2] / "bundled" / "mnist-test-1000.npz"
BUNDLED_IMAGE_COUNT = 1000
_MNIST_CLASS_COUNT = 10


def get_split_size(settings: DataSettings) -> int:
    """Return the number of images in `settings.split` of the named dataset `settings.source`, without reading it.

    Raises:
        InputError: The split does not exist.
    """
    if settings.split not in (None, "test", "train"):
        raise InputError(f"split must be train or test for {settings.source}, got {settings.split!r}")
    dataset = NAMED_DATASETS[settings.source]
    return dataset.train_size if settings.split == "train" else dataset.test_size


def read_named_dataset(settings: DataSettings, max_index: int) -> ImageCollection:
    """Load a split of a named dataset, and download it if necessary.

    Args:
        settings: Provides `source`, `split` and `root`.
        max_index: The largest image index that will be read. The bundled MNIST images are used if they include it.

    Raises:
        InputError: The dataset is absent from `root` and cannot be downloaded.
    """
    is_mnist_test_split = settings.source == "mnist" and settings.split in (None, "test")
    if is_mnist_test_split and max_index < BUNDLED_IMAGE_COUNT:
        return replace(read_npz(BUNDLED_MNIST_PATH, settings), class_count=_MNIST_CLASS_COUNT)

    import torchvision.datasets  # This import is slow, and the bundled images do not need it.

    root = Path(settings.root or "~/.cache/advsweep").expanduser()
    dataset_class = getattr(torchvision.datasets, NAMED_DATASETS[settings.source].class_name)
    try:
        dataset = dataset_class(root, train=settings.split == "train", download=True)
    except (OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(
            f"{settings.source} is not in {root} and could not be downloaded ({reason}). Set `root` to a directory"
            f" that contains it. Only the first {BUNDLED_IMAGE_COUNT:,} MNIST test images are bundled"
        ) from None
    collection = create_array_collection(np.asarray(dataset.data), np.asarray(dataset.targets), None, "channels_last")
    return replace(collection, class_count=len(dataset.classes))
