"""The targets that the goals `random` and `all` sample for the images of a dataset."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sweep.planning.goals import compute_goal_rows
from tests.sweep.data.sample_files import open_dataset


@given(seed=st.integers(0, 2**32 - 1), class_count=st.integers(10, 1000))
def test_random_targets_are_distributed_over_the_incorrect_classes(seed, class_count):
    dataset = open_dataset("mnist", count=600)
    indices, targets = compute_goal_rows("random", seed, dataset, class_count)
    labels = dataset.get_labels(indices)
    assert (targets != labels).all()
    assert 0 <= targets.min() <= targets.max() < class_count
    assert len(set((targets - labels) % class_count)) >= 9


@given(seed=st.integers(0, 2**32 - 1), start=st.integers(0, 500), class_count=st.integers(10, 1000))
def test_random_target_of_an_image_does_not_depend_on_the_selection(seed, start, class_count):
    _, all_targets = compute_goal_rows("random", seed, open_dataset("mnist", count=600), class_count)
    _, subset_targets = compute_goal_rows("random", seed, open_dataset("mnist", start=start, count=50), class_count)
    assert np.array_equal(subset_targets, all_targets[start : start + 50])


def sample_rows(dataset, max_target_count):
    """Return the (index, target) pairs of the goal `all` with 1,000 classes."""
    indices, targets = compute_goal_rows("all", 0, dataset, 1000, max_target_count)
    return set(zip(indices, targets, strict=True))


def test_goal_all_samples_targets_separately_for_each_image():
    rows = sample_rows(open_dataset("mnist", count=20), max_target_count=5)
    assert len(rows) == 100
    assert len({target for _, target in rows}) > 80


def test_larger_target_limit_extends_the_sample():
    dataset = open_dataset("mnist", count=20)
    assert sample_rows(dataset, max_target_count=5) < sample_rows(dataset, max_target_count=8)


def test_sampled_targets_exclude_the_label():
    dataset = open_dataset("mnist", count=20)
    indices, targets = compute_goal_rows("all", 0, dataset, 1000, 8)
    assert (targets != dataset.get_labels(indices)).all()
