"""A serialized function runs in a process that has no access to its source files."""

import pickle
import subprocess
import sys

from sweep.user_code.importer import import_user_object
from sweep.user_code.serialization import serialize_object

REQUIRED_FILES = {
    "network.py": "def build_model():\n    from blocks.inner import get_value\n    return get_value()",
    "blocks/inner.py": "import importlib\ndef get_value():\n    return importlib.import_module('constants').VALUE",
    "constants.py": "VALUE = 42",
}
WORKER_SOURCE = """
import pickle, sys
from sweep.user_code.serialization import deserialize_object

function = deserialize_object(pickle.load(sys.stdin.buffer))
print(function())
"""


def test_only_required_source_files_are_transferred_to_a_worker(tmp_path):
    source_directory = tmp_path / "source"
    for name, source in (REQUIRED_FILES | {"unrelated.py": ""}).items():
        (source_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / name).write_text(source)
    with import_user_object("network.py:build_model", source_directory) as factory:
        serialized_factory = serialize_object(factory)
    assert set(serialized_factory.source_archives[0].file_contents) == REQUIRED_FILES.keys()

    source_directory.rename(tmp_path / "moved")
    command = [sys.executable, "-c", WORKER_SOURCE]
    process = subprocess.run(command, input=pickle.dumps(serialized_factory), cwd=tmp_path, capture_output=True)
    assert process.stdout.strip() == b"42", process.stderr
