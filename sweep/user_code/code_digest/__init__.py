"""Identifying a model or attack by the user code and attribute values that it runs."""
