"""Parsing and Markdown conversion of Google-style docstrings."""

from sweep.reference.docstrings import format_docstring, parse_documented_parameters

DOCSTRING = """Return the scaled images.

Args:
    images: The input,
        default: none.
    mean, std: The normalization.
    **filters: Passed on.

Returns:
    result: A tensor
    of floats."""


def test_parameters_are_read_from_the_args_section_only():
    assert parse_documented_parameters(DOCSTRING) == {"images", "mean", "std", "filters"}


def test_docstring_without_args_section_documents_no_parameters():
    assert parse_documented_parameters("Return `images`, scaled.") == set()


def test_sections_are_converted_to_markdown():
    assert format_docstring(DOCSTRING).split("\n\n") == [
        "Return the scaled images.",
        "**Args:**",
        "- `images`: The input, default: none.\n- `mean, std`: The normalization.\n- `**filters`: Passed on.",
        "**Returns:** result: A tensor of floats.",
    ]


def test_markup_is_escaped_outside_code_only():
    assert format_docstring("a * b and `a * b`:\n\n    a * b") == "a \\* b and `a * b`:\n\n    a * b"
