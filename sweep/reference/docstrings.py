"""Parsing of Google-style docstrings, and their conversion to Markdown."""

import re
import textwrap

# A section is a header line, followed by indented and empty lines.
_SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?|\n)+)", re.MULTILINE)
_PROSE_SECTIONS = ("Returns", "Yields")
# Markdown interprets nothing in an indented code block or in a code span.
_CODE_OR_MARKUP_PATTERN = re.compile(r"(^ {4}.*|`[^`]*`)|([*<])", re.MULTILINE)


def parse_documented_parameters(docstring: str) -> set[str]:
    """Return the parameter names in the `Args` section of a dedented `docstring`, without leading asterisks."""
    section = dict(_SECTION_PATTERN.findall(docstring)).get("Args", "")
    return {name.strip("* ") for names, _ in _parse_entries(section) for name in names.split(",")}


def format_docstring(docstring: str) -> str:
    """Return a dedented `docstring` as Markdown, with its sections as lists."""
    # `split` alternates between the text outside sections and the two groups of each section.
    introduction, *parts = _SECTION_PATTERN.split(docstring)
    blocks = [_escape_markup(introduction)]
    for title, body, following_text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        blocks += [_format_section(title, body), _escape_markup(following_text)]
    return "\n\n".join(block.strip("\n") for block in blocks if block.strip())


def _format_section(title: str, body: str) -> str:
    if title in _PROSE_SECTIONS:
        return f"**{title}:** {_escape_markup(' '.join(body.split()))}"
    items = [f"- `{names}`: {_escape_markup(description)}" for names, description in _parse_entries(body)]
    return "\n".join([f"**{title}:**", "", *items])


def _parse_entries(body: str) -> list[tuple[str, str]]:
    """Return the name and the description of each entry, with its continuation lines joined."""
    entries = []
    for entry in re.findall(r"^\S.*(?:\n .*)*", textwrap.dedent(body), re.MULTILINE):
        names, _, description = entry.partition(":")
        entries.append((names, " ".join(description.split())))
    return entries


def _escape_markup(text: str) -> str:
    return _CODE_OR_MARKUP_PATTERN.sub(lambda match: match[1] or f"\\{match[2]}", text)
