"""In-process invocation of the command-line interface."""

from typer.testing import CliRunner

from sweep.cli import main


def invoke_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
