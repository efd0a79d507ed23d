"""Detecting a user's module that has the name of one of advsweep's packages. This module imports none of them."""

import importlib.util
import os
import sys
from pathlib import Path

_SIBLING_PACKAGES = ("analysis", "attacks", "clusters")


def check_package_names() -> None:
    """Check that the names of the packages that `sweep` imports refer to those that are installed with it.

    Raises:
        ImportError: Another module has one of these names, and is loaded or precedes it in `sys.path`.
    """
    installation_directory = Path(__file__).resolve().parents[1]
    for name in _SIBLING_PACKAGES:
        path = _find_module_path(name)
        if path is None or path.resolve() == (installation_directory / name).resolve():
            continue
        # A build system may link each file of a package separately.
        if (path / "__init__.py").resolve() == installation_directory / name / "__init__.py":
            continue
        raise ImportError(
            f"{path} shadows advsweep's package `{name}`, which `sweep` requires. Rename it, for example to"
            f" my_{path.name}. Or use the `advsweep` command, which does not import from the current directory",
            name=name,
            path=os.fspath(path),
        )


def _find_module_path(name: str) -> Path | None:
    """Return the file or the package directory that `import name` uses, or None if it has none."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    location = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(location) if location else None
