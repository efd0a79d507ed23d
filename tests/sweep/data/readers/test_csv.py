"""The reader for a labels CSV."""

import codecs

import numpy as np
import pytest

from attacks import InputError
from tests.sweep.data.sample_files import IMAGES, open_dataset, read_dataset, write_image

STANDARD_CSV = "file,label,target\nsub/a.png,3,1\nb é.png,0,2\n"
CSV_DIALECTS = {
    "standard": STANDARD_CSV.encode(),
    "windows": codecs.BOM_UTF8 + STANDARD_CSV.replace("\n", "\r\n").replace("/", "\\").encode(),
    "semicolons": ("sep=;\n" + STANDARD_CSV.replace(",", ";") + ";;\n").encode(),
    "title-and-tabs": ("My images\n\n" + STANDARD_CSV.replace(",", "\t")).encode(),
    "scientific-notation": "file,label,target\nsub/a,3.000e+00,1.000e+00\nb é,0E+00,2E+00".encode(),
    "column-aliases": 'TargetClass, ImageId, True Label,\n1.0, "sub/a", 3.0,\n\n2, b é , 0,'.encode(),
}


@pytest.fixture
def image_directory(tmp_path):
    write_image(tmp_path / "sub/a.png", IMAGES[0])
    write_image(tmp_path / "b é.png", IMAGES[1])
    return tmp_path


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_csv_dialect_is_read(image_directory, dialect):
    csv_path = image_directory / "labels.csv"
    csv_path.write_bytes(CSV_DIALECTS[dialect])
    images, labels = read_dataset(image_directory)
    assert np.array_equal(images, IMAGES[:2])
    assert labels == [3, 0]
    assert open_dataset(csv_path).get_targets(np.arange(2)).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (STANDARD_CSV.encode("utf-16"), "UTF-8"),
        (STANDARD_CSV.encode("cp1252"), "UTF-8"),
        (b"sub/a.png,3\n", "requires a header"),
        (b"file,label\nsub/a.png,\n", "line 2: the label is missing"),
        (b"file,label\nmissing.png,1\n", "line 2: 'missing.png' is not in"),
        (b"file,label\nsub/a.png,1\nsub/a.png,2\n", "line 3.*twice"),
        (b"file,label\nsub/a.png,1,5\n", "line 2: 3 values"),
        ("file,label\nsub/a.png,1\nb é.png,#N/A\n".encode(), "#N/A"),
    ],
)
def test_malformed_csv_is_rejected(image_directory, content, expected_message):
    (image_directory / "labels.csv").write_bytes(content)
    with pytest.raises(InputError, match=expected_message):
        read_dataset(image_directory)


@pytest.mark.parametrize(
    ("source", "labels"), [(".", None), ("images.csv", None), (".", "images.csv"), ("images", "images.csv")]
)
def test_nips_2017_directory_is_read_as_distributed(tmp_path, source, labels):
    write_image(tmp_path / "images/0c7ac4a8c9dfa802.png", IMAGES[0])
    write_image(tmp_path / "images/1e5.png", IMAGES[1])
    (tmp_path / "categories.csv").write_text("CategoryId,CategoryName\n1,tench\n")
    (tmp_path / "images.csv").write_text(
        "ImageId,URL,x1,y1,x2,y2,TrueLabel,TargetClass,OriginalLandingURL,License,Author,AuthorProfileURL\n"
        '1e5,u,0,0,1,1,1000,1,u,l,"Doe, J.",u\n0c7ac4a8c9dfa802,u,0,0,1,1,306,779,u,l,a,u\n'
    )
    settings = {"labels": labels and str(tmp_path / labels)}
    with pytest.raises(InputError, match="classes: one_based"):
        open_dataset(tmp_path / source, **settings).check_class_count("resnet", 1000)
    dataset = open_dataset(tmp_path / source, classes="one_based", **settings)
    assert np.array_equal(dataset.read_images(dataset.indices), IMAGES[[1, 0]])
    assert dataset.get_labels(dataset.indices).tolist() == [999, 305]
    assert dataset.get_targets(dataset.indices).tolist() == [0, 778]


def test_csv_of_a_split_is_beside_its_directory(tmp_path):
    for index, split in enumerate(["train", "test"]):
        write_image(tmp_path / split / "a.png", IMAGES[index])
        (tmp_path / f"{split}.csv").write_text(f"image,label\na.png,{index}\n")
    images, labels = read_dataset(tmp_path)
    assert np.array_equal(images, IMAGES[1:2])
    assert labels == [1]


def test_image_in_several_subdirectories_is_ambiguous(tmp_path):
    write_image(tmp_path / "clean/a.png")
    write_image(tmp_path / "noisy/a.png")
    (tmp_path / "labels.csv").write_text("file,label\na.png,0\n")
    with pytest.raises(InputError, match="subdirectories clean and noisy"):
        open_dataset(tmp_path / "labels.csv")
