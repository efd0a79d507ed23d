"""A user's module that has the name of one of advsweep's packages."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("file_name", "shadowing_name"),
    [("attacks.py", "attacks.py"), ("analysis/__init__.py", "analysis"), ("clusters/data.csv", None)],
)
def test_import_names_the_shadowing_module(tmp_path, file_name, shadowing_name):
    (tmp_path / file_name).parent.mkdir(exist_ok=True)
    (tmp_path / file_name).write_text("raise SystemExit('executed')")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", "import sweep"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    if shadowing_name is None:
        assert process.returncode == 0, process.stderr
    else:
        assert f"{tmp_path / shadowing_name} shadows" in process.stderr
        assert f"my_{shadowing_name}" in process.stderr
