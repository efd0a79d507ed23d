"""Validation of config values: the base class of settings, number parsing, and errors that name the key."""

import difflib
import operator
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import MISSING, dataclass, fields
from numbers import Integral
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo

from attacks.core.errors import InputError
from attacks.core.settings import Settings, describe_type

MAX_SEED = 2**32 - 1

_BOUND_OPERATORS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}
_LIST_DESCRIPTIONS: dict[Any, str] = {
    list[int]: "a list of integers",
    list[float]: "a list of finite numbers",
    list[str]: "a list of strings",
}


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    """Prefix the message of an `InputError` raised in the block with `context`, such as a config key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{context}: {error}") from None


def create_unknown_name_error(kind: str, name: object, valid_names: Collection[str]) -> InputError:
    """Return an error that lists the valid names and suggests the most similar one.

    Args:
        kind: What the name refers to, such as "key" or "attack".
        name: The name received.
        valid_names: The names that are accepted.
    """
    similar_names = difflib.get_close_matches(str(name).lower(), valid_names, n=1)
    suggestion = f" Did you mean {similar_names[0]!r}?" if similar_names else ""
    return InputError(f"unknown {kind} {name!r}.{suggestion} The choices are {', '.join(valid_names)}")


def validate_mapping(value: Any, valid_keys: Collection[str] | None = None) -> dict[str, Any]:
    """Return a shallow copy of `value`.

    Args:
        value: A config value.
        valid_keys: The keys that are accepted, or None to accept any key.

    Raises:
        InputError: `value` is not a mapping, or has an unknown key.
    """
    if not isinstance(value, Mapping):
        raise InputError(f"expected a mapping of `key: value`, got {value!r}")
    if valid_keys is not None:
        for key in value:
            if key not in valid_keys:
                raise create_unknown_name_error("key", key, valid_keys)
    return dict(value)


def parse_number(value: Any, allowed_types: Collection[Any] = (float,)) -> Any:
    """Convert a string such as "8/255" to a float, and an integral float such as 1e3 to an integer.

    Args:
        value: A config value.
        allowed_types: The types that the setting accepts. A string stays a string if `str` is among them, and a
            float stays a float if `float` is.

    Returns:
        The number, or `value` itself if no conversion applies. The caller validates the type.
    """
    accepts_number = int in allowed_types or float in allowed_types
    # A parameter of a user attack that has no annotation accepts `object`, and is parsed as a number if possible.
    prefers_string = str in allowed_types and object not in allowed_types
    if isinstance(value, str) and accepts_number and not prefers_string:
        numerator, slash, denominator = value.partition("/")
        with suppress(ValueError, ZeroDivisionError):
            value = float(numerator) / float(denominator) if slash else float(numerator)
    requires_integer = int in allowed_types and float not in allowed_types
    if isinstance(value, float) and requires_integer and value.is_integer():
        return int(value)
    return value


def parse_integer(name: str, value: Any, *, minimum: int, maximum: int) -> int:
    """Return `value`, one element of the grid axis `name`, as an integer.

    Raises:
        InputError: `value` is not an integer from `minimum` to `maximum`, inclusive.
    """
    integer = parse_number(value, (int,))
    if type(integer) is not int or not minimum <= integer <= maximum:
        raise InputError(f"{name} must be an integer from {minimum} to {maximum:,}, got {value!r}")
    return integer


def define_field(
    default: Any = ...,
    *,
    description: str,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    hint: str = "",
    expected: str | None = None,
) -> Any:
    """Return a field for a subclass of `SettingsModel`.

    The bounds apply to a scalar value. The elements of a list need their own validator.

    Args:
        default: The default value. Without one, the setting is required.
        description: One line for the generated reference.
        at_least: The inclusive lower bound.
        above: The exclusive lower bound.
        at_most: The inclusive upper bound.
        hint: Appended to the error for a value above `at_most`. It is formatted with `value`.
        expected: Completes "NAME must be ..." in a type error. By default it is derived from the annotation.
    """
    # pydantic's own bounds raise TypeError for the list in a union such as `int | list[int]`.
    constraints: dict[str, Any] = {
        "at_least": at_least,
        "above": above,
        "at_most": at_most,
        "hint": hint,
        "expected": expected,
    }
    return pydantic.Field(default, description=description, json_schema_extra=constraints)


class SettingsModel(pydantic.BaseModel):
    """Immutable settings that are validated on construction.

    Types are strict, apart from numbers: `5` is stored as `5.0` in a float field, `1e3` as `1000` in an integer field,
    and "8/255" is parsed. Equal settings therefore have equal digests. A subclass checks combinations of fields in a
    `pydantic.model_validator(mode="after")` that raises `InputError`.

    Raises:
        InputError: A key is unknown or missing, or a value is invalid.
    """

    model_config = pydantic.ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise _convert_validation_error(error, type(self), values) from None

    def to_dict(self) -> dict[str, Any]:
        """Return the values by field name, in declaration order. The values are not copied or serialized."""
        return dict(self)

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy in which `changes` replace the current values. Unlike `model_copy`, it is validated."""
        return type(self)(**self.to_dict() | changes)

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _validate_field(
        cls, value: Any, validate_type: pydantic.ValidatorFunctionWrapHandler, info: pydantic.ValidationInfo
    ) -> Any:
        name = str(info.field_name)
        field = cls.model_fields[name]
        allowed_types = _get_union_members(field.annotation)
        # A literal matches by equality and is stored as written (`channels: 3.0`), because stored digests include it.
        if any(get_origin(member) is Literal and value in get_args(member) for member in allowed_types):
            return value
        value = validate_type(_convert_numbers(value, allowed_types))
        if type(value) in (int, float):
            value += 0  # Adding 0 converts -0.0 to 0.0.
            _check_bounds(name, value, _get_constraints(field))
        return value


