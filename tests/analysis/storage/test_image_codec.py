"""Conversion between images and table columns."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from analysis.storage.image_codec import decode_images, encode_images


@given(arrays(np.float32, (2, 3), elements=st.floats(0, 1, width=32) | st.sampled_from(np.float32([0, 1]))))
def test_encoding_is_lossless(image):
    (decoded_image,) = decode_images(pa.table(encode_images([image])))
    assert np.array_equal(decoded_image, image)


def test_quantized_image_uses_one_byte_per_value():
    assert encode_images([np.arange(256, dtype=np.float32) / 255])["pixels"] == [bytes(range(256))]
