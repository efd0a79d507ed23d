"""The digests of decoded images, kept between runs in the user's cache directory."""

import hashlib
import os
import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import PIL
import torch

from sweep.data.dataset import Dataset
from sweep.identity import compute_digest
from sweep.storage.file_version import get_file_version
from sweep.version import __version__

_MAX_FILE_COUNT = 64
_NANOSECONDS_PER_SECOND = 10**9
# Two writes within the resolution of a file system's timestamps can have the same timestamp.
_FINE_TIMESTAMP_RESOLUTION_NS = 20 * 10**6
_COARSE_TIMESTAMP_RESOLUTION_NS = 2 * _NANOSECONDS_PER_SECOND


class DigestCache:
    """Maps images to digests. An entry is valid only for the file version and the label that it was computed from.

    Each source and set of decoding settings has its own file, and only the most recently written files are kept. A file
    that cannot be read or written is ignored.

    Args:
        dataset: Its decoding settings must be final.
        indices: The images to look up. Their files are inspected now, so they must not have been decoded earlier.
    """

    def __init__(self, dataset: Dataset, indices: np.ndarray) -> None:
        settings = dataset.settings
        decoding = [settings.resize, settings.crop, settings.interpolation, settings.channels, settings.layout]
        versions = [__version__, PIL.__version__, torch.__version__]
        name = compute_digest([settings.source, settings.split, settings.labels], decoding, versions)
        cache_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(cache_directory, "advsweep", "digests", f"{name}.npz")
        self._keys = _compute_keys(dataset, indices)
        self._entries = self._read_entries() if self._keys else {}

    def get_digests(self) -> dict[int, str]:
        """Return the digests of the images whose entries are valid, by image index."""
        return {index: digest for index, (key, digest) in self._entries.items() if self._keys.get(index) == key}

    def store_digests(self, digests: Mapping[int, str]) -> None:
        """Add `digests`, which are by image index, and replace the cache file atomically."""
        new_entries = {index: (self._keys[index], digest) for index, digest in digests.items() if index in self._keys}
        if not new_entries:
            return
        self._entries |= new_entries
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as directory:
                temporary_path = Path(directory, self._path.name)
                np.savez(temporary_path, indices=list(self._entries), entries=np.array([*self._entries.values()], "S"))
                temporary_path.replace(self._path)
            paths = sorted(self._path.parent.glob("*.npz"), key=os.path.getmtime)
            for path in paths[:-_MAX_FILE_COUNT]:
                path.unlink()

    def delete_file(self) -> None:
        """Make the next run decode every image."""
        with suppress(OSError):
            self._path.unlink()

    def _read_entries(self) -> dict[int, tuple[str, str]]:
        try:
            with self._path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                entries = arrays["entries"].astype(str).tolist()
                return dict(zip(arrays["indices"].tolist(), map(tuple, entries), strict=True))
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            return {}


def _compute_keys(dataset: Dataset, indices: np.ndarray) -> dict[int, str]:
    """Return a digest of everything that determines each image's digest, except for recently modified files."""
    locate_image = dataset.collection.locate_image
    if locate_image is None:
        return {}
    # Images are cached only after they have been compared with this shape.
    image_shape = dataset.read_image(dataset.indices[0]).shape

    @cache
    def describe_file(path: str) -> str | None:
        try:
            version = get_file_version(path)
        except OSError:
            return None
        has_fine_timestamps = version.change_time_ns % _NANOSECONDS_PER_SECOND != 0
        resolution_ns = _FINE_TIMESTAMP_RESOLUTION_NS if has_fine_timestamps else _COARSE_TIMESTAMP_RESOLUTION_NS
        is_settled = version.change_time_ns < dataset.open_time_ns - resolution_ns
        return f"{path!a} {tuple(version)}" if is_settled else None

    keys = {}
    for index, label in zip(indices.tolist(), dataset.get_labels(indices).tolist(), strict=True):
        path, position = locate_image(index)
        if description := describe_file(path):
            keys[index] = hashlib.sha256(f"{description} {position} {label} {image_shape}".encode()).hexdigest()[:32]
    return keys
