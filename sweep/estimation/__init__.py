"""Estimate the model passes, time and disk space of a plan, from a short calibration on this machine."""
