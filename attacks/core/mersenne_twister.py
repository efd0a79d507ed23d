"""The samples of torch's CPU generator for many seeds at once, as tensor operations that run on any device.

That generator is MT19937 (Matsumoto and Nishimura, 1998). torch's CUDA generator has one seed per call and a different
stream, so it could not give a row the same noise in every batch and on every device.
"""

import math

import torch
from torch import Tensor

_STATE_SIZE = 624
_MIDDLE_OFFSET = 397
# A word depends on none of this many words before it, so they are computed together.
_CHUNK_SIZE = _STATE_SIZE - _MIDDLE_OFFSET
_WORD_MASK = 2**32 - 1
_MANTISSA_RANGE = 2**24
# torch converts uniform samples to normal ones in blocks of this size.
NORMAL_BLOCK_SIZE = 16


def sample_uniform(seeds: Tensor, column_count: int) -> Tensor:
    """Return `torch.rand(column_count)` for each of `seeds`, with shape (len(seeds), column_count)."""
    words = seeds.new_empty(_STATE_SIZE + math.ceil(column_count / _CHUNK_SIZE) * _CHUNK_SIZE, len(seeds))
    words[0] = seeds & _WORD_MASK
    for index in range(1, _STATE_SIZE):
        previous = words[index - 1]
        torch.bitwise_and((previous ^ (previous >> 30)) * 1_812_433_253 + index, _WORD_MASK, out=words[index])
    for start in range(0, column_count, _CHUNK_SIZE):
        current, following, middle, output = (
            words[start + offset : start + offset + _CHUNK_SIZE] for offset in (0, 1, _MIDDLE_OFFSET, _STATE_SIZE)
        )
        mixed = (current & 0x80000000) | (following & 0x7FFFFFFF)
        torch.bitwise_xor(middle ^ (mixed >> 1), (following & 1) * 0x9908B0DF, out=output)

    words = words[_STATE_SIZE : _STATE_SIZE + column_count]
    words ^= words >> 11
    words ^= (words << 7).bitwise_and_(0x9D2C5680)
    words ^= (words << 15).bitwise_and_(0xEFC60000)
    words ^= words >> 18
    return words.bitwise_and_(_MANTISSA_RANGE - 1).float().div_(_MANTISSA_RANGE).t().contiguous()


def sample_normal(seeds: Tensor, column_count: int) -> Tensor:
    """As `sample_uniform`, for `torch.randn` up to rounding. `column_count` must be at least `NORMAL_BLOCK_SIZE`."""
    uniform_samples = sample_uniform(seeds, column_count + NORMAL_BLOCK_SIZE)
    remainder = column_count % NORMAL_BLOCK_SIZE
    samples = _apply_box_muller(uniform_samples[:, : column_count - remainder])
    if not remainder:
        return samples
    # An incomplete block is covered by a further block, which overwrites the end of the previous one.
    last_block = _apply_box_muller(uniform_samples[:, column_count:])
    return torch.cat([samples[:, : column_count - NORMAL_BLOCK_SIZE], last_block], 1)


def _apply_box_muller(uniform_samples: Tensor) -> Tensor:
    first_half, second_half = uniform_samples.unflatten(1, (-1, 2, NORMAL_BLOCK_SIZE // 2)).unbind(2)
    radius = (-2 * (1 - first_half).log()).sqrt()
    angle = 2 * math.pi * second_half
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 2).flatten(1)
