"""Selection of images from a split."""

from contextlib import suppress

import numpy as np

from attacks.core.errors import InputError
from sweep.data.settings import DataSettings

# An order is classified as sorted if it has less than this fraction of the class transitions of a shuffled order.
_MAX_TRANSITION_FRACTION = 0.6
# Below this expected count, a shuffled order may have few transitions by chance.
_MIN_EXPECTED_TRANSITION_COUNT = 20


def select_indices(settings: DataSettings, split_size: int, samples_by_default: bool) -> np.ndarray:
    """Return the indices of the selected images, in ascending order and without duplicates.

    Args:
        settings: Provides `indices`, or `start`, `count`, `sample` and `seed`.
        split_size: The number of images in the split.
        samples_by_default: Whether to select a random sample if `settings.sample` is None.

    Raises:
        InputError: The selection is empty or exceeds the split.
    """
    if settings.indices is not None:
        if max(settings.indices) >= split_size:
            raise InputError(f"indices contains {max(settings.indices)}, but the data has {split_size:,} images")
        return np.unique(settings.indices)
    stop = settings.start + settings.count if settings.count else split_size
    if not settings.start < stop <= split_size:
        selection = f"start={settings.start:,}"
        if settings.count:
            selection = f"count={settings.count:,} with {selection}"
        raise InputError(f"{selection} exceeds the data, which has {split_size:,} images")
    is_sampled = samples_by_default if settings.sample is None else settings.sample
    if not is_sampled:
        return np.arange(settings.start, stop)
    # NumPy guarantees the stream of RandomState across versions, so a stored sweep keeps its sample.
    permutation = np.random.RandomState(settings.seed).permutation(split_size)
    return np.sort(permutation[settings.start : stop])


def is_sorted_by_class(labels: np.ndarray) -> bool:
    """Return whether `labels` (split_size,) is ordered by class, so that a prefix would represent only some classes."""
    names = labels.astype(str)
    class_sizes = np.unique(names, return_counts=True)[1]
    if len(class_sizes) == len(labels) > 1:
        # With one image per class, every order has the same number of transitions.
        return _is_monotonic(names)
    transition_count = int((names[1:] != names[:-1]).sum())
    if 0 < transition_count == len(class_sizes) - 1:
        return True
    # Several sorted blocks, or a sorted order with a few exceptions, also have fewer transitions than a shuffled order.
    expected_transition_count = len(labels) - np.square(class_sizes).sum() / len(labels)
    if expected_transition_count < _MIN_EXPECTED_TRANSITION_COUNT:
        return False
    return bool(transition_count < _MAX_TRANSITION_FRACTION * expected_transition_count)


def _is_monotonic(names: np.ndarray) -> bool:
    """Return whether `names` ascends or descends, either lexicographically or numerically."""
    sequences = [names.tolist()]
    with suppress(ValueError):
        sequences.append(names.astype(float).tolist())
    return any(sequence in (sorted(sequence), sorted(sequence, reverse=True)) for sequence in sequences)
