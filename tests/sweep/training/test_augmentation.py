"""Random crops and flips."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from sweep.training.augmentation import crop_randomly, flip_randomly


@given(st.integers(1, 3), st.integers(3, 6), st.integers(3, 6), st.integers(1, 2))
def test_crops_are_exactly_the_windows_of_the_padded_image(channel_count, height, width, padding):
    torch.manual_seed(0)
    image = 1 + torch.rand(channel_count, height, width)
    padded_image = pad(image, [padding] * 4)
    offsets = itertools.product(range(2 * padding + 1), repeat=2)
    expected_crops = torch.stack(
        [padded_image[:, row : row + height, column : column + width] for row, column in offsets]
    )
    crops = crop_randomly(image.expand(500, -1, -1, -1), padding)
    assert torch.equal(crops.unique(dim=0), expected_crops.unique(dim=0))


def test_each_crop_comes_from_its_own_image():
    images = torch.arange(1.0, 9).view(8, 1, 1, 1).expand(8, 3, 5, 5)
    assert torch.equal(crop_randomly(images, 2)[:, :, 2, 2], images[:, :, 2, 2])


def test_half_of_the_images_are_mirrored_horizontally():
    torch.manual_seed(0)
    images = torch.rand(400, 3, 4, 4)
    result = flip_randomly(images)
    is_flipped = (result == images.flip(3)).flatten(1).all(1)
    assert torch.equal(result[~is_flipped], images[~is_flipped])
    assert 160 < is_flipped.sum() < 240
