"""The order of model names, in which `epoch2` precedes `epoch10`."""

import re
from collections.abc import Iterable

import pandas as pd

_NAME_COLUMNS = ("source", "victim", "model", "member", "other", "title")


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Return `names` in lexicographic order, except that numbers are compared by value."""

    def split_numbers(name: str) -> tuple[list[float | str], str]:
        parts = re.split(r"(\d+(?:\.\d+)?)", name)
        return [float(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(names, key=split_numbers)


def rank_model_names(values: "pd.Series[str] | pd.Index[str]") -> "pd.Series[str] | pd.Index[str]":
    """Return the natural rank of each model name or title, and other columns unchanged, as a `key` for pandas."""
    if values.name not in _NAME_COLUMNS:
        return values
    names = sort_naturally(values.dropna().unique())
    return values.astype(object).map({name: rank for rank, name in enumerate(names)})
