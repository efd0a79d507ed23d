"""The driver side of a run: executors, retries, and writing the results that tasks send."""
