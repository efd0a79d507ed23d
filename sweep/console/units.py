"""Format counts, durations and sizes for messages."""

_DURATION_UNITS = (("days", 86400), ("h", 3600), ("min", 60))
_SIZE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_approximation(value: float) -> str:
    """Return `value` with two significant digits, or as an integer from 10 upwards."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.2g}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which it has at least two, such as `90 s` or `3.5 h`."""
    for unit, unit_seconds in _DURATION_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{format_approximation(seconds / unit_seconds)} {unit}"
    return f"{format_approximation(seconds)} s"


def format_size(byte_count: float) -> str:
    """Return `byte_count` in decimal units, such as `1.5 GB`."""
    unit, unit_bytes = next((entry for entry in _SIZE_UNITS if byte_count >= entry[1]), ("kB", 1e3))
    return f"{format_approximation(byte_count / unit_bytes)} {unit}"
