"""Statistics that are computed from `Results` and returned as pandas frames."""
