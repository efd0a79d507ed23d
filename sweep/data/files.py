"""Listing of the files in a data directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from attacks.core.errors import InputError

# These include all extensions of torchvision's ImageFolder, so that image indices agree with it.
IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".ppm", ".pgm", ".pbm", ".pnm", ".bmp", ".dib", ".tif"),
    *(".tiff", ".webp", ".gif", ".avif", ".jp2", ".j2k", ".jpx", ".tga", ".pcx", ".qoi", ".mpo"),
)
_SYSTEM_FILE_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def is_visible(name: str) -> bool:
    """Return False for the name of a hidden file or directory, or of one created by the system or an editor."""
    return not (name.startswith((".", "~$")) or name in _SYSTEM_FILE_NAMES)


def has_image_extension(path: str) -> bool:
    """Return whether `path` ends in one of `IMAGE_EXTENSIONS`, ignoring case."""
    return path.lower().endswith(IMAGE_EXTENSIONS)


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the visible files and subdirectories of `directory`, sorted by name."""
    return sorted(path for path in directory.iterdir() if is_visible(path.name))


def iterate_files(directory: Path) -> Iterator[str]:
    """Yield the paths of the visible files under `directory`, following symbolic links.

    The files of a directory are sorted by name and precede those of its subdirectories.

    Raises:
        InputError: A directory is unreadable, or symbolic links form a cycle.
    """
    return _iterate_files(directory, ancestors=())


def _iterate_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[str]:
    real_path = directory.resolve()
    if real_path in ancestors:
        raise InputError(f"{directory} is a symbolic link to {real_path}, which contains it; remove the link")
    try:
        with os.scandir(directory) as scan:
            entries = sorted((entry for entry in scan if is_visible(entry.name)), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"cannot read the directory {directory}: {error.strerror}") from None
    yield from (entry.path for entry in entries if not entry.is_dir())
    for entry in entries:
        if entry.is_dir():
            yield from _iterate_files(Path(entry), (*ancestors, real_path))
