"""Random numbers that are seeded per row, and so do not depend on the batch size, the row order or the device."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from attacks.core import mersenne_twister
from attacks.core.errors import InputError
from attacks.core.host_shortcuts import is_host_tensor

logger = logging.getLogger(__name__)

# Below this size, starting a thread's task costs more than hashing the image.
_MIN_THREADED_IMAGE_BYTES = 2**16
_DEVICE_SAMPLERS: dict[Any, Callable[[Tensor, int], Tensor]] = {
    torch.rand: mersenne_twister.sample_uniform,
    torch.randn: mersenne_twister.sample_normal,
}
# The device needs thousands of kernel launches for any number of rows, so the host is faster for little work.
_MIN_DEVICE_ROW_COUNT = 64
_MIN_DEVICE_SAMPLE_COUNT = 2**23
# Seeding a host generator takes as long as this many samples.
_SEEDING_SAMPLE_COUNT = 4000


def compute_row_seeds(images: Tensor, targets: Tensor, seeds: Sequence[int]) -> Tensor:
    """Return a 56-bit hash of each row's pixels, target and user seed, with shape (batch_size,)."""

    def hash_row(image: Any, target: int, seed: int) -> int:
        digest = hashlib.blake2b(f"{seed} {target} ".encode(), digest_size=7)
        digest.update(image)
        return int.from_bytes(digest.digest(), "big")

    if len(seeds) != len(images):
        raise InputError(f"seeds must have one value for each of {len(images)} images, got {len(seeds)}")
    columns = (images.reshape(len(images), -1).contiguous().cpu().numpy(), targets.tolist(), seeds)
    # BLAKE2 is sequential, so it has no efficient GPU form, but it releases the interpreter lock.
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        map_rows: Any = executor.map if images[0].nbytes >= _MIN_THREADED_IMAGE_BYTES else map
        return torch.tensor(list(map_rows(hash_row, *columns)), device=images.device)


def sample_rows(sampler: Callable[..., Tensor], seeds: Tensor, column_count: int) -> Tensor:
    """Return samples of `sampler`, such as `torch.rand`, on the device of `seeds`, with one row per seed."""
    if sampler in _DEVICE_SAMPLERS and _is_device_faster(seeds, column_count):
        samples = _DEVICE_SAMPLERS[sampler](seeds, column_count)
        if torch.allclose(samples[-1:], _sample_on_host(sampler, seeds[-1:], column_count).float(), atol=1e-4):
            return samples
        logger.warning("Sampling noise on the host: the device does not reproduce torch's CPU generator")
    return _sample_on_host(sampler, seeds, column_count)


def _is_device_faster(seeds: Tensor, column_count: int) -> bool:
    if is_host_tensor(seeds) or len(seeds) < _MIN_DEVICE_ROW_COUNT or column_count < mersenne_twister.NORMAL_BLOCK_SIZE:
        return False
    return len(seeds) * (column_count + _SEEDING_SAMPLE_COUNT) >= _MIN_DEVICE_SAMPLE_COUNT


def _sample_on_host(sampler: Callable[..., Tensor], seeds: Tensor, column_count: int) -> Tensor:
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    samples = [sampler(column_count, generator=generator, device="cpu") for generator in generators]
    return torch.stack(samples).to(seeds.device)


def sample_counter_based_uniform(seeds: Tensor, counters: Tensor, column_count: int) -> Tensor:
    """Return uniform samples in [0, 1) with shape (batch_size, column_count), without a host synchronization.

    The samples are a hash of `seeds` and `counters`, both with shape (batch_size,).
    """
    bit_mask = 2**31 - 1
    offsets = counters[:, None] * column_count + torch.arange(column_count, device=seeds.device)
    hashes = (seeds[:, None] + 7919 * offsets) & bit_mask
    for _ in range(3):
        hashes = ((hashes ^ (hashes >> 15)) * 1_597_334_677) & bit_mask
    return (hashes >> 7) / 2**24
