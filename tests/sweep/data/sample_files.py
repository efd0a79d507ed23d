"""Functions that write small data files and read them back as datasets."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from sweep.data.dataset import Dataset
from sweep.data.settings import DataSettings

# Six RGB images of height 5 and width 7.
IMAGES = np.random.default_rng(0).integers(256, size=(6, 3, 5, 7), dtype=np.uint8)


def open_dataset(source, **settings):
    return Dataset(DataSettings(source=str(source), **settings))


def read_dataset(source, **settings):
    """Return the selected images as an array, and their labels as a list."""
    dataset = open_dataset(source, **settings)
    return dataset.read_images(dataset.indices), dataset.get_labels(dataset.indices).tolist()


def read_images(source, **settings):
    return read_dataset(source, **settings)[0]


def read_labels(source, **settings):
    """Return the labels of the selected images, after checking that these can be decoded."""
    return read_dataset(source, **settings)[1]


def encode_image(pixels=IMAGES[0], image_format="png", mode="RGB", **options):
    content = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).convert(mode).save(content, image_format, **options)
    return content.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_image(path, pixels=IMAGES[0], mode="RGB"):
    """Write PNG data, regardless of the extension of `path`."""
    write_file(path, encode_image(pixels, mode=mode))


def write_parquet(path, encoded_image=None, **extra_columns):
    """Write one image with the label 0."""
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"bytes": encoded_image or encode_image(), "path": None}
    pq.write_table(pa.table({"image": [record], "label": [0], **extra_columns}), path)
