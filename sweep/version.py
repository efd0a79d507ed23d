"""The package version. It is a separate module so that lower layers need not import the package's public API."""

__version__ = "0.1.0"
