"""Reading, resizing and cropping of the selected images."""

import numpy as np
import pytest
from PIL import Image

from attacks import Classifier, InputError
from sweep.data.readers import image_files
from sweep.models.classifier import LoadedModel
from sweep.models.preprocessing import infer_preprocessing
from tests.bundled_models import load_bundled_model
from tests.linear_models import create_convolutional_model
from tests.sweep.data.sample_files import IMAGES, open_dataset, read_images, write_image


@pytest.fixture
def mixed_size_directory(tmp_path):
    write_image(tmp_path / "a/narrow.png")
    write_image(tmp_path / "b/wide.png", IMAGES[0].repeat(2, axis=2))
    return tmp_path


def test_image_of_a_different_size_is_named_in_the_error(mixed_size_directory):
    with pytest.raises(InputError, match=r"wide.png has shape.*resize"):
        read_images(mixed_size_directory)


def test_resize_and_crop_equalize_image_sizes(mixed_size_directory):
    assert read_images(mixed_size_directory, resize=10, crop=[8, 6]).shape == (2, 3, 8, 6)


def test_resize_and_crop_match_torchvision(tmp_path):
    from torchvision.transforms import functional

    image_path = tmp_path / "0/a.png"
    write_image(image_path, np.random.default_rng(1).integers(256, size=(3, 37, 50), dtype=np.uint8))
    expected_image = functional.center_crop(functional.resize(Image.open(image_path), 20), 17)
    (image,) = read_images(tmp_path, resize=20, crop=17)
    assert np.abs(image - np.int64(expected_image).transpose(2, 0, 1)).max() <= 1


@pytest.mark.parametrize(
    ("create_model", "side_length", "expected_channel_count"),
    [(lambda: load_bundled_model("mnist-cw-a"), 28, 1), (create_convolutional_model, 6, 3)],
    ids=["grayscale", "rgb"],
)
def test_source_model_determines_the_channel_count(tmp_path, create_model, side_length, expected_channel_count):
    write_image(tmp_path / "0/a.png", mode="L")
    dataset = open_dataset(tmp_path, resize=[side_length, side_length])
    infer_preprocessing(dataset, LoadedModel(Classifier(create_model())))
    assert dataset.read_images([0]).shape == (1, expected_channel_count, side_length, side_length)


def test_only_selected_images_are_decoded(class_directories, monkeypatch):
    decoded_paths = set()
    decode_image = image_files.decode_image

    def record_and_decode(path, *arguments, **options):
        decoded_paths.add(path)
        return decode_image(path, *arguments, **options)

    monkeypatch.setattr(image_files, "decode_image", record_and_decode)
    read_images(class_directories, count=2)
    assert len(decoded_paths) == 2
