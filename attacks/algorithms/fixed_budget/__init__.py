"""Attacks that maximize a loss subject to a perturbation budget."""
