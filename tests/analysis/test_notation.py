"""The notation of budgets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.notation import format_number, is_same_number, parse_number


@pytest.mark.parametrize(
    ("value", "expected_text"),
    [
        (16 / 255, "16/255"),
        (16 / 255 * 0.1, "1.6/255"),
        (51 / 255, "0.2"),
        (0.031, "0.031"),
        (0.0627451, "0.0627451"),
        (0.0, "0"),
        (1.0, "1"),
        (1e-5, "1e-05"),
    ],
)
def test_number_has_its_shortest_exact_notation(value, expected_text):
    assert format_number(value) == expected_text


@given(st.floats(0, 1000, allow_subnormal=False) | st.integers(0, 2550).map(lambda tenths: tenths / 2550))
def test_label_matches_its_number_as_a_filter(value):
    assert is_same_number(parse_number(format_number(value)), value)


@pytest.mark.parametrize("text", ["timm/resnet18", "1/0", "1/2/3", ""])
def test_other_text_is_not_a_number(text):
    assert parse_number(text) is None
