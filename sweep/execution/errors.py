"""The exceptions of this package."""


class IncompleteError(RuntimeError):
    """Some planned tasks failed on every attempt. The results of the other tasks are stored."""
