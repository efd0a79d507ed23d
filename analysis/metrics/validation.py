"""Validation of the arguments that several metrics share."""

from analysis.results.rates import OUTCOMES
from analysis.storage.errors import ResultsError
from analysis.storage.schema import DISTANCE_COLUMNS


def check_outcome(outcome: str) -> None:
    """Raise ResultsError unless `outcome` is one of `OUTCOMES`."""
    _check_choice("outcome", outcome, OUTCOMES)


def check_norm(norm: str) -> None:
    """Raise ResultsError unless `norm` is one of `DISTANCE_COLUMNS`."""
    _check_choice("norm", norm, DISTANCE_COLUMNS)


def _check_choice(parameter_name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ResultsError(f"{parameter_name} must be one of {', '.join(choices)}, got {value!r}")
