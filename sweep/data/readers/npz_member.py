"""Access to single rows of an array in an `.npz` file, without loading the array."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from attacks.core.errors import InputError

# The fixed part of a ZIP file's local header. It ends with the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")
_READ_BYTES = 2**22


@contextmanager
def wrap_npz_errors(path: Path) -> Iterator[None]:
    """Convert the errors of an unreadable or invalid `.npz` file at `path` to `InputError`."""
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot use {path}: {error}") from None


class NpzMember:
    """An array in an `.npz` file. Indexing reads one row, and requires that `is_row_major` is True.

    Args:
        path: The `.npz` file.
        array_name: The name of the array.

    Attributes:
        shape, dtype, nbytes: As for the array.
        is_row_major: Whether each row is a contiguous range of bytes.
        is_compressed: Whether a row is reached by decompressing from the previous row that was read, or from the start.
    """

    def __init__(self, path: Path, array_name: str) -> None:
        self._path = path
        self._compressed_stream: IO[bytes] | None = None
        with zipfile.ZipFile(path) as archive:
            self._name = array_name if array_name in archive.namelist() else f"{array_name}.npy"
            entry = archive.getinfo(self._name)
            with archive.open(entry) as stream:
                is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
                read_header = (
                    np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
                )
                self.shape, is_fortran_order, self.dtype = read_header(stream)
                self._data_offset = stream.tell()
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.is_row_major = not is_fortran_order
        self.is_compressed = entry.compress_type != zipfile.ZIP_STORED
        if not self.is_compressed:
            with path.open("rb") as file:
                file.seek(entry.header_offset)
                variable_lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            self._data_offset += entry.header_offset + _LOCAL_HEADER.size + sum(variable_lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        row_bytes = self.nbytes // self.shape[0]
        offset = self._data_offset + int(index) * row_bytes
        with wrap_npz_errors(self._path):
            if self.is_compressed:
                self._compressed_stream = self._compressed_stream or self._open_stream()
                self._compressed_stream.seek(offset)
                content = self._compressed_stream.read(row_bytes)
            else:
                with self._path.open("rb", buffering=0) as file:
                    file.seek(offset)
                    content = file.read(row_bytes)
            return np.frombuffer(content, self.dtype).reshape(self.shape[1:])

    def __del__(self) -> None:
        if self._compressed_stream:
            self._compressed_stream.close()

    def verify_checksum(self) -> None:
        """Read the whole array in pieces, and raise `InputError` if it differs from the ZIP file's checksum."""
        with wrap_npz_errors(self._path), self._open_stream() as stream:
            while stream.read(_READ_BYTES):
                pass

    def _open_stream(self) -> IO[bytes]:
        # The stream keeps the file open after the archive is closed.
        with zipfile.ZipFile(self._path) as archive:
            return archive.open(self._name)
