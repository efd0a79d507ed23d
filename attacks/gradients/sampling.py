"""Random numbers for the transforms of one gradient. They are per row, and generated on the rows' device."""

from functools import cache

import torch
from torch import Tensor

from attacks.core.random_numbers import sample_counter_based_uniform

# One hash call has about 15 small kernels, so it produces the values for many requests.
_BLOCK_COLUMN_COUNT = 128
_NOISE_OFFSET_COUNT = 2**20
# All windows below this size share one table.
_MIN_WINDOW_BIT_COUNT = 18
# Large odd multipliers, which separate the hash inputs of different streams and blocks.
_STREAM_STRIDE = 1_103_515_245
_BLOCK_STRIDE = 747_796_405


class RowSampler:
    """A sequence of samples for each row, which depends only on that row's seed and counter, and on the stream.

    Args:
        seeds: Shape (batch_size,).
        counters: Shape (batch_size,). They must differ between the steps of a row.
        stream_index: Separates the samplers of one step.
    """

    def __init__(self, seeds: Tensor, counters: Tensor, stream_index: int = 0) -> None:
        self._seeds = seeds + stream_index * _STREAM_STRIDE
        self._counters = counters
        self._block_count = 0
        self._block = seeds[:, None][:, :0]

    def sample_uniform(self, column_count: int) -> Tensor:
        """Return the next values, uniform in [0, 1), with shape (batch_size, column_count) and at most 128 columns."""
        if self._block.shape[1] < column_count:
            self._block_count += 1
            block_seeds = self._seeds + self._block_count * _BLOCK_STRIDE
            self._block = sample_counter_based_uniform(block_seeds, self._counters, _BLOCK_COLUMN_COUNT)
        samples = self._block[:, :column_count]
        self._block = self._block[:, column_count:]
        return samples

    def sample_range(self, low: float, high: float) -> Tensor:
        """Return one value per row, uniform in [`low`, `high`)."""
        return low + (high - low) * self.sample_uniform(1)[:, 0]

    def sample_index(self, count: int) -> Tensor:
        """Return one integer per row, uniform in [0, `count`)."""
        return self.sample_range(0, count).long().clamp(max=count - 1)

    def sample_noise(self, column_count: int) -> Tensor:
        """Return values that are uniform in [-1, 1), with shape (batch_size, column_count) for any `column_count`.

        Each row is a window at a random offset in a fixed table, which is much faster than a hash per value.
        """
        table = _create_noise_table(max(column_count.bit_length(), _MIN_WINDOW_BIT_COUNT), self._seeds.device)
        return table.unfold(0, column_count, 1)[self.sample_index(_NOISE_OFFSET_COUNT)]


@cache
def _create_noise_table(size_bit_count: int, device: torch.device) -> Tensor:
    zero = torch.zeros(1, dtype=torch.long, device=device)
    return 2 * sample_counter_based_uniform(zero, zero, _NOISE_OFFSET_COUNT + 2**size_bit_count)[0] - 1
