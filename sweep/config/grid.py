"""Expansion of list-valued settings into a grid."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from attacks.core.errors import InputError

MAX_CELL_COUNT = 100_000


def parse_axis(name: str, value: Any) -> list[Any]:
    """Return the values of the setting `name`: the elements of `value` if it is a list, and otherwise `[value]`.

    Raises:
        InputError: `value` is an empty list.
    """
    if not isinstance(value, list):
        return [value]
    if not value:
        raise InputError(f"{name} is an empty list; provide at least one value")
    return value


def expand_grid(settings: Mapping[str, Any], max_point_count: int = MAX_CELL_COUNT) -> Iterator[dict[str, Any]]:
    """Return every combination of the values in `settings`. The last setting varies fastest.

    Raises:
        InputError: An axis is empty, or the grid exceeds `max_point_count`. The size is checked before expansion.
    """
    axes = [parse_axis(name, value) for name, value in settings.items()]
    point_count = math.prod(len(axis) for axis in axes)
    if point_count > max_point_count:
        raise InputError(
            f"the grid has {point_count:,} points, and the limit is {max_point_count:,};"
            " split it between output directories"
        )
    return (dict(zip(settings, values, strict=True)) for values in itertools.product(*axes))
