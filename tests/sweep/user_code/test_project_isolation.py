"""An import inside a function resolves to the module of that function's project."""

import builtins
import pickle
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from sweep.user_code.importer import import_user_object, unload_user_modules_on_exit
from sweep.user_code.serialization import deserialize_object, serialize_object

# For each layout: the file of the function, its import statement, and the file that defines NAME.
LAYOUTS = {
    "module": ("entry.py", "from constants import NAME", "constants.py"),
    "by_name": ("entry.py", "import importlib; NAME = importlib.import_module('constants').NAME", "constants.py"),
    "bound_function": ("entry.py", "NAME = import_module('constants').NAME", "constants.py"),
    "transitive": ("entry.py", "from indirect import NAME", "constants.py"),
    "relative": ("package/entry.py", "from .constants import NAME", "package/constants.py"),
    "namespace_package": ("entry.py", "from namespace.constants import NAME", "namespace/constants.py"),
}
parametrize_layouts = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(autouse=True)
def restore_import_state(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[None]:
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    with unload_user_modules_on_exit():
        yield
    sys.modules.pop("namespace", None)


def load_project_function(directory: Path, layout: str = "module", statement: str | None = None) -> Any:
    """Write a project, and load its function, which returns the name of `directory` from an imported module."""
    entry_file, default_statement, constants_file = LAYOUTS[layout]
    file_contents = {
        entry_file: "from importlib import import_module\n"
        f"def get_name():\n    {statement or default_statement}\n    return NAME\n",
        constants_file: f"NAME = {directory.name!r}\n",
        "indirect.py": "from constants import NAME\n",
        "package/__init__.py": "",
    }
    for name, content in file_contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    with import_user_object(f"{entry_file}:get_name", directory) as function:
        return function


@pytest.mark.parametrize("statement", [None, "import importlib; NAME = importlib.import_module('constants').NAME"])
def test_consecutive_sweeps_import_their_own_modules(tmp_path: Path, statement: str | None) -> None:
    for name in ("first", "second"):
        with unload_user_modules_on_exit():
            assert load_project_function(tmp_path / name, statement=statement)() == name


@parametrize_layouts
def test_projects_in_one_sweep_import_their_own_modules(tmp_path: Path, layout: str) -> None:
    first, second = (load_project_function(tmp_path / name, layout) for name in ("first", "second"))
    assert [second(), first(), second(), first()] == ["second", "first", "second", "first"]


@parametrize_layouts
def test_extracted_projects_import_their_own_modules(tmp_path: Path, layout: str) -> None:
    payloads = []
    for name in ("first", "second"):
        with unload_user_modules_on_exit():
            payloads.append(pickle.dumps(serialize_object(load_project_function(tmp_path / name, layout))))
        shutil.rmtree(tmp_path / name)
    first, second = (deserialize_object(pickle.loads(payload)) for payload in payloads)
    assert [first(), second(), first()] == ["first", "second", "first"]


def test_shadowed_module_is_executed_once(tmp_path: Path) -> None:
    load_project_function(tmp_path / "first")
    get_module = load_project_function(tmp_path / "second", statement="import constants as NAME")
    assert get_module() is get_module()


def test_import_state_is_restored_after_a_sweep(tmp_path: Path) -> None:
    original_state = (list(sys.path), builtins.__import__)
    with unload_user_modules_on_exit():
        for name in ("first", "second"):
            load_project_function(tmp_path / name)()
    assert (sys.path, builtins.__import__) == original_state
