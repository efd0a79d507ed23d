"""The reader for image directories never omits, replaces or relabels an image without an error."""

import pytest

from attacks import InputError
from tests.sweep.data.sample_files import encode_image, open_dataset, read_labels, write_file, write_image


def test_images_are_found_in_subdirectories_and_with_upper_case_extensions(tmp_path):
    for name in ("dog/a.png", "dog/b.PNG", "dog/nested/c.JPG", "cat/d.png"):
        write_image(tmp_path / name)
    assert read_labels(tmp_path) == [0, 1, 1, 1]


def test_uncommon_formats_and_names_are_read(class_directories):
    for name, image_format in {"a.jfif": "jpeg", "b.AVIF": "avif", "__c.png": "png"}.items():
        write_file(class_directories / "dog" / name, encode_image(image_format=image_format))
    write_image(class_directories / "__background__/d.png")
    assert read_labels(class_directories) == [0] + [1] * 3 + [2] * 6


def test_hidden_system_and_text_files_are_skipped(class_directories):
    skipped_names = [
        ".DS_Store",
        "dog/Thumbs.db",
        "dog/._a.png",
        "dog/notes.txt",
        "__MACOSX/x.png",
        "cat/.ipynb_checkpoints/d.png",
    ]
    for name in skipped_names:
        write_file(class_directories / name, b"not an image")
    assert read_labels(class_directories) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "expected_message"), [("dog/photo.heic", "photo.heic"), ("unlabeled.png", "no class directory")]
)
def test_file_that_may_be_an_image_is_not_skipped(class_directories, name, expected_message):
    (class_directories / name).touch()
    with pytest.raises(InputError, match=expected_message):
        open_dataset(class_directories)


def test_symbolic_link_cycle_is_rejected(class_directories):
    (class_directories / "cat/link").symlink_to(class_directories / "cat")
    with pytest.raises(InputError, match="symbolic link"):
        open_dataset(class_directories)


@pytest.fixture
def split_directories(tmp_path):
    for name in ("train/0/a.png", "val/3/a.png", "val/12/a.png"):
        write_image(tmp_path / name)
    return tmp_path


def test_split_selects_a_subdirectory(split_directories):
    assert sorted(read_labels(split_directories, split="val")) == [3, 12]


def test_split_directories_are_not_read_as_classes(split_directories):
    with pytest.raises(InputError, match="train or val"):
        open_dataset(split_directories)


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        (["cat/0.png,0", "dog/3.png,1"], "omits 4 of the 6 images"),
        (["cat/0.png,0", "cat/1.png,1", "cat/2.png,0", "dog/3.png,1", "dog/4.png,0", "dog/5.png,1"], "other classes"),
    ],
)
def test_csv_that_contradicts_the_class_directories_requires_the_labels_setting(
    class_directories, rows, expected_message
):
    csv_path = class_directories / "predictions.csv"
    csv_path.write_text("\n".join(["file,label", *rows]))
    with pytest.raises(InputError, match=f"{expected_message}.*`labels`"):
        open_dataset(class_directories)
    assert read_labels(class_directories, labels=False) == [0, 0, 0, 1, 1, 1]
    assert open_dataset(class_directories, labels=str(csv_path)).split_size == len(rows)


def test_csv_without_a_label_column_is_ignored(class_directories):
    (class_directories / "metrics.csv").write_text("epoch,loss\n1,0.5")
    assert open_dataset(class_directories).split_size == 6


def test_incomplete_csv_with_a_nonstandard_name_is_rejected_in_a_flat_directory(tmp_path):
    write_image(tmp_path / "a.png")
    write_image(tmp_path / "b.png")
    (tmp_path / "predictions.csv").write_text("file,label\na.png,1")
    with pytest.raises(InputError, match="omits 1 of the 2 images"):
        open_dataset(tmp_path)
