"""Ranges and distributions as values of settings.

The arithmetic is rational or decimal, and each value is converted to a float once. A value therefore equals the same
number written as a literal, and is the same on every platform.
"""

import math
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from typing import Any, get_origin

from attacks.core.errors import InputError
from sweep.identity import compute_digest
from sweep.validation import parse_integer, parse_number, validate_mapping

MAX_VALUE_COUNT = 100_000
# By the key that holds the bounds, the key that may accompany it.
_RANGE_OPTIONS = {"range": "step", "linspace": "count", "logspace": "count"}
_DISTRIBUTION_OPTIONS = {"uniform": "step", "loguniform": "step"}
_KINDS = (*_RANGE_OPTIONS, *_DISTRIBUTION_OPTIONS, "choice", "grid_search")
_SIGNIFICANT_DIGIT_COUNT = 6
_DECIMAL_CONTEXT = Context(prec=50)
_MAX_RECOVERED_DENOMINATOR = 10**6

Number = int | float


def is_search_space(value: Any, allowed_types: Collection[Any] = (object,)) -> bool:
    """Return whether `value`, for a setting that accepts `allowed_types`, is meant as a range or a distribution."""
    if not (isinstance(value, Mapping) and any(kind in value for kind in _KINDS)):
        return False
    if any(dict in (allowed_type, get_origin(allowed_type)) for allowed_type in allowed_types):
        return False
    # A parameter of a user's function accepts any object, so a mapping of another form is an ordinary argument.
    kind = _get_kind(value)
    valid_keys = {kind, (_RANGE_OPTIONS | _DISTRIBUTION_OPTIONS).get(kind)}
    return object not in allowed_types or (isinstance(value[kind], list) and value.keys() <= valid_keys)


def is_distribution(value: Any, allowed_types: Collection[Any]) -> bool:
    """Return whether `value`, for a setting that accepts `allowed_types`, is meant as a distribution."""
    return is_search_space(value, allowed_types) and _get_kind(value) in (*_DISTRIBUTION_OPTIONS, "choice")


def expand_ranges(value: Any, allowed_types: Collection[Any]) -> Any:
    """Replace a range by the list of its values. The ranges in a list are spliced into it.

    Args:
        value: The value of a setting. Anything but a range or a list is returned unchanged.
        allowed_types: The types that the setting accepts.

    Raises:
        InputError: A range is invalid, or `value` is or contains a distribution.
    """
    if is_search_space(value, allowed_types):
        return _expand_range(value, allowed_types)
    if not isinstance(value, list):
        return value
    values = []
    for element in value:
        values += _expand_range(element, allowed_types) if is_search_space(element, allowed_types) else [element]
    return values


@dataclass(frozen=True)
class Sampler:
    """Draws the values of settings. Sample `i` depends only on `seed`, `i`, and the setting's name and distribution.

    Attributes:
        sample_count: The number of values per setting (config key `num_samples`), or None if it is not set.
        seed: The config key `sample_seed`.
    """

    sample_count: int | None
    seed: int

    def draw_values(self, name: str, distribution: Mapping[str, Any], allowed_types: Collection[Any]) -> list[Any]:
        """Return `sample_count` values from `distribution` for the setting `name`, which accepts `allowed_types`.

        Raises:
            InputError: `distribution` is invalid, or `sample_count` is None.
        """
        if self.sample_count is None:
            raise InputError("a sampled setting requires the top-level key num_samples, as in num_samples=20")
        digests = [compute_digest(self.seed, name, sample_index) for sample_index in range(self.sample_count)]
        quantiles = [Fraction(int(digest, 16), 16 ** len(digest)) for digest in digests]
        kind = _get_kind(distribution)
        if kind == "choice":
            choices = _parse_choices(distribution, kind)
            return [choices[math.floor(quantile * len(choices))] for quantile in quantiles]

        validate_mapping(distribution, [kind, _DISTRIBUTION_OPTIONS[kind]])
        lower, upper = _parse_bounds(distribution, kind)
        if lower >= upper:
            raise InputError(f"{kind} must have a lower bound below its upper bound, got {distribution[kind]}")
        step = None
        if "step" in distribution or _requires_integer(allowed_types):
            step = _parse_step(distribution, lower, upper)
        if step and _requires_integer(allowed_types) and (lower.denominator, step.denominator) != (1, 1):
            raise InputError(f"the lower bound and the step of an integer setting must be integers, got {distribution}")
        values = [_compute_quantile(kind, lower, upper, step, quantile) for quantile in quantiles]
        return _convert_values(values, distribution, allowed_types) if step else list(map(float, values))


