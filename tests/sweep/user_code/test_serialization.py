"""Serializing user code."""

import importlib

import pytest

from sweep.user_code.importer import import_user_object, unload_user_modules_on_exit
from sweep.user_code.serialization import copy_object


@pytest.fixture(autouse=True)
def add_import_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)


def test_copied_function_finds_globals_by_a_computed_name(tmp_path):
    source = "def get_half():\n    return 0.5\ndef get_value():\n    return globals()['get_half']()"
    (tmp_path / "dynamic_lookup.py").write_text(source)
    with import_user_object("dynamic_lookup.py:get_value", tmp_path) as function:
        copied_function = copy_object(function)
    assert copied_function is not function
    assert copied_function() == 0.5


def test_module_with_an_unpicklable_global_is_serialized_by_reference(tmp_path):
    source = "import threading\nLOCK = threading.Lock()\ndef is_locked():\n    return LOCK.locked()"
    (tmp_path / "locking.py").write_text(source)
    with unload_user_modules_on_exit():
        function = importlib.import_module("locking").is_locked
        assert copy_object(function) is function
