"""The images whose clean and adversarial pixels are stored."""

import numpy as np

from sweep.config.settings import StoreImages
from sweep.data.dataset import Dataset
from sweep.storage.stored_index import StoredRowIndex


def select_stored_images(store_images: StoreImages, dataset: Dataset, stored_index: StoredRowIndex) -> np.ndarray:
    """Return the sorted indices of the images whose pixels are stored. All cells use the same images.

    Args:
        store_images: "all", "none", or the size of a fixed random sample of the selected images.
        dataset: Provides the selection.
        stored_index: A sample prefers the images that are already stored, so that a larger selection adds none.
    """
    if store_images == "all":
        all_indices: np.ndarray = np.union1d(dataset.indices, stored_index.image_indices).astype(np.int64)
        return all_indices
    sample_size = 0 if store_images == "none" else store_images
    indices = dataset.indices
    priorities = np.random.RandomState(0).random_sample(indices[-1] + 1)[indices]
    priorities += np.isin(indices, stored_index.indices_with_pixels)
    sample_indices: np.ndarray = np.sort(indices[np.argsort(-priorities)[:sample_size]])
    return sample_indices
