"""Noise that is constant on blocks."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from attacks.geometry.blocks import expand_blocks


@given(height=st.integers(1, 12), width=st.integers(1, 12), grid_size=st.integers(1, 14))
def test_each_channel_has_one_value_per_block(height, width, grid_size):
    values = torch.arange(2.0 * height * width)[None]
    blocks = expand_blocks(values, (2, height, width), torch.tensor([grid_size]))
    assert len(blocks.unique()) == 2 * min(grid_size, height) * min(grid_size, width)


def test_each_row_has_its_own_grid_size():
    blocks = expand_blocks(torch.arange(4.0).repeat(3, 1), (4,), torch.tensor([1, 2, 4]))
    assert blocks.tolist() == [[0, 0, 0, 0], [0, 0, 2, 2], [0, 1, 2, 3]]
