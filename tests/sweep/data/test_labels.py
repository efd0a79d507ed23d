"""Conversion of labels to class indices."""

import numpy as np
import pytest

import sweep
from attacks import InputError
from tests.sweep.data.sample_files import open_dataset, read_labels, write_image

# The model assigns a 1x1 image with the pixel value 20 * k to class k.
BRIGHTNESS_MODEL_SOURCE = """
import torch

def build_model():
    return lambda images: -(images[:, 0, 0] * 255 / 20 - torch.arange(12)) ** 2
"""
NUMERIC_CLASS_NAMES = [str(index) for index in range(12)]


def test_class_names_require_a_model_with_the_same_class_count(class_directories):
    with pytest.raises(InputError, match=r"2 classes and resnet has 1000.*data.classes"):
        open_dataset(class_directories).check_class_count("resnet", 1000)


def test_class_mapping_allows_a_model_with_more_classes(class_directories):
    dataset = open_dataset(class_directories, classes={"cat": 281, "dog": 207})
    dataset.check_class_count("resnet", 1000)
    assert dataset.get_labels(dataset.indices).tolist() == [281] * 3 + [207] * 3


def test_class_list_determines_the_indices(class_directories):
    assert read_labels(class_directories, classes=["bird", "dog", "cat"]) == [2] * 3 + [1] * 3


def test_label_that_is_absent_from_the_class_list_is_rejected(class_directories):
    with pytest.raises(InputError, match="'dog' is not one of the classes"):
        read_labels(class_directories, classes=["cat"])


def configure_numeric_directories(project, class_names):
    """Use a model whose class k corresponds to the directory `class_names[k]`."""
    for class_index, class_name in enumerate(class_names):
        pixels = np.full((3, 1, 1), 20 * class_index, np.uint8)
        write_image(project.directory / "images" / class_name / "a.png", pixels)
    (project.directory / "networks.py").write_text(BRIGHTNESS_MODEL_SOURCE)
    project.config |= {
        "data": {"source": "images"},
        "models": {"linear": "networks.py:build_model"},
        "attacks": ["fgsm"],
    }


def test_numeric_directory_names_are_class_indices(project, skip_figures):
    configure_numeric_directories(project, NUMERIC_CLASS_NAMES)
    assert sweep.run(project.save_config()).rates()["counted"].item() == 12


def test_model_with_lexicographic_class_order_is_detected(project):
    configure_numeric_directories(project, sorted(NUMERIC_CLASS_NAMES))
    with pytest.raises(InputError, match=r"10 of 10 images.*data\.classes: sorted"):
        sweep.dry_run(project.save_config())


def test_classes_sorted_selects_lexicographic_order(project, skip_figures):
    configure_numeric_directories(project, sorted(NUMERIC_CLASS_NAMES))
    project.config["data"]["classes"] = "sorted"
    assert sweep.run(project.save_config()).rates()["counted"].item() == 12


def test_labels_that_start_at_one_are_detected_and_converted(project, skip_figures):
    configure_numeric_directories(project, NUMERIC_CLASS_NAMES[:11])
    lines = [f"{index}/a.png,{index + 1}" for index in range(11)]
    (project.directory / "images/labels.csv").write_text("\n".join(["file,label", *lines]))
    with pytest.raises(InputError, match=r"label minus 1 for 11 of 11 images.*data\.classes: one_based"):
        sweep.dry_run(project.save_config())
    assert sweep.run(project.save_config(), ["data.classes=one_based"]).rates()["counted"].item() == 11


def test_label_zero_is_rejected_as_one_based(tmp_path):
    write_image(tmp_path / "0/a.png")
    with pytest.raises(InputError, match="one_based, but the data has the label 0"):
        read_labels(tmp_path, classes="one_based")
