"""mypy checks the field names of a solver state."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
# Field names are checked without the types of torch, whose analysis would dominate the run time.
MYPY_CONFIG = """
[mypy]
follow_imports = silent

[mypy-torch.*,numpy.*]
follow_imports = skip
follow_imports_for_stubs = True
"""
SOURCE_TEMPLATE = """\
from dataclasses import replace

from attacks.algorithms.minimum_norm.minnorm import MinNormState


def update_state(state: MinNormState) -> MinNormState:
    value = state.{field_name}
    return replace(state, {field_name}=value)
"""


@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="requires mypy")
def test_mypy_rejects_only_the_misspelled_state_field(tmp_path):
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    (tmp_path / "correct.py").write_text(SOURCE_TEMPLATE.format(field_name="penalty_weight"))
    (tmp_path / "misspelled.py").write_text(SOURCE_TEMPLATE.format(field_name="penalty_wieght"))

    command = [sys.executable, "-m", "mypy", "--no-error-summary", "correct.py", "misspelled.py"]
    environment = os.environ | {"MYPYPATH": str(REPOSITORY_ROOT)}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    errors = [line for line in process.stdout.splitlines() if ": error: " in line]
    assert len(errors) == 2, process.stdout + process.stderr
    attribute_error, keyword_error = errors
    assert attribute_error.startswith('misspelled.py:7: error: "MinNormState" has no attribute "penalty_wieght"')
    assert keyword_error.startswith('misspelled.py:8: error: Unexpected keyword argument "penalty_wieght"')
