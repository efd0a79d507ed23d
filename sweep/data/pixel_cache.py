"""Decoded images in a temporary file, so that a run decodes each image once without holding all in memory."""

import math
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil

from clusters.connection.memory import get_available_memory

_MAX_FREE_SPACE_FRACTION = 0.5
_MAX_MEMORY_FRACTION = 0.25


class PixelCache:
    """Stores images of one shape and dtype by index. The file has no name, so it cannot outlive the process.

    Images that would exceed half of the free space of the temporary directory are not stored. If that directory is in
    memory, the file counts toward the memory limit of the job, and so is limited to a fraction of that too.
    """

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._byte_count = 0

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def add_images(self, indices: np.ndarray, images: np.ndarray) -> None:
        """Store the contiguous `images` (image_count, ...) under `indices` (image_count,), if there is space."""
        with suppress(OSError):
            new_byte_count = self._byte_count + images.nbytes
            capacity = _MAX_FREE_SPACE_FRACTION * (self._byte_count + shutil.disk_usage(tempfile.gettempdir()).free)
            capacity = min(capacity, self._memory_capacity)
            if new_byte_count <= capacity and os.pwrite(self._descriptor, images, self._byte_count) == images.nbytes:
                offsets = range(self._byte_count, new_byte_count, images[0].nbytes)
                self._offsets.update(zip(indices.tolist(), offsets, strict=True))
                self._byte_count = new_byte_count

    def read_image(self, index: int, destination: np.ndarray) -> None:
        """Copy the stored image `index` to the contiguous array `destination`."""
        os.preadv(self._descriptor, [destination], self._offsets[index])

    @cached_property
    def _memory_capacity(self) -> float:
        directory = Path(tempfile.gettempdir()).resolve()
        # A later mount hides an earlier one at the same path.
        types_by_path = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        file_system_type = next(filter(None, map(types_by_path.get, (directory, *directory.parents))), None)
        return _MAX_MEMORY_FRACTION * get_available_memory() if file_system_type == "tmpfs" else math.inf

    @cached_property
    def _descriptor(self) -> int:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor
