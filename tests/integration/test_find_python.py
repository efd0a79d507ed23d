"""The script with which `make` finds or downloads the required Python. Shell scripts replace the installers."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT_PATH = Path(__file__).parents[2] / ".ci" / "find-python"
REQUIRED_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
RUN_PYTHON = f'exec "{sys.executable}" "$@"'


@pytest.fixture
def find_python(tmp_path):
    """Return a function that runs the script with only the given programs, and an incompatible python3, on PATH."""
    (tmp_path / ".python-version").write_text(f"{REQUIRED_VERSION}\n")
    (tmp_path / "bin").mkdir()
    for name in ("cat", "mkdir", "cp"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))

    def run_script(programs):
        for name, body in ({"python3": "exit 1", "downloaded": RUN_PYTHON} | programs).items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        environment = {"PATH": str(tmp_path / "bin")}
        return subprocess.run(["/bin/sh", SCRIPT_PATH], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run_script


@pytest.mark.parametrize(
    "programs",
    [
        {"python3": RUN_PYTHON},
        {f"python{REQUIRED_VERSION}": RUN_PYTHON},
        {"uv": '[ "$2" = install ] && mkdir -p "$6/cpython/bin" && cp bin/downloaded "$6/cpython/bin/python3"'},
        {"uv": "exit 1", "conda": 'mkdir -p "$5/bin" && cp bin/downloaded "$5/bin/python3"'},
    ],
    ids=["default", "versioned", "uv", "conda"],
)
def test_interpreter_is_found_or_downloaded(find_python, programs):
    process = find_python(programs)
    assert (process.returncode, process.stdout.strip()) == (0, sys.executable)


def test_other_version_is_rejected_with_one_line_of_instructions(find_python, tmp_path):
    (tmp_path / ".python-version").write_text("3.99\n")
    process = find_python({"python3": f'[ "$1" = -c ] && {RUN_PYTHON}'})
    assert (process.returncode, process.stdout) == (1, "")
    (message,) = process.stderr.splitlines()
    assert "Python 3.99" in message
    assert "python.org" in message
