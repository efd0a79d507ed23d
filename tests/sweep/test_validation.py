"""The base class of settings: number conversion, strict types and error messages."""

import math
import pickle
from typing import Literal

import numpy as np
import pydantic
import pytest

from attacks import PGD, InputError
from sweep.validation import (
    FieldSummary,
    SettingsModel,
    add_error_context,
    define_field,
    list_fields,
    parse_number,
    parse_settings,
)


class ExampleSettings(SettingsModel):
    name: str = define_field(description="A name")
    count: int = define_field(1, description="A count", at_least=1)
    rate: float = define_field(0.5, description="A rate", at_least=0, at_most=1, hint=". Try {value:g}/255")
    scale: float | list[float] | None = define_field(None, description="A scale", above=0)
    size: int | list[int] = define_field(1, description="A size", expected="a side length")
    channels: Literal[1, 3] = define_field(3, description="A channel count")
    is_enabled: bool = define_field(False, description="A flag")

    @pydantic.model_validator(mode="after")
    def _validate_combination(self):
        if self.is_enabled and self.count == 1:
            raise InputError("is_enabled requires a count above 1")
        return self


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("count", 1e3, 1000),
        ("count", "1e3", 1000),
        ("count", np.int64(2), 2),
        ("rate", 1, 1.0),
        ("rate", "8/255", 8 / 255),
        ("rate", -0.0, 0.0),
        ("scale", [1, "1/2"], [1.0, 0.5]),
        ("name", "1e3", "1e3"),
        ("channels", 3.0, 3.0),
    ],
)
def test_value_is_stored_in_the_form_that_digests_depend_on(key, value, expected):
    settings = parse_settings(ExampleSettings, {"name": "a", key: value})
    assert repr(getattr(settings, key)) == repr(expected)


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"count": 2.5}, "count must be an integer, got 2.5"),
        ({"count": True}, "count must be an integer, got True"),
        ({"count": 0}, "count must be at least 1, got 0"),
        pytest.param(
            {"count": 10**400}, f"count must be within the range of a 64-bit float, got {10**400}", id="float_overflow"
        ),
        ({"rate": "1/0"}, "rate must be a finite number, got '1/0'"),
        ({"rate": math.nan}, "rate must be a finite number, got nan"),
        ({"rate": 8}, "rate must be at most 1, got 8. Try 8/255"),
        ({"rate": -1}, "rate must be at least 0, got -1"),
        ({"scale": 0}, "scale must be above 0, got 0"),
        ({"scale": [True]}, "scale must be a finite number or a list of finite numbers or null, got [True]"),
        ({"size": [1.0, 2]}, "size must be a side length, got [1.0, 2]"),
        ({"channels": 2}, "channels must be 1 or 3, got 2"),
        ({"name": 5}, "name must be a string, got 5"),
        ({"is_enabled": 1}, "is_enabled must be true or false, got 1"),
        ({"is_enabled": True}, "is_enabled requires a count above 1"),
    ],
)
def test_error_names_the_key_the_value_and_the_requirement(values, expected_message):
    with pytest.raises(InputError) as error:
        parse_settings(ExampleSettings, {"name": "a"} | values)
    assert str(error.value) == expected_message


def test_missing_key_is_reported_before_an_invalid_value():
    with pytest.raises(InputError, match="name is required"):
        ExampleSettings(count=0)


def test_misspelled_key_is_reported_before_the_missing_key():
    with pytest.raises(InputError, match=r"unknown key 'nmae'\. Did you mean 'name'"):
        ExampleSettings(nmae="a")


def test_section_must_be_a_mapping():
    with pytest.raises(InputError, match=r"expected a mapping.*got \[1\]"):
        parse_settings(ExampleSettings, [1])


def test_explicit_default_does_not_affect_equality_or_hash():
    assert len({ExampleSettings(name="a"), ExampleSettings(name="a", rate="1/2")}) == 1


def test_settings_can_be_pickled():
    settings = ExampleSettings(name="a", scale=[1, 2])
    assert pickle.loads(pickle.dumps(settings)) == settings


def test_copy_is_validated():
    with pytest.raises(InputError, match="count must be at least 1"):
        ExampleSettings(name="a").copy_with(count=0)


def test_dict_is_in_declaration_order():
    assert list(ExampleSettings(rate=1, name="a").to_dict())[:3] == ["name", "count", "rate"]


@pytest.mark.parametrize(("allowed_types", "expected"), [((int, str), "1/2"), ((float, str, object), 0.5)])
def test_string_is_parsed_only_if_the_setting_is_not_declared_as_a_string(allowed_types, expected):
    assert parse_number("1/2", allowed_types) == expected


def test_nested_error_contexts_are_listed_from_the_outermost():
    with (
        pytest.raises(InputError, match=r"^models: train: invalid$"),
        add_error_context("models"),
        add_error_context("train"),
    ):
        raise InputError("invalid")


def test_fields_of_a_settings_model_are_listed():
    assert list_fields(ExampleSettings)[:2] == [
        FieldSummary(name="name", is_required=True, default=None, description="A name"),
        FieldSummary(name="count", is_required=False, default=1, description="A count"),
    ]


def test_fields_of_an_attack_are_listed():
    assert {field.name: field.default for field in list_fields(PGD)}["steps"] == PGD().steps
