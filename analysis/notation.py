"""The notation of numbers in labels and filters. A budget on 8-bit pixels is written as a fraction, such as 16/255."""

import math

MAX_PIXEL_LEVEL = 255
# Numbers that agree in this fraction of their size are equal. Labels have 10 significant digits.
RELATIVE_TOLERANCE = 1e-9


def format_number(value: float, significant_digits: int = 10) -> str:
    """Return `value` as a short decimal if it is one, else as `N/255` if that is exact, else as a rounded decimal."""
    is_fraction = 0 < value < 1 and not _has_short_decimal(value) and _has_short_decimal(value * MAX_PIXEL_LEVEL)
    return f"{value * MAX_PIXEL_LEVEL:.4g}/{MAX_PIXEL_LEVEL}" if is_fraction else f"{value:.{significant_digits}g}"


def format_budget(norm: str, budget: float) -> str:
    """Return a label such as `Linf 8/255`."""
    return f"{norm.capitalize()} {format_number(budget, 6)}"


def parse_number(text: str) -> float | None:
    """Return the value of a decimal, or of a quotient of two such as `1.6/255`, or None if `text` is neither."""
    numerator, separator, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator) if separator else float(numerator)
    except (ValueError, ZeroDivisionError):
        return None


def is_same_number(first: float, second: float) -> bool:
    """Compare two integers exactly, and other numbers up to the rounding of a label."""
    if first % 1 == 0 and second % 1 == 0:
        return first == second
    return math.isclose(first, second, rel_tol=RELATIVE_TOLERANCE)


def _has_short_decimal(value: float) -> bool:
    return math.isclose(value, float(f"{value:.4g}"), rel_tol=RELATIVE_TOLERANCE / 10)
