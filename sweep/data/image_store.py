"""The images of a run: their digests, and pixels that are known to match them."""

from collections.abc import Iterator

import numpy as np

from attacks.core.errors import InputError
from sweep.data.dataset import Dataset
from sweep.data.digest_cache import DigestCache
from sweep.data.pixel_cache import PixelCache
from sweep.identity import compute_image_digest

# Less data than this is hashed too quickly to justify a cache file.
_MIN_DIGEST_CACHE_BYTES = 4 * 2**20


class ImageStore:
    """Computes the digests of images. It decodes only those without a valid cached digest, and each at most once.

    Args:
        dataset: Its decoding settings must be final.
        indices: The sorted indices of all images that will be read. They include the selection.
        sample_image: Has the shape and dtype of every image.

    Attributes:
        digests: The result of `compute_image_digest`, by image index.

    Raises:
        InputError: An image cannot be read, or the images differ in shape.
    """

    def __init__(self, dataset: Dataset, indices: np.ndarray, sample_image: np.ndarray) -> None:
        self._dataset = dataset
        self._sample_image = sample_image
        self._pixel_cache = PixelCache()
        self._digest_cache = DigestCache(dataset, indices)
        self.digests = self._digest_cache.get_digests()
        unknown_indices = np.setdiff1d(indices, list(self.digests))
        if not len(unknown_indices):
            return
        dataset.collection.verify_content()
        # With the first selected image, the new images are compared with the shape of the cached ones.
        for chunk_indices, _, digests in self._decode_images(np.union1d(unknown_indices, dataset.indices[:1])):
            self.digests.update(zip(chunk_indices.tolist(), digests, strict=True))
        if len(indices) * sample_image.nbytes >= _MIN_DIGEST_CACHE_BYTES:
            self._digest_cache.store_digests(self.digests)

    def read_images(self, indices: np.ndarray) -> np.ndarray:
        """Return the images at the sorted, distinct `indices`, with shape (image_count, *image_shape).

        Raises:
            InputError: An image cannot be read, or differs from its digest.
        """
        images = np.empty((len(indices), *self._sample_image.shape), self._sample_image.dtype)
        is_cached = np.array([index in self._pixel_cache for index in indices.tolist()], bool)
        for offset in np.flatnonzero(is_cached):
            self._pixel_cache.read_image(indices[offset], images[offset])
        for chunk_indices, chunk_images, digests in self._decode_images(indices[~is_cached]):
            for index, digest in zip(chunk_indices.tolist(), digests, strict=True):
                if digest != self.digests[index]:
                    self._digest_cache.delete_file()
                    raise InputError(f"image {index} of the data changed while the sweep was running")
            images[indices.searchsorted(chunk_indices)] = chunk_images
        return images

    def _decode_images(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, list[str]]]:
        """Yield the indices, images and digests of each chunk, and cache the images that are slow to read again."""
        collection = self._dataset.collection
        is_slow = collection.is_encoded or collection.is_sequential or self._dataset.settings.resize
        for chunk_indices, images in self._dataset.iterate_chunks(indices):
            yield (
                chunk_indices,
                images,
                list(map(compute_image_digest, images, self._dataset.get_labels(chunk_indices))),
            )
            if is_slow:
                self._pixel_cache.add_images(chunk_indices, images)
