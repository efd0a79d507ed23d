"""The reader for `.npz` files."""

import numpy as np
import pytest
from torch import nn

from attacks import Classifier, InputError
from sweep.data.readers import npz
from sweep.models.classifier import LoadedModel
from sweep.models.preprocessing import infer_preprocessing
from tests.sweep.data.sample_files import IMAGES, open_dataset, read_dataset, read_images


@pytest.mark.parametrize(
    ("stored_images", "expected_images"),
    [
        pytest.param(IMAGES, IMAGES, id="channels-first"),
        pytest.param(IMAGES.transpose(0, 2, 3, 1), IMAGES, id="channels-last"),
        pytest.param(IMAGES[:, 0], IMAGES[:, :1], id="no-channel-axis"),
        pytest.param(IMAGES[:, 0, :, :, None], IMAGES[:, :1], id="one-channel-last"),
        pytest.param(IMAGES.astype(np.int64), IMAGES, id="int64"),
        pytest.param(IMAGES / 255, np.float32(IMAGES / 255), id="float64"),
    ],
)
@pytest.mark.parametrize(
    "stored_labels", [np.arange(6), np.arange(6.0)[:, None], np.eye(6)], ids=["vector", "float-column", "one-hot"]
)
def test_layouts_and_dtypes_are_normalized(tmp_path, stored_images, expected_images, stored_labels):
    np.savez(tmp_path / "data.npz", images=stored_images, labels=stored_labels)
    images, labels = read_dataset(tmp_path / "data.npz")
    np.testing.assert_array_equal(images, expected_images, strict=True)
    assert labels == list(range(6))


def test_ambiguous_shape_requires_a_layout(tmp_path):
    np.savez(tmp_path / "data.npz", images=IMAGES[..., :3], labels=range(6))
    with pytest.raises(InputError, match="layout"):
        open_dataset(tmp_path / "data.npz")
    assert read_images(tmp_path / "data.npz", layout="channels_last").shape == (6, 3, 3, 5)


@pytest.mark.parametrize("save_arrays", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored_images", [IMAGES.transpose(0, 2, 3, 1), (IMAGES / 255).astype(">f8"), IMAGES.T.copy().T]
)
def test_large_array_is_read_by_row(tmp_path, monkeypatch, save_arrays, stored_images):
    save_arrays(tmp_path / "data.npz", labels=range(6), images=stored_images)
    expected_images = read_images(tmp_path / "data.npz")
    monkeypatch.setattr(npz, "_MAX_LOADED_BYTES", 0)
    indices = [4, 5, 0, 2]
    images = open_dataset(tmp_path / "data.npz").read_images(indices)
    np.testing.assert_array_equal(images, expected_images[indices], strict=True)


def test_large_array_is_validated(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_MAX_LOADED_BYTES", 0)
    path = tmp_path / "data.npz"
    images = np.full((3, 4000), 0.5, np.float32)
    images[1, 7] = 2
    np.savez(path, images=images, labels=range(3))
    with pytest.raises(InputError, match=r"image 1: pixels must be in \[0, 1\]"):
        read_images(path)
    path.write_bytes(path.read_bytes().replace(np.float32(2).tobytes(), np.float32(1).tobytes(), 1))
    with pytest.raises(InputError, match="Bad CRC"):
        open_dataset(path).collection.verify_content()


@pytest.mark.parametrize(
    ("shape", "create_layer", "expected_shape"),
    [
        ((3, 8), lambda: nn.Conv1d(3, 2, 8), (3, 8)),
        ((8,), lambda: nn.Conv1d(1, 2, 8), (1, 8)),
        ((3, 8), lambda: nn.Conv2d(1, 2, (3, 8)), (1, 3, 8)),
        ((8,), lambda: nn.Linear(8, 2), (8,)),
    ],
)
def test_model_determines_whether_rows_are_series(tmp_path, shape, create_layer, expected_shape):
    np.savez(tmp_path / "data.npz", images=np.zeros((2, *shape), np.float32), labels=[0, 1])
    dataset = open_dataset(tmp_path / "data.npz")
    infer_preprocessing(dataset, LoadedModel(Classifier(nn.Sequential(create_layer(), nn.Flatten()))))
    assert dataset.read_image(0).shape == expected_shape
