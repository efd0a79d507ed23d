"""Validate a sweep, compare it with the stored rows, and divide the missing rows into tasks. Nothing here writes."""
