"""Resolving the imports that user code performs when it runs, so that each project gets its own modules.

A project directory is appended to `sys.path`. That is insufficient if an earlier directory has a module of the same
name. Only in that case, `builtins.__import__` and `importlib.import_module` are replaced by functions that select the
module by the importing file.
"""

import builtins
import functools
import importlib.util
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from sweep.user_code.source_files import get_import_root, is_library_path

_original_import = builtins.__import__
_original_import_module = importlib.import_module


@dataclass
class _ProjectDirectory:
    """A local directory with user modules.

    Attributes:
        import_root: The directory on the driver's machine. It differs from `path` for an extracted copy.
        module_names: The top-level modules and packages in `path`.
        isolated_modules: Its loaded modules that are not in `sys.modules`, by top-level name and then by full name.
    """

    path: str
    import_root: str
    module_names: set[str] = field(default_factory=set)
    isolated_modules: dict[str, dict[str, ModuleType]] = field(default_factory=dict)


_directories_by_path: dict[str, _ProjectDirectory] = {}
_appended_paths: set[str] = set()


def register_project_directory(path: str, import_root: str) -> None:
    """Make the modules in a directory importable, at a lower priority than the installed libraries.

    Args:
        path: The local directory.
        import_root: The directory on the driver's machine, under which the project's code has its `__file__`.
    """
    if path not in sys.path:
        sys.path.append(path)
        _appended_paths.add(path)
    directory = _directories_by_path.setdefault(path, _ProjectDirectory(path, import_root))
    directory.module_names = _list_module_names(path)
    if any(_is_shadowed(directory, name) for name in directory.module_names):
        _install_import_hook()


def unregister_project_directories() -> None:
    """Revert the changes that `register_project_directory` made to `sys.path` and to the import functions."""
    sys.path[:] = [path for path in sys.path if path not in _appended_paths]
    _appended_paths.clear()
    _directories_by_path.clear()
    if builtins.__import__ is _import_project_module:
        builtins.__import__ = _original_import
    if importlib.import_module is _import_project_module_by_name:
        importlib.import_module = _original_import_module


@contextmanager
def replace_import_module() -> Iterator[None]:
    """Inside the block, `from importlib import import_module` binds the function that prefers the caller's project."""
    previous_function = importlib.import_module
    importlib.import_module = _import_project_module_by_name
    try:
        yield
    finally:
        importlib.import_module = previous_function


def remove_modules(top_level_names: Collection[str]) -> dict[str, ModuleType]:
    """Remove the modules in `top_level_names` and their submodules from `sys.modules`, and return them by name."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in top_level_names]
    return {name: sys.modules.pop(name) for name in names}


def _install_import_hook() -> None:
    global _original_import
    if builtins.__import__ is not _import_project_module:
        _original_import = builtins.__import__
        builtins.__import__ = _import_project_module
    importlib.import_module = _import_project_module_by_name


def _list_module_names(path: str) -> set[str]:
    names = set()
    with suppress(OSError), os.scandir(path) as entries:
        names = {entry.name.removesuffix(".py") for entry in entries if entry.name.endswith(".py") or entry.is_dir()}
    return {name for name in names if name.isidentifier() and not name.startswith("__")}


def _is_shadowed(directory: _ProjectDirectory, name: str) -> bool:
    """Return whether a standard import of `name` would return user code from outside `directory`."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    if spec is None:
        return False
    location = next(iter(spec.submodule_search_locations or ()), spec.origin)
    if not location or not os.path.isabs(location) or is_library_path(os.path.join(location, "")):
        return False
    if os.path.realpath(os.path.dirname(location)) == os.path.realpath(directory.path):
        return False
    project_spec = PathFinder.find_spec(name, [directory.path])
    # As in a standard import, a directory without `__init__.py` does not take precedence over a module.
    return project_spec is not None and (project_spec.has_location or not spec.has_location)


def _find_providing_directory(importer_globals: Mapping[str, Any], name: str) -> _ProjectDirectory | None:
    """Return the directory that contains the module `name` and belongs to the project of the importing module."""
    candidates = [directory for directory in _directories_by_path.values() if name in directory.module_names]
    importer_path = importer_globals.get("__file__")
    if not (candidates and isinstance(importer_path, str)):
        return None
    import_root = str(get_import_root(Path(importer_path).absolute(), str(importer_globals.get("__name__"))))
    if import_root in _directories_by_path:
        import_root = _directories_by_path[import_root].import_root
    return next((directory for directory in candidates if directory.import_root == import_root), None)


def _import_project_module(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    """Implement `builtins.__import__`, with precedence for the modules of the importing file's project."""
    importer_globals = globals or {}
    absolute_name = str(importer_globals.get("__package__")) if level else name
    with _use_importer_project(importer_globals, absolute_name):
        return _original_import(name, globals, locals, fromlist, level)


# The code digest identifies a library function by its name.
@functools.wraps(_original_import_module)
def _import_project_module_by_name(name: str, package: str | None = None) -> ModuleType:
    """Implement `importlib.import_module`, with precedence for the modules of the calling file's project."""
    with _use_importer_project(sys._getframe(1).f_globals, str(package) if name.startswith(".") else name):
        return _original_import_module(name, package)


def _use_importer_project(importer_globals: Mapping[str, Any], absolute_name: str) -> AbstractContextManager[None]:
    top_level_name = absolute_name.partition(".")[0]
    directory = _find_providing_directory(importer_globals, top_level_name)
    if directory is None or not _is_shadowed(directory, top_level_name):
        return nullcontext()
    return _use_isolated_modules(directory, top_level_name)


@contextmanager
def _use_isolated_modules(directory: _ProjectDirectory, name: str) -> Iterator[None]:
    """Inside the block, `sys.modules` has the top-level module `name` of `directory`, and its loaded submodules."""
    shadowing_modules = remove_modules({name})
    sys.modules.update(directory.isolated_modules.get(name, {}))
    try:
        if name not in sys.modules:
            _load_module(directory.path, name)
        yield
    finally:
        directory.isolated_modules[name] = remove_modules({name})
        sys.modules.update(shadowing_modules)


def _load_module(directory_path: str, name: str) -> None:
    spec = PathFinder.find_spec(name, [directory_path])
    assert spec is not None
    if not spec.has_location:
        # The default search path of a namespace package would also include the other projects.
        spec.submodule_search_locations = [os.path.join(directory_path, name)]
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        if spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
