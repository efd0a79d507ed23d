"""Parsing of YAML files and overrides into validated settings."""
