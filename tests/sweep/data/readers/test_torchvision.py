"""The reader for named datasets."""

import struct

import numpy as np

from tests.sweep.data.sample_files import IMAGES, read_dataset, write_file


def test_named_dataset_is_read_from_root(tmp_path):
    raw_directory = tmp_path / "FashionMNIST" / "raw"
    image_content = struct.pack(">4i", 2051, 6, 5, 7) + IMAGES[:, 0].tobytes()
    label_content = struct.pack(">2i", 2049, 6) + bytes(range(6))
    for split in ("train", "t10k"):
        write_file(raw_directory / f"{split}-images-idx3-ubyte", image_content)
        write_file(raw_directory / f"{split}-labels-idx1-ubyte", label_content)
    images, labels = read_dataset("fashion-mnist", root=str(tmp_path), split="train", start=2, count=3)
    assert np.array_equal(images, IMAGES[2:5, :1])
    assert labels == [2, 3, 4]
