"""Dataclasses that convert to and from JSON objects with fixed keys.

pydantic is not used here, because importing it takes longer than reading the results of a typical sweep.
"""

from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache
from types import NoneType
from typing import Any, Self, get_args, get_origin

_JSON_KEY = "json_key"


def serialize_as(key: str) -> dict[str, str]:
    """Return the field metadata that stores a field under `key` instead of its attribute name."""
    return {_JSON_KEY: key}


@dataclass(frozen=True, kw_only=True)
class JsonRecord:
    """Base class of records for which `from_dict(values).to_dict() == values`.

    Attributes:
        parsed_from: The JSON object that the record was parsed from, or None. `dataclasses.replace` copies it, so an
            updated record keeps the keys that this release does not define.
    """

    parsed_from: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Parse the JSON object `values`, including nested records. An absent key takes the field's default.

        Raises:
            TypeError: A key without a default is absent, or a nested record or its container has the wrong type.
        """
        _check_container_type(values, dict)
        arguments = {
            record_field.name: _parse_value(values[key], record_field.type) if has_records else values[key]
            for key, record_field, has_records in cls._get_serialized_fields()
            if key in values
        }
        return cls(**arguments, parsed_from=values)

    def to_dict(self) -> dict[str, Any]:
        """Return the record as a JSON object. A key absent from `parsed_from` stays absent while it has its default."""
        values = dict(self.parsed_from or {})
        for key, record_field, has_records in self._get_serialized_fields():
            value = getattr(self, record_field.name)
            if self.parsed_from is None or key in values or value != _get_default(record_field):
                values[key] = _serialize_value(value) if has_records else value
        return values

    @classmethod
    @cache
    def _get_serialized_fields(cls) -> list[tuple[str, Field[Any], bool]]:
        """Return, for each field, its JSON key, its definition, and whether it contains nested records."""
        return [
            (record_field.metadata.get(_JSON_KEY, record_field.name), record_field, _has_records(record_field.type))
            for record_field in fields(cls)
            if record_field.name != "parsed_from"
        ]


def _has_records(annotation: Any) -> bool:
    if isinstance(annotation, type):
        return issubclass(annotation, JsonRecord)
    return any(map(_has_records, get_args(annotation)))


def _get_default(record_field: Field[Any]) -> Any:
    return record_field.default if record_field.default_factory is MISSING else record_field.default_factory()


def _check_container_type(value: Any, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise TypeError(f"expected a {expected_type.__name__}, got {value!r}")


def _parse_value(value: Any, annotation: Any) -> Any:
    """Parse `value` as a record type `R`, or as a nesting of `R | None`, `list[R]` and `dict[str, R]`."""
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    if origin is None:
        return annotation.from_dict(value)
    if NoneType in type_arguments:
        return None if value is None else _parse_value(value, type_arguments[0])
    _check_container_type(value, origin)
    if origin is list:
        return [_parse_value(item, type_arguments[0]) for item in value]
    return {key: _parse_value(item, type_arguments[1]) for key, item in value.items()}


def _serialize_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_serialize_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _serialize_value(item) for key, item in value.items()}
    return None if value is None else value.to_dict()
