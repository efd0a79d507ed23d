"""Terminal output: log messages, progress bars and the summary of a run."""
