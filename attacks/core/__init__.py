"""Errors, settings, per-row state, losses, optimizers and random numbers. Nothing here calls a model."""
