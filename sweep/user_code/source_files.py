"""Finding a user's source files, and installing them on nodes that do not have them."""

import os
import re
import sysconfig
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Self

from clusters.connection.session import PACKAGE_NAMES

# The directory that contains advsweep's packages.
INSTALLATION_DIRECTORY = Path(__file__).parents[2]

_LIBRARY_PREFIXES = (
    sysconfig.get_path("stdlib"),
    *(os.path.join(INSTALLATION_DIRECTORY, package_name, "") for package_name in PACKAGE_NAMES),
    # The directories of `pip install --target`.
    *(
        os.path.join(os.path.abspath(directory), "")
        for directory in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if directory and any(Path(directory).glob("*.dist-info"))
    ),
)
_IDENTIFIER_PATTERN = re.compile(rb"[A-Za-z_]\w*")


def is_library_path(path: str) -> bool:
    """Return whether `path` belongs to the standard library, an installed package or advsweep."""
    return path.startswith(_LIBRARY_PREFIXES) or f"{os.sep}site-packages" in path or f"{os.sep}dist-packages" in path


def is_user_file(path: str) -> bool:
    """Return whether `path` is an existing Python source file outside every library."""
    return path.endswith(".py") and not is_library_path(path) and os.path.isfile(path)


def is_user_module(module: ModuleType) -> bool:
    """Return whether `module` is a script, a notebook, or a module or namespace package that is not installed."""
    attributes = vars(module)
    if attributes.get("__name__") == "__main__":
        return True
    paths = [attributes["__file__"]] if attributes.get("__file__") else attributes.get("__path__") or []
    return any(os.path.isabs(path) and not is_library_path(os.path.join(path, "")) for path in paths)


def get_import_root(path: Path, module_name: str) -> Path:
    """Return the directory that must be in `sys.path` for the file `path` to be imported as `module_name`."""
    package_depth = module_name.count(".")
    if path.stem == "__init__":
        package_depth += 1
    return path.parents[min(package_depth, len(path.parents) - 1)]


def find_source_dependencies(root_directory: Path, paths: Iterable[Path]) -> set[Path]:
    """Find the source files that `paths` may import, directly or indirectly.

    The search is textual and includes any file whose name occurs as an identifier, so that it also finds imports
    inside functions and module names in strings.

    Args:
        root_directory: Only files under it are added.
        paths: The Python files to start from.

    Returns:
        `paths` and their dependencies.
    """
    visited_paths: set[Path] = set()
    identifiers = {"__init__"}
    directory_contents = {root_directory: _list_importable_paths(root_directory)}
    pending_paths = set(paths)
    while pending_paths:
        visited_paths |= pending_paths
        for path in pending_paths:
            if path.is_file():
                identifiers.update(match.decode() for match in _IDENTIFIER_PATTERN.findall(path.read_bytes()))
            for directory in {path, *path.parents} - directory_contents.keys():
                if directory.is_relative_to(root_directory) and directory.is_dir():
                    directory_contents[directory] = _list_importable_paths(directory)
        named_paths = {path for content in directory_contents.values() for path in content if path.stem in identifiers}
        pending_paths = named_paths - visited_paths
    return {path for path in visited_paths if path.is_file()}


def _list_importable_paths(directory: Path) -> list[Path]:
    try:
        with os.scandir(directory) as all_entries:
            entries = [entry for entry in all_entries if entry.name.removesuffix(".py").isidentifier()]
    except PermissionError:
        return []
    return [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False) or is_user_file(entry.path)]


@dataclass(frozen=True)
class SourceArchive:
    """A copy of user source files.

    Attributes:
        root_directory: The import root on the driver's machine.
        file_contents: By path relative to `root_directory`.
    """

    root_directory: str
    file_contents: dict[str, bytes]

    @classmethod
    def from_files(cls, root_directory: Path, paths: Iterable[Path]) -> Self:
        """Read `paths` and their dependencies under `root_directory`."""
        file_contents = {
            str(path.relative_to(root_directory)): path.read_bytes()
            for path in find_source_dependencies(root_directory, paths)
        }
        return cls(str(root_directory), file_contents)

    def install_files(self) -> str:
        """Return a local directory with the files. If there is none, extract them under the working directory."""
        for archive, directory in _installed_archives:
            if archive == self:
                return directory
        directory = self.root_directory if self._has_identical_local_files() else self._extract_files()
        _installed_archives.append((self, directory))
        return directory

    def _has_identical_local_files(self) -> bool:
        for relative_path, content in self.file_contents.items():
            path = Path(self.root_directory, relative_path)
            if not os.access(path, os.R_OK) or path.read_bytes() != content:
                return False
        return True

    def _extract_files(self) -> str:
        directory = os.path.abspath(tempfile.mkdtemp(dir="."))
        for relative_path, content in self.file_contents.items():
            path = Path(directory, relative_path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return directory


_installed_archives: list[tuple[SourceArchive, str]] = []
