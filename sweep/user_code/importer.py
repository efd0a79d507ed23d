"""Importing user code so that its modules and advsweep's do not shadow each other."""

import importlib
import operator
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from attacks.core.errors import InputError
from clusters.connection.session import PACKAGE_NAMES
from sweep.user_code.project_imports import (
    register_project_directory,
    remove_modules,
    replace_import_module,
    unregister_project_directories,
)
from sweep.user_code.source_files import INSTALLATION_DIRECTORY, is_user_file

# An error location is not reported in generated code, in the Python installation, or in this package.
_IGNORED_FRAME_PREFIXES = ("<", sys.prefix, sys.base_prefix, str(INSTALLATION_DIRECTORY / "sweep"))


@contextmanager
def wrap_user_errors(message: str) -> Iterator[None]:
    """Convert any exception that user code raises in the block to an `InputError`.

    Args:
        message: Describes the failure. The exception and the file and line that raised it are appended.
    """
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not frame.filename.startswith(_IGNORED_FRAME_PREFIXES)]
        location = f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
        error_text = " ".join(str(error).split())
        raise InputError(f"{message}: {type(error).__name__}: {error_text}{location}") from None


@contextmanager
def import_user_object(reference: str, base_directory: Path) -> Iterator[Any]:
    """Import an object, and unload the user modules on exit.

    Inside the block, the modules in the object's directory take precedence, even one named `attacks`. Because they
    are unloaded, two directories can each have a `layers.py`, and their definitions are pickled by value.

    Args:
        reference: `file.py:name` or `package.module:name`.
        base_directory: The directory against which the file or module is resolved.

    Yields:
        The object.

    Raises:
        InputError: `reference` is malformed, or the import fails.
    """
    location, _, attribute_name = reference.rpartition(":")
    if not (location and attribute_name):
        raise InputError(f"expected file.py:name or package.module:name, got {reference!r}")
    import_root, module_name = _resolve_module(location, base_directory)
    local_names = _find_local_module_names(import_root, module_name)

    shadowed_modules = remove_modules(local_names)
    sys.path.insert(0, str(import_root))
    importlib.invalidate_caches()
    try:
        with wrap_user_errors(f"cannot load {reference}"), replace_import_module():
            user_object = operator.attrgetter(attribute_name)(_import_without_bytecode_cache(module_name))
        yield user_object
    finally:
        remove_modules(local_names)
        sys.modules.update(shadowed_modules)
        sys.path.remove(str(import_root))
        # The directory stays at the lowest priority, for imports that user code performs when it runs.
        if local_names:
            register_project_directory(str(import_root), str(import_root))


def _resolve_module(location: str, base_directory: Path) -> tuple[Path, str]:
    """Return the import root and the module name of `location`, which is a file path or a module name."""
    if location in ("sweep.nets", "sweep.defenses"):
        return INSTALLATION_DIRECTORY.resolve(), location
    if not location.endswith(".py"):
        return base_directory.resolve(), location
    path = (base_directory / Path(location).expanduser()).resolve()
    if not path.is_file():
        raise InputError(f"the file {path} does not exist")
    import_root = path.parent
    module_name = path.stem
    while (import_root / "__init__.py").is_file():
        module_name = f"{import_root.name}.{module_name}"
        import_root = import_root.parent
    return import_root, module_name


def _find_local_module_names(import_root: Path, module_name: str) -> set[str]:
    """Return the top-level names that must resolve to user modules in `import_root`."""
    if import_root == INSTALLATION_DIRECTORY.resolve() or "site-packages" in import_root.parts:
        return set()
    names = {module.name for module in pkgutil.iter_modules([str(import_root)])}
    names -= {*sys.stdlib_module_names, "__main__"}
    # `iter_modules` omits namespace packages.
    package_name = module_name.partition(".")[0]
    if (import_root / package_name).is_dir() and package_name not in PACKAGE_NAMES:
        names.add(package_name)
    return names


def _import_without_bytecode_cache(module_name: str) -> ModuleType:
    # The cache does not detect an edit that is made within the same second and preserves the file size.
    original_value = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        return importlib.import_module(module_name)
    finally:
        sys.dont_write_bytecode = original_value


@contextmanager
def unload_user_modules_on_exit() -> Iterator[None]:
    """Unload the user modules that the block imports, and unregister all project directories.

    A later sweep in this process then reads its files again, and cannot import those of this sweep.
    """
    initial_names = set(sys.modules)
    try:
        yield
    finally:
        unregister_project_directories()
        for name in sys.modules.keys() - initial_names:
            path = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
            # A package that was already loaded may hold references to its new submodules.
            if is_user_file(path) and name.partition(".")[0] not in initial_names:
                del sys.modules[name]
