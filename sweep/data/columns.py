"""Lookup of the file, label and target columns under their common names."""

from collections.abc import Collection

from attacks.core.errors import InputError

_TARGET_PREFIXES = ("target", "targeted", "advtarget", "attacktarget", "tgt")
_TARGET_SUFFIXES = ("", "s", "label", "labels", "class", "classes", "id", "idx", "index", "classid", "y")
_TARGET_ALIASES = (
    *(prefix + suffix for prefix in _TARGET_PREFIXES for suffix in _TARGET_SUFFIXES),
    *("ytarget", "labeltarget", "advlabel", "advclass", "adversariallabel", "attacklabel", "attackclass", "goal"),
)


def find_column(
    standard_name: str, aliases: Collection[str], column_names: Collection[str], file_name: object
) -> str | None:
    """Return the column whose name matches one of `aliases`, ignoring case and punctuation, or None.

    Args:
        standard_name: The name that takes precedence if several columns match.
        aliases: The accepted names, in lower case and without punctuation.
        column_names: The columns of the file.
        file_name: Identifies the file in error messages.

    Raises:
        InputError: The match is ambiguous.
    """
    alias_matches = [name for name in column_names if "".join(filter(str.isalnum, name)).lower() in aliases]
    exact_matches = [name for name in alias_matches if name.strip().lower() == standard_name]
    matches = exact_matches or alias_matches
    if len(matches) > 1:
        raise InputError(
            f"{file_name} has several {standard_name} columns, {' and '.join(alias_matches)};"
            f" name exactly one of them `{standard_name}`"
        )
    return matches[0] if matches else None


def find_target_column(column_names: Collection[str], file_name: object) -> str | None:
    """Return the column of attack targets among `column_names`, or None.

    Raises:
        InputError: The match is ambiguous, or an unrecognized name contains "target". Ignoring such a column would
            silently make the sweep untargeted. The message names `file_name`.
    """
    if target_column := find_column("target", _TARGET_ALIASES, column_names, file_name):
        return target_column
    for name in column_names:
        if "target" in name.lower():
            raise InputError(
                f"{file_name} has the column {name!r}. Rename it to `target` if it contains the target classes, and"
                " otherwise to a name without that word"
            )
    return None
