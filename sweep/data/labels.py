"""Conversion of the data's labels, which may be names, to the model's class indices."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from attacks.core.errors import InputError
from sweep.data.settings import ONE_BASED_CLASSES

_MAX_LISTED_CLASS_COUNT = 5


@dataclass(frozen=True)
class ClassMapping:
    """The mapping from labels to class indices.

    Attributes:
        indices_by_name: The index of each class name, or None if the labels are already class indices.
        class_count: The number of classes that the model must have, or None if the data does not determine it.
        first_label: The numeric label of class 0.
        declared_names: If set, each label is an index into these names, which `indices_by_name` maps.
    """

    indices_by_name: dict[str, int] | None
    class_count: int | None
    first_label: int = 0
    declared_names: Sequence[str] = ()

    def convert_to_indices(self, values: np.ndarray, column_name: str) -> np.ndarray:
        """Return the int64 class indices of `values`, with the same shape (image_count,).

        Args:
            values: Labels or targets as the data stores them.
            column_name: "label" or "target", for error messages.

        Raises:
            InputError: A value is not a class.
        """
        unique_values, inverse_indices = np.unique(values.astype(str), return_inverse=True)
        class_indices = [self._get_class_index(_normalize_label(value), column_name) for value in unique_values]
        return np.array(class_indices, np.int64)[inverse_indices]

    def _get_class_index(self, name: str, column_name: str) -> int:
        if self.indices_by_name is None:
            if not name.isdecimal():
                raise InputError(f"a {column_name} must be a non-negative integer class index, got {name!r}")
            if int(name) < self.first_label:
                raise InputError(f"`data.classes` is {ONE_BASED_CLASSES}, but the data has the {column_name} {name}")
            return int(name) - self.first_label
        if name.isdecimal() and int(name) < len(self.declared_names):
            name = self.declared_names[int(name)]
        if name not in self.indices_by_name:
            listed_names = list(self.indices_by_name)[:_MAX_LISTED_CLASS_COUNT]
            if len(self.indices_by_name) > _MAX_LISTED_CLASS_COUNT:
                listed_names.append("...")
            raise InputError(
                f"the {column_name} {name!r} is not one of the classes ({', '.join(listed_names)});"
                " correct it, or add it to `data.classes`"
            )
        return self.indices_by_name[name]


def create_class_mapping(
    labels: np.ndarray,
    classes: list[Any] | dict[str, Any] | str | None,
    declared_class_count: int | None,
    declared_names: Sequence[str] | None = None,
) -> ClassMapping:
    """Return the mapping for a split.

    By default, numeric labels are class indices, and names are numbered in sorted order, as in torchvision.

    Args:
        labels: All labels of the split, with shape (split_size,).
        classes: The setting `data.classes`.
        declared_class_count: The number of classes that the data declares, if any.
        declared_names: The name of each integer label, if the data declares them. `classes` may refer to either.

    Raises:
        InputError: `classes` is invalid, or at least half of the distinct labels, but not all, are numeric.
    """
    if classes == ONE_BASED_CLASSES:
        return ClassMapping(None, class_count=None, first_label=1)
    names = [_normalize_label(label) for label in np.unique(labels.astype(str))]
    if classes is not None and declared_names and all(map(_is_numeric, names)):
        return _map_declared_names(names, classes, declared_names)
    if classes is not None and classes != "sorted":
        return ClassMapping(_parse_classes(classes), class_count=None)
    if classes == "sorted":
        # The names are in the lexicographic order of their original spelling, in which 10 precedes 2.
        return ClassMapping(_enumerate_names(names), len(names))
    non_numeric_names = [name for name in names if not _is_numeric(name)]
    if not non_numeric_names:
        return ClassMapping(None, declared_class_count)
    if 2 * len(non_numeric_names) <= len(names):
        raise InputError(
            f"the labels contain the non-numeric value {non_numeric_names[0]!r} among numeric class indices."
            " Correct the value, or set `data.classes` to map labels to indices"
        )
    return ClassMapping(_enumerate_names(sorted(names)), len(names))


def _map_declared_names(
    labels: list[str], classes: list[Any] | dict[str, Any] | str, declared_names: Sequence[str]
) -> ClassMapping:
    """Apply `classes` to the declared names of the distinct `labels`, unless it matches more of the integers."""
    names = [_normalize_label(name) for name in declared_names]
    if classes == "sorted":
        indices_by_name = _enumerate_names([_normalize_label(name) for name in sorted(declared_names)])
    else:
        indices_by_name = _parse_classes(classes)
        used_names = {name for label, name in enumerate(names) if str(label) in labels}
        if len(indices_by_name.keys() & labels) > len(indices_by_name.keys() & used_names):
            return ClassMapping(indices_by_name, class_count=None)
    for name, count in Counter(names).items():
        if count > 1 and name in indices_by_name:
            raise InputError(
                f"the data declares the name {name!r} for several classes, so `classes` must refer to the stored"
                " integers instead of the names"
            )
    return ClassMapping(indices_by_name, len(names) if classes == "sorted" else None, declared_names=names)


def _enumerate_names(names: list[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _normalize_label(label: object) -> str:
    """Return `label` as a string, in which the 3.0 or 3.0e+00 of a float column becomes "3"."""
    text = str(label)
    if re.fullmatch(r"-?\d(\.\d*)?[eE][+-]\d\d", text):
        text = f"{float(text):f}"
    integer_part, _, fractional_part = text.partition(".")
    if integer_part.isdecimal() and not fractional_part.strip("0"):
        return integer_part
    return text


def _is_numeric(name: str) -> bool:
    """Return whether `name` is a decimal number, with a point or a comma as its separator."""
    return name.lstrip("-").replace(".", "", 1).replace(",", "", 1).isdecimal()


def _parse_classes(classes: list[Any] | dict[str, Any] | str) -> dict[str, int]:
    if isinstance(classes, dict):
        for name, index in classes.items():
            if type(index) is not int or index < 0:
                raise InputError(f"classes must map {name!r} to a non-negative integer class index, got {index!r}")
        return classes
    entries = _read_class_names(classes) if isinstance(classes, str) else classes
    names = [_normalize_label(entry) for entry in entries]
    if "" in names or len(set(names)) < len(names):
        raise InputError(
            "classes has an empty or duplicate name, so its indices are ambiguous; use a mapping from names to indices"
        )
    return _enumerate_names(names)


def _read_class_names(path: str) -> list[str]:
    try:
        text = Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the classes file {path} as UTF-8 text: {error}") from None
    return [line.strip() for line in text.rstrip().split("\n")]