def parse_settings[SettingsType: SettingsModel](settings_class: type[SettingsType], value: Any) -> SettingsType:
    """Return an instance of `settings_class` with the values of a config mapping.

    Raises:
        InputError: `value` is not a mapping, a key is unknown or missing, or a value is invalid.
    """
    return settings_class(**validate_mapping(value, settings_class.model_fields))


@dataclass(frozen=True, kw_only=True)
class FieldSummary:
    """The documentation of one setting. `default` is None if the setting is required."""

    name: str
    is_required: bool
    default: Any
    description: str


def list_fields(settings_class: type[SettingsModel] | type[Settings]) -> list[FieldSummary]:
    """Return the fields of a `SettingsModel` or of an attack class, in declaration order."""
    if issubclass(settings_class, SettingsModel):
        return [
            FieldSummary(
                name=name,
                is_required=field.is_required(),
                default=None if field.is_required() else field.default,
                description=field.description or "",
            )
            for name, field in settings_class.model_fields.items()
        ]
    return [
        FieldSummary(
            name=field.name,
            is_required=field.default is MISSING,
            default=None if field.default is MISSING else field.default,
            description=field.metadata["doc"],
        )
        for field in fields(settings_class)
    ]


def _get_union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _get_constraints(field: FieldInfo) -> Mapping[str, Any]:
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


def _convert_numbers(value: Any, allowed_types: tuple[Any, ...]) -> Any:
    if isinstance(value, list) and list[float] in allowed_types:
        return [parse_number(element) for element in value]
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)  # Strict validation rejects NumPy integers.
    return parse_number(value, allowed_types)


def _check_bounds(name: str, value: float, constraints: Mapping[str, Any]) -> None:
    if abs(value) > sys.float_info.max:
        raise InputError(f"{name} must be within the range of a 64-bit float, got {value}")
    for bound_name, is_within_bound in _BOUND_OPERATORS.items():
        limit = constraints.get(bound_name)
        if limit is not None and not is_within_bound(value, limit):
            hint = constraints["hint"].format(value=value) if bound_name == "at_most" else ""
            formatted_value = f"{value:.10g}" if isinstance(value, float) else str(value)
            raise InputError(f"{name} must be {bound_name.replace('_', ' ')} {limit:,}, got {formatted_value}{hint}")


def _convert_validation_error(
    error: pydantic.ValidationError, settings_class: type[SettingsModel], values: Mapping[str, Any]
) -> InputError:
    """Return an error for one failure. An unknown key takes precedence, because it can explain a missing one."""
    priorities = {"extra_forbidden": 0, "missing": 1}
    failure = min(error.errors(), key=lambda failure: priorities.get(failure["type"], len(priorities)))
    if failure["type"] == "value_error":
        return InputError(str(failure["ctx"]["error"]))
    name = str(failure["loc"][0])
    if failure["type"] == "extra_forbidden":
        return create_unknown_name_error("key", name, settings_class.model_fields)
    if failure["type"] == "missing":
        return InputError(f"{name} is required")
    field = settings_class.model_fields[name]
    expected = _get_constraints(field).get("expected") or _describe_annotation(field.annotation)
    return InputError(f"{name} must be {expected}, got {values[name]!r}")


def _describe_annotation(annotation: Any) -> str:
    members = _get_union_members(annotation)
    return " or ".join(_LIST_DESCRIPTIONS.get(member) or describe_type(member) for member in members)
