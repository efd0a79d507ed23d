"""Loading, validating and identifying models."""
