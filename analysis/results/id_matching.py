"""Lookup of string identifiers among millions. Hashing them to integers first is several times faster than a join."""

import itertools
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_WORD_BYTES = 8


def match_ids(ids: pa.ChunkedArray, query_ids: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Deduplicate `ids`, and look up `query_ids` in the result.

    Returns:
        A mask of the first occurrences in `ids`, and the index of each query among those occurrences (-1 if absent).
    """
    for salt in itertools.count():
        hashes = pd.Index(_hash_ids(ids, salt))
        is_first_occurrence = np.ones(len(ids), bool)
        if hashes.is_unique:
            break
        is_first_occurrence = ~hashes.duplicated()
        hashes = hashes[is_first_occurrence]
        # Fewer hashes than distinct identifiers indicate a collision, so the loop retries with the next salt.
        if len(hashes) == pc.count_distinct(ids).as_py():
            break
    return is_first_occurrence, hashes.get_indexer(pd.Index(_hash_ids(query_ids, salt)))


def _hash_ids(ids: pa.ChunkedArray, salt: int) -> np.ndarray:
    chunk_hashes = [_hash_chunk(chunk, salt) for chunk in ids.chunks if len(chunk)]
    return np.concatenate([np.empty(0, np.uint64), *chunk_hashes])


def _hash_chunk(ids: pa.Array, salt: int) -> np.ndarray:
    lengths = pc.min_max(pc.binary_length(ids)).as_py()
    word_count = max(math.ceil(lengths["max"] / _WORD_BYTES), 1)
    width = word_count * _WORD_BYTES
    # A zero word contributes zero to the hash, so the hash does not depend on the padded width.
    if lengths["min"] != width:
        ids = pc.ascii_rpad(ids, width, "\0")
    ids = ids.cast(pa.binary(width))
    words = np.frombuffer(ids.buffers()[1], np.uint64, len(ids) * word_count, ids.offset * width)
    odd_multipliers = np.random.default_rng(salt).integers(2**64, size=(word_count, 2), dtype=np.uint64) | 1
    hashes = np.zeros(len(ids), np.uint64)
    for column, multipliers in zip(words.reshape(len(ids), word_count).T, odd_multipliers, strict=True):
        products = column * multipliers[0]
        hashes += (products ^ (products >> 32)) * multipliers[1]
    return hashes
