"""The code that runs inside a trial, and the messages that it exchanges with the driver."""
