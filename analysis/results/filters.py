"""Filters that select cells by column or setting, and their command-line form."""

import json
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from analysis.notation import is_same_number, parse_number
from analysis.storage.errors import ResultsError
from analysis.storage.schema import CELL_COLUMNS

_LITERALS = {"null": None, "true": True, "false": False}


def match_cells(cells: pd.DataFrame, filters: Mapping[str, Any]) -> np.ndarray:
    """Return a mask of the `cells` that match all `filters`.

    Args:
        cells: Has the `CELL_COLUMNS`.
        filters: Maps a column or setting name to a value, or to a list of accepted values. None matches null.
            A number may be a string such as `16/255`.

    Raises:
        ResultsError: A name is neither a column nor a setting.
    """
    attributes = pd.DataFrame([json.loads(settings) for settings in cells["settings"]], cells.index)
    attributes = attributes.assign(**{name: cells[name] for name in CELL_COLUMNS if name != "members"})
    is_match = np.ones(len(cells), bool)
    for name, value in filters.items():
        if name not in attributes:
            raise ResultsError(f"no column or setting {name!r} exists; valid names: {', '.join(attributes.columns)}")
        accepted_values = list(value) if pd.api.types.is_list_like(value) else [value]
        is_accepted = attributes[name].isin(accepted_values)
        is_accepted |= _match_numbers(attributes[name], accepted_values)
        if None in accepted_values:
            is_accepted |= attributes[name].isna()
        is_match &= is_accepted.to_numpy()
    return is_match


def parse_filter_arguments(arguments: Sequence[str]) -> dict[str, list[Any]]:
    """Convert `key=value` and `key=[value,value]` arguments to keyword arguments of `Results.where`.

    A value matches both as a string and as a number, because `goal=3` selects a string and `kappa=3` a number.

    Raises:
        ResultsError: An argument does not have the form `key=value`.
    """
    filters = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not (key and separator):
            raise ResultsError(f"a filter must have the form key=value, such as kappa=20, got {argument!r}")
        is_list = value.startswith("[") and value.endswith("]")
        tokens = [token.strip() for token in value[1:-1].split(",")] if is_list else [value]
        accepted_values: list[Any] = []
        if key != "indices":
            accepted_values += [_LITERALS.get(token, token) for token in tokens]
        if key != "victims":
            accepted_values += [number for number in map(parse_number, tokens) if number is not None]
        filters[key] = accepted_values
    return filters


def _match_numbers(values: pd.Series, accepted_values: Sequence[Any]) -> np.ndarray:
    """Compare with a tolerance, because a computed setting such as epsilon / 10 is not exactly 1.6/255."""
    parsed_values = (parse_number(value) if isinstance(value, str) else value for value in accepted_values)
    numbers = [float(value) for value in parsed_values if isinstance(value, Real)]
    is_match = [
        isinstance(value, int | float) and any(is_same_number(value, number) for number in numbers)
        for value in values.tolist()
    ]
    return np.array(is_match, bool)
