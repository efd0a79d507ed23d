"""Dataclass fields that declare their description and range, and are validated on construction."""

import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from attacks.core.errors import InputError

PIXEL_RANGE_HINT = ". Pixels are in [0, 1]: did you mean {value:g}/255?"

_BOUND_OPERATORS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}
_ABSTRACT_NUMBER_TYPES: dict[Any, Any] = {int: Integral, float: Real}
_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a finite number",
    bool: "true or false",
    str: "a string",
    NoneType: "null",
}
_get_cached_type_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def define_setting(default: Any = MISSING, *, doc: str, hint: str = "", **bounds: float) -> Any:
    """Return a dataclass field for a subclass of `Settings`.

    Args:
        default: The default value. Without one, the setting is required.
        doc: The description in the generated reference.
        hint: Appended to the error for a value above `at_most`. It is formatted with `value`.
        bounds: Any of `at_least`, `above` and `at_most`.
    """
    return field(default=default, metadata={"doc": doc, "hint": hint, "bounds": bounds})


def get_allowed_types(settings_class: type) -> dict[str, tuple[Any, ...]]:
    """Return the members of each field's union annotation, by field name."""
    annotations = _get_cached_type_hints(settings_class)
    allowed_types = {}
    for setting in fields(settings_class):
        annotation = annotations[setting.name]
        is_union = get_origin(annotation) in (Union, UnionType)
        allowed_types[setting.name] = get_args(annotation) if is_union else (annotation,)
    return allowed_types


def describe_type(annotation: Any) -> str:
    """Return the description of `annotation` that error messages use, such as "an integer"."""
    if get_origin(annotation) is Literal:
        return " or ".join(map(str, get_args(annotation)))
    if get_origin(annotation) is list:
        return "a list"
    return _TYPE_DESCRIPTIONS.get(annotation, "a mapping")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Validates each field against its annotation and bounds, and converts numbers, so that `5` equals `5.0`."""

    def __post_init__(self) -> None:
        allowed_types = get_allowed_types(type(self))
        for setting in fields(self):
            value = _convert_value(setting.name, getattr(self, setting.name), allowed_types[setting.name])
            if isinstance(value, int | float):
                _check_range(setting.name, value, setting.metadata)
            object.__setattr__(self, setting.name, value)


def _convert_value(name: str, value: Any, allowed_types: tuple[Any, ...]) -> Any:
    for allowed_type in allowed_types:
        if get_origin(allowed_type) is Literal:
            if value in get_args(allowed_type):
                return value
        elif allowed_type in (int, float):
            is_number = isinstance(value, _ABSTRACT_NUMBER_TYPES[allowed_type]) and not isinstance(value, bool)
            # The comparison is False for NaN, and exact for integers beyond the range of a float.
            if is_number and abs(value if isinstance(value, int) else float(value)) <= sys.float_info.max:
                return allowed_type(value) + 0  # Adding 0 converts -0.0 to 0.0.
        elif isinstance(value, get_origin(allowed_type) or allowed_type):
            return value
    raise InputError(f"{name} must be {' or '.join(map(describe_type, allowed_types))}, got {value!r}")


def _check_range(name: str, value: float, metadata: Mapping[str, Any]) -> None:
    for bound_name, limit in metadata.get("bounds", {}).items():
        if not _BOUND_OPERATORS[bound_name](value, limit):
            hint = metadata["hint"].format(value=value) if bound_name == "at_most" else ""
            raise InputError(f"{name} must be {bound_name.replace('_', ' ')} {limit:,}, got {value:g}{hint}")
