"""The attacks. Each file holds the settings, the state and the update of one algorithm."""
