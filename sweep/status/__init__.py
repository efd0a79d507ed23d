"""The progress of a running or finished sweep. It only reads, takes no lock, and imports neither torch nor Ray."""
