"""Selection of images by count, sample and indices."""

import numpy as np
import pytest

from tests.sweep.data.sample_files import open_dataset, read_labels, write_image


@pytest.fixture(scope="module")
def sorted_directory(tmp_path_factory):
    """Return a directory with three classes of 20 images."""
    directory = tmp_path_factory.mktemp("images")
    for index in range(60):
        write_image(directory / "abc"[index // 20] / f"{index:02}.png")
    return directory


def get_selected_indices(source, **settings):
    return open_dataset(source, **settings).indices.tolist()


def test_sample_of_class_directories_covers_every_class(sorted_directory):
    assert set(read_labels(sorted_directory, count=12)) == {0, 1, 2}


def test_sample_of_a_sorted_array_covers_every_class(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.zeros((60, 2)), labels=np.repeat([0, 1, 2], 20))
    assert set(read_labels(tmp_path / "data.npz", count=12)) == {0, 1, 2}


def test_larger_count_extends_the_sample(sorted_directory):
    assert set(get_selected_indices(sorted_directory, count=12)) < set(get_selected_indices(sorted_directory, count=20))


def test_seed_changes_the_sample(sorted_directory):
    assert get_selected_indices(sorted_directory, count=12) != get_selected_indices(sorted_directory, count=12, seed=1)


def test_sampling_can_be_disabled(sorted_directory):
    assert get_selected_indices(sorted_directory, count=3, sample=False) == [0, 1, 2]


def test_explicit_indices_are_sorted(sorted_directory):
    assert get_selected_indices(sorted_directory, indices=[41, 7]) == [7, 41]


@pytest.mark.parametrize(
    ("labels", "expects_sample"),
    [
        pytest.param(np.arange(30), True, id="numeric-order"),
        pytest.param(np.sort(np.arange(30).astype(str)), True, id="lexicographic-order"),
        pytest.param(np.arange(30) // 2, True, id="pairs"),
        pytest.param(np.tile(np.arange(40) // 10, 2), True, id="two-sorted-blocks"),
        pytest.param(np.arange(30) % 10, False, id="interleaved"),
        pytest.param(np.random.default_rng(0).permutation(30), False, id="shuffled"),
    ],
)
def test_count_selects_a_sample_only_if_the_data_is_sorted_by_class(tmp_path, labels, expects_sample):
    np.savez(tmp_path / "data.npz", images=np.zeros((len(labels), 2)), labels=labels)
    is_sampled = get_selected_indices(tmp_path / "data.npz", count=3) != [0, 1, 2]
    assert is_sampled == expects_sample
