"""The serialized form of a set of image indices."""

import numpy as np


def format_index_ranges(indices: np.ndarray) -> str:
    """Return the sorted, non-empty `indices` as inclusive ranges, such as `0-99,105-105`."""
    ranges = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return ",".join(f"{index_range[0]}-{index_range[-1]}" for index_range in ranges)


def parse_index_ranges(text: str) -> np.ndarray:
    """Return the indices that `format_index_ranges` serialized as `text`."""
    bounds = (index_range.split("-") for index_range in text.split(","))
    return np.concatenate([np.arange(int(first), int(last) + 1) for first, last in bounds])