def convert_tune_domain(value: Any) -> Any:
    """Return the mapping for a search space object of Ray Tune, such as `tune.uniform(0, 1)`, or else `value`.

    Raises:
        InputError: The object has no equivalent mapping.
    """
    # An instance can exist only if the caller has imported the module.
    tune = sys.modules.get("ray.tune.search.sample")
    if tune is None or not isinstance(value, tune.Domain):
        return value
    if isinstance(value, tune.Categorical):
        return {"choice": value.categories}
    sampler = value.get_sampler()
    if isinstance(value, tune.Float) and isinstance(sampler, tune.Quantized):
        if isinstance(sampler.sampler, tune.Uniform):
            return {"uniform": [value.lower, value.upper], "step": sampler.q}
    elif isinstance(value, tune.Float | tune.Integer) and isinstance(sampler, tune.Uniform | tune.LogUniform):
        kind = "uniform" if isinstance(sampler, tune.Uniform) else "loguniform"
        if isinstance(value, tune.Float):
            return {kind: [value.lower, value.upper]}
        # Tune excludes the upper bound of integers.
        return {kind: [value.lower, value.upper - 1], "step": 1}
    raise InputError(
        "the supported search spaces of Ray Tune are uniform, loguniform, quniform, randint, lograndint, choice and"
        f" grid_search, got a {type(value).__name__} with a {type(sampler).__name__.lstrip('_')} sampler"
    )


def _get_kind(space: Mapping[str, Any]) -> str:
    return next(kind for kind in _KINDS if kind in space)


def _requires_integer(allowed_types: Collection[Any]) -> bool:
    return int in allowed_types and float not in allowed_types


def _expand_range(space: Mapping[str, Any], allowed_types: Collection[Any]) -> list[Any]:
    kind = _get_kind(space)
    if kind == "grid_search":
        return _parse_choices(space, kind)
    if kind not in _RANGE_OPTIONS:
        raise InputError(
            f"{kind} must be the whole value of an attack's setting; here, use {', '.join(_RANGE_OPTIONS)}"
        )
    validate_mapping(space, [kind, _RANGE_OPTIONS[kind]])
    start, stop = _parse_bounds(space, kind)
    if kind == "range":
        step = _parse_step(space, start, stop)
        count = math.floor(abs(stop - start) / step) + 1
        if count > MAX_VALUE_COUNT:
            raise InputError(f"{space} has more than {MAX_VALUE_COUNT:,} values")
        signed_step = step if stop >= start else -step
        return _convert_values([start + index * signed_step for index in range(count)], space, allowed_types)

    if "count" not in space:
        raise InputError(f"{kind} requires count, the number of values")
    count = parse_integer("count", space["count"], minimum=2, maximum=MAX_VALUE_COUNT)
    fractions = [Fraction(index, count - 1) for index in range(count)]
    if kind == "linspace":
        values = [start + (stop - start) * fraction for fraction in fractions]
    else:
        values = [_compute_logspace_value(start, stop, fraction) for fraction in fractions]
    if _requires_integer(allowed_types) and start.denominator == stop.denominator == 1:
        values = list(dict.fromkeys(Fraction(round(value)) for value in values))
    return _convert_values(values, space, allowed_types)


def _convert_values(values: list[Fraction], space: Mapping[str, Any], allowed_types: Collection[Any]) -> list[Number]:
    """Return integral `values` as integers, if the setting requires that or the bounds of `space` are integers."""
    has_integer_bounds = all(isinstance(bound, int) for bound in space[_get_kind(space)])
    prefers_integers = has_integer_bounds or _requires_integer(allowed_types)
    return [int(value) if prefers_integers and value.is_integer() else float(value) for value in values]


