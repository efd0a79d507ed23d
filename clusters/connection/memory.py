"""The memory that this process can use, which a container or a scheduler can limit with a cgroup."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class _CgroupLayout(NamedTuple):
    """The names in the memory controller of one cgroup version."""

    mount_name: str
    limit_file_name: str
    usage_file_name: str
    page_cache_keys: tuple[str, str]


_VERSION_1 = _CgroupLayout(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _CgroupLayout("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def get_available_memory(root_directory: Path = Path("/")) -> int:
    """Return the bytes that are available on this machine, and below the limit of each cgroup of this process.

    Args:
        root_directory: The directory that contains `proc` and `sys`.
    """
    available_bytes = psutil.virtual_memory().available
    for directory, layout in _iterate_cgroups(root_directory):
        # A cgroup without a limit has the value "max", or no such file.
        with suppress(OSError, ValueError):
            limit_bytes = int((directory / layout.limit_file_name).read_text())
            available_bytes = min(available_bytes, limit_bytes)
            available_bytes = min(available_bytes, limit_bytes - _read_used_bytes(directory, layout))
    return max(available_bytes, 0)


def _iterate_cgroups(root_directory: Path) -> Iterator[tuple[Path, _CgroupLayout]]:
    """Yield the memory cgroup of this process and its ancestors, whose limits also apply."""
    membership_path = root_directory / "proc/self/cgroup"
    if not membership_path.exists():
        return
    for line in membership_path.read_text().splitlines():
        _, controller_names, path = line.split(":", 2)
        if controller_names and "memory" not in controller_names.split(","):
            continue
        layout = _VERSION_1 if controller_names else _VERSION_2
        relative_path = PurePosixPath(path.lstrip("/"))
        for cgroup_path in (relative_path, *relative_path.parents):
            yield root_directory / "sys/fs/cgroup" / layout.mount_name / cgroup_path, layout


def _read_used_bytes(directory: Path, layout: _CgroupLayout) -> int:
    """Return the usage without the page cache, which the kernel reclaims when it reaches the limit."""
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    page_cache_bytes = sum(int(statistics.get(key, 0)) for key in layout.page_cache_keys)
    return int((directory / layout.usage_file_name).read_text()) - page_cache_bytes
