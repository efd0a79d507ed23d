"""Attacks that minimize the perturbation subject to a margin, and the parts that they share."""
