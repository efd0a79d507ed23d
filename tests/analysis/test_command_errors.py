"""Errors of the commands that read an output directory."""

import json

import pytest

from tests.analysis.commands import invoke_command

pytestmark = pytest.mark.parametrize("command", ["report", "export"])


def invoke_on_output(command, output_directory):
    destination_arguments = [output_directory / "export"] if command == "export" else []
    return invoke_command(command, output_directory, *destination_arguments)


def test_missing_directory_is_reported(command, tmp_path):
    result = invoke_on_output(command, tmp_path / "missing")
    assert result.exit_code == 2
    assert "no such directory" in result.stderr


def test_newer_format_version_is_reported(command, tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    assert "upgrade" in invoke_on_output(command, tmp_path).stderr
