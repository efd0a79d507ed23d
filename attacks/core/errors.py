"""The error type for invalid user input."""


class InputError(ValueError):
    """Invalid user input. The message names the parameter, the value received and a valid alternative."""
