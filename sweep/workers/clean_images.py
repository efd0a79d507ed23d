"""Provide the clean images of a chunk in a worker."""

from dataclasses import replace
from typing import TYPE_CHECKING

from analysis.storage.image_codec import convert_to_float
from attacks.core.errors import InputError
from sweep.identity import compute_image_digest
from sweep.workers.messages import CleanImageBatch

# Most workers never read the dataset, and its imports would delay their start.
if TYPE_CHECKING:
    from sweep.data.dataset import Dataset


class DataUnavailableError(Exception):
    """This node cannot read the images that the driver planned."""


def load_clean_images(clean_batch: CleanImageBatch, dataset: "Dataset | None") -> CleanImageBatch:
    """Return `clean_batch` with float32 images. If it has no images, they are read from `dataset`.

    Raises:
        DataUnavailableError: An image cannot be read, or differs from its digest.
    """
    images = clean_batch.images
    if images is None:
        assert dataset
        try:
            images = dataset.read_images(clean_batch.indices)
        except InputError as error:
            raise DataUnavailableError(str(error)) from None
        digests = map(compute_image_digest, images, clean_batch.labels)
        for index, digest, expected_digest in zip(clean_batch.indices, digests, clean_batch.digests, strict=True):
            if digest != expected_digest:
                raise DataUnavailableError(f"image {index} differs from the driver's")
    return replace(clean_batch, images=convert_to_float(images))
