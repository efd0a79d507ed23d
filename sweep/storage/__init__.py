"""Locking, indexing, writing and repairing an output directory. Only the driver uses this package."""
