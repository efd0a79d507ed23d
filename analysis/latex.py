"""LaTeX tables that need only the `booktabs` package, and compile with every engine."""

import re
import unicodedata
from collections.abc import Sequence

_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    # The group prevents the ligatures !` and ?`.
    "`": "{}`",
}
# The combining accents that pdfLaTeX can place on a Latin-1 letter in its default font encoding.
_SUPPORTED_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u0327"
_LAST_LATIN_1_CHARACTER = "\xff"
# Less than the mean width of a character, so that the notes do not widen the table.
_EM_PER_CHARACTER = 0.4
_MIN_NOTE_WIDTH_EM = 16


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text`."""
    # Two hyphens would form a dash.
    escaped_text = re.sub(r"-(?=-)", "-{}", "".join(map(_escape_character, text)))
    # At the start of a row, LaTeX would parse these characters as an argument of the preceding line break.
    return "{}" + escaped_text if escaped_text.lstrip().startswith(("[", "*", "(")) else escaped_text


def format_tabular(rows: Sequence[Sequence[str]], alignments: str, notes: Sequence[str], character_count: int) -> str:
    """Return a `tabular` environment. All strings must be LaTeX already.

    Args:
        rows: The header, followed by the body.
        alignments: `l` or `r` for each column.
        notes: Sentences to print below the table, inside the environment.
        character_count: The width of the table in characters, which sets the width of the notes.
    """
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    if notes:
        width_em = max(_MIN_NOTE_WIDTH_EM, round(_EM_PER_CHARACTER * character_count + len(alignments) - 1))
        text = " ".join(notes)
        lines.append(rf"\multicolumn{{{len(alignments)}}}{{p{{{width_em}em}}}}{{\footnotesize\raggedright {text}}}")
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"


def _escape_character(character: str) -> str:
    if character.isspace() or unicodedata.category(character) == "Cc":
        return " "
    if character.isascii():
        return _REPLACEMENTS.get(character, character)
    if character <= _LAST_LATIN_1_CHARACTER and unicodedata.normalize("NFD", character)[-1] in _SUPPORTED_ACCENTS:
        return character
    # Only XeLaTeX and LuaLaTeX define \Umathchar. pdfLaTeX would stop at a character that it has no font for.
    return rf"{{\ifdefined\Umathchar {character}\else [U+{ord(character):04X}]\fi}}"
