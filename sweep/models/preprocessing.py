"""Inferring how image files are decoded from the first model that receives them."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from analysis.storage.image_codec import convert_to_float
from attacks.core.random_state import preserve_random_state
from attacks.models.evaluation_mode import use_evaluation_mode
from sweep.data.dataset import Dataset
from sweep.models.classifier import LoadedModel


def read_input_images(dataset: Dataset, indices: np.ndarray) -> Tensor:
    """Return the images at `indices` as a model receives them: float32 in [0, 1], with shape (len(indices), ...)."""
    return torch.from_numpy(convert_to_float(dataset.read_images(indices)))


def infer_preprocessing(dataset: Dataset, model: LoadedModel) -> None:
    """Set the unset image size, channel count and layout in `dataset.settings` to what `model` accepts.

    The files do not determine the channel count: a set of photographs includes grayscale files, and digits are often
    saved as RGB. An array without a channel axis can contain grayscale images or series.
    """
    settings = dataset.settings
    has_size = settings.resize or settings.crop
    if dataset.collection.is_encoded:
        if not has_size:
            defaults = {name: value for name, value in model.data_defaults.items() if not getattr(settings, name)}
            settings = settings.copy_with(**defaults)
        channel_counts = [settings.channels] if settings.channels else [3, 1]
        candidates = [settings.copy_with(channels=channel_count) for channel_count in channel_counts]
    elif dataset.collection.has_unlabeled_axes and not has_size:
        candidates = [settings, settings.copy_with(layout="series")]
    else:
        return
    for candidate in candidates:
        dataset.settings = candidate
        images = read_input_images(dataset, dataset.indices[:1])
        # A layer that also accepts unbatched input can mistake a batch of one for another axis.
        images = torch.cat([images, images])
        with preserve_random_state(), use_evaluation_mode(model.classifier, images), suppress(Exception):
            if model.classifier(images).shape[:-1] == (len(images),):
                return
    # Validation reports why the model fails.
    dataset.settings = settings