def _parse_choices(space: Mapping[str, Any], kind: str) -> list[Any]:
    choices = validate_mapping(space, [kind])[kind]
    if not (isinstance(choices, list) and choices):
        raise InputError(f"{kind} must be a list of one or more values, got {choices!r}")
    return choices


def _parse_bounds(space: Mapping[str, Any], kind: str) -> tuple[Fraction, Fraction]:
    bounds = space[kind]
    if not (isinstance(bounds, list) and len(bounds) == 2):
        raise InputError(f"{kind} must be a list of two numbers, got {bounds!r}")
    first, second = (_parse_fraction(kind, bound) for bound in bounds)
    if kind.startswith("log") and min(first, second) <= 0:
        raise InputError(f"the bounds of {kind} must be above 0, got {bounds}")
    return first, second


def _parse_step(space: Mapping[str, Any], start: Fraction, stop: Fraction) -> Fraction:
    step = _parse_fraction("step", space.get("step", 1))
    if step <= 0:
        raise InputError(f"step must be above 0, got {space['step']!r}")
    if step > abs(stop - start) > 0:
        raise InputError(f"step must not exceed the distance between the bounds, got {space}; the default step is 1")
    return step


def _parse_fraction(name: str, value: Any) -> Fraction:
    """Return the rational number that `value` stands for, even if it is the float that Python computes for 8 / 255."""
    number = parse_number(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) <= sys.float_info.max:
        raise InputError(f"{name} must contain only finite numbers, got {value!r}")
    if isinstance(value, str):
        numerator, _, denominator = value.partition("/")
        return Fraction(repr(float(numerator))) / Fraction(repr(float(denominator or 1))) if number else Fraction(0)
    decimal_fraction = Fraction(repr(number))
    simple_fraction = decimal_fraction.limit_denominator(_MAX_RECOVERED_DENOMINATOR)
    return simple_fraction if float(simple_fraction) == number else decimal_fraction


def _convert_to_decimal(value: Fraction) -> Decimal:
    return _DECIMAL_CONTEXT.divide(value.numerator, value.denominator)


def _interpolate_geometrically(start: Fraction, stop: Fraction, fraction: Fraction) -> Fraction:
    with localcontext(_DECIMAL_CONTEXT):
        return start * Fraction(_convert_to_decimal(stop / start) ** _convert_to_decimal(fraction))


def _compute_logspace_value(start: Fraction, stop: Fraction, fraction: Fraction) -> Fraction:
    """Return the exact value if it is rational, as for 4/255 between 1/255 and 16/255, and otherwise a rounded one."""
    value = _interpolate_geometrically(start, stop, fraction)
    # The root of a reduced fraction is rational only if those of its numerator and denominator are integers.
    ratio = stop / start
    powers = [_interpolate_geometrically(Fraction(1), Fraction(term), fraction) for term in ratio.as_integer_ratio()]
    if all(abs(power - round(power)) < power / 10**40 for power in powers):
        return start * Fraction(round(powers[0]), round(powers[1]))
    return _round_value(value, min(value, abs(stop - start)))


def _round_value(value: Fraction, scale: Fraction) -> Fraction:
    """Round `value` at the last significant digit of `scale`, so that it can be printed and typed in a filter."""
    return round(value, _SIGNIFICANT_DIGIT_COUNT - 1 - _convert_to_decimal(scale).adjusted())


def _compute_quantile(
    kind: str, lower: Fraction, upper: Fraction, step: Fraction | None, quantile: Fraction
) -> Fraction:
    """Return the value below which the fraction `quantile`, in [0, 1), of the distribution lies."""
    # Each multiple of `step` receives the interval up to the next one.
    end = lower + ((upper - lower) // step + 1) * step if step else upper
    if kind == "uniform":
        value = lower + (end - lower) * quantile
        scale = upper - lower
    else:
        value = _interpolate_geometrically(lower, end, quantile)
        scale = min(value, upper - lower)
    if step:
        return lower + (value - lower) // step * step
    return min(max(_round_value(value, scale), lower), upper)
