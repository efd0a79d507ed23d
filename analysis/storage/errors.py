"""Exceptions of the `analysis` package."""


class ResultsError(ValueError):
    """Stored results cannot be read, or an argument does not apply to them."""


class DamagedPartError(ResultsError):
    """The content of a Parquet file differs from what was written."""
