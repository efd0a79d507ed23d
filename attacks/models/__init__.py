"""Adapting, validating and calling a model."""
