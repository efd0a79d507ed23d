"""The `goal` setting, at the top level of a config or in an attack entry."""

from typing import Any

from sweep.config.grid import parse_axis
from sweep.validation import create_unknown_name_error, parse_integer

NAMED_GOALS = ("untargeted", "random", "all", "least_likely", "given")
_MAX_CLASS_INDEX = 10**9


def parse_goals(value: Any) -> list[str]:
    """Return the distinct goals in `value`, each a named goal or a class index as a string. None gives no goals.

    Raises:
        InputError: A goal is invalid, or `value` is an empty list.
    """
    if value is None:
        return []
    goals = [_parse_goal(element) for element in parse_axis("goal", value)]
    return list(dict.fromkeys(goals))


def _parse_goal(value: Any) -> str:
    if isinstance(value, str) and not value.isdecimal():
        if value not in NAMED_GOALS:
            raise create_unknown_name_error("goal", value, [*NAMED_GOALS, "or a class index"])
        return value
    return str(parse_integer("the class index in goal", value, minimum=0, maximum=_MAX_CLASS_INDEX))
