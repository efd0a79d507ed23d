"""The version of a local file, which shows without reading it that its content is unchanged."""

import os
from typing import NamedTuple


class FileVersion(NamedTuple):
    """Every write changes `change_time_ns`, which a program cannot set, unlike `modification_time_ns`."""

    size: int
    modification_time_ns: int
    change_time_ns: int
    inode: int


def get_file_version(path: str | os.PathLike[str]) -> FileVersion:
    """Return the version of the file at `path`, following symbolic links.

    Raises:
        OSError: The file is inaccessible.
    """
    status = os.stat(path)
    return FileVersion(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
