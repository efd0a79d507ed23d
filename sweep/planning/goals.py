"""The target classes of each goal. Targets are part of a row's identifier, so the random streams must not change."""

import numpy as np

from attacks.core.errors import InputError
from attacks.core.goals import UNTARGETED
from sweep.data.dataset import Dataset
from sweep.workers.messages import LEAST_LIKELY

_PLACEHOLDER_TARGETS = {"untargeted": UNTARGETED, "least_likely": LEAST_LIKELY}
_RANDOM_TARGET_STREAM = 1
_TARGET_SAMPLE_STREAM = 2


def compute_goal_rows(
    goal: str, seed: int, dataset: Dataset, class_count: int, max_target_count: int = 100
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image index and the target of each row of a cell, both with shape (row_count,).

    Args:
        goal: The name of a goal, or a class index as a string.
        seed: Seeds the targets of `random`, and the sample of targets of `all`.
        dataset: Provides the selected images, their labels and their given targets.
        class_count: The number of classes of the models.
        max_target_count: Limits the targets per image of `all`.

    Raises:
        InputError: A target is not less than `class_count`.
    """
    indices = dataset.indices
    labels = dataset.get_labels(indices)
    if goal == "all":
        offsets = _select_target_offsets(indices, seed, class_count - 1, max_target_count)
        targets = (labels[:, None] + 1 + offsets) % class_count
        return indices.repeat(offsets.shape[1]), targets.ravel()
    if goal == "random":
        # One stream covers the whole split, so the target of an image does not depend on which others are selected.
        samples = np.random.RandomState([seed, _RANDOM_TARGET_STREAM]).random_sample(indices[-1] + 1)[indices]
        offsets = (samples * (class_count - 1)).astype(np.int64)
        return indices, (labels + 1 + offsets) % class_count

    if goal == "given":
        targets = dataset.get_targets(indices)
    elif goal in _PLACEHOLDER_TARGETS:
        targets = np.full(len(indices), _PLACEHOLDER_TARGETS[goal])
    else:
        targets = np.full(len(indices), int(goal))
    if targets.max() >= class_count:
        raise InputError(f"goal {goal} has the target {targets.max()}, but the classes are 0 to {class_count - 1}")
    return indices, targets


def _select_target_offsets(indices: np.ndarray, seed: int, other_class_count: int, max_target_count: int) -> np.ndarray:
    """Return offsets from the class after the label, with shape (1 or image_count, target_count)."""
    if other_class_count <= max_target_count:
        return np.arange(other_class_count)[None]
    offsets = np.empty((len(indices), max_target_count), np.int64)
    for row_index, image_index in enumerate(indices):
        permutation = np.random.RandomState([seed, _TARGET_SAMPLE_STREAM, image_index]).permutation(other_class_count)
        # A prefix of a permutation, so that a larger sample extends a smaller one.
        offsets[row_index] = permutation[:max_target_count]
    return offsets
