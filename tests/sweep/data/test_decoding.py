"""Decoding of image files."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from attacks import InputError
from tests.sweep.data.sample_files import IMAGES, encode_image, read_images, write_file, write_image, write_parquet


def create_16_bit_png():
    def create_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    # One RGB pixel with 16 bits per channel.
    header = create_chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixel_data = create_chunk(b"IDAT", zlib.compress(bytes(7)))
    return b"\x89PNG\r\n\x1a\n" + header + pixel_data + create_chunk(b"IEND", b"")


def encode_rotated_image():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise.
    return encode_image(IMAGES[0], exif=exif)


def test_every_color_mode_is_decoded_to_rgb(tmp_path):
    for index, mode in enumerate(["RGB", "RGBA", "L", "P"]):
        write_image(tmp_path / "cat" / f"{index}.png", mode=mode)
    rgb_image, rgba_image, grayscale_image, palette_image = read_images(tmp_path)
    assert np.array_equal(rgb_image, IMAGES[0])
    assert np.array_equal(rgba_image, IMAGES[0])
    assert np.array_equal(grayscale_image[0], grayscale_image[2])
    assert palette_image.shape == (3, 5, 7)


def test_truncated_image_is_named_in_the_error(class_directories):
    write_file(class_directories / "dog/truncated.png", encode_image()[:70])
    with pytest.raises(InputError, match=r"cannot read.*truncated.png"):
        read_images(class_directories)


@pytest.mark.parametrize(
    ("file_name", "content"), [("a.png", create_16_bit_png()), ("a.ppm", b"P6 1 1 65535 " + bytes(6))]
)
def test_16_bit_color_image_is_rejected(tmp_path, file_name, content):
    write_file(tmp_path / "cat" / file_name, content)
    with pytest.raises(InputError, match="more than 8 bits"):
        read_images(tmp_path)


def test_exif_orientation_is_applied_in_the_hugging_face_layout(tmp_path):
    write_parquet(tmp_path / "data.parquet", encode_rotated_image())
    (image,) = read_images(tmp_path / "data.parquet")
    assert np.array_equal(image, np.rot90(IMAGES[0], -1, (1, 2)))


def test_exif_orientation_is_ignored_in_class_directories(tmp_path):
    write_file(tmp_path / "cat/a.png", encode_rotated_image())
    (image,) = read_images(tmp_path)
    assert np.array_equal(image, IMAGES[0])
