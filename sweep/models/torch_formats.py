"""Reading the three formats of `torch.save` with the restricted unpickler. Every size is checked against the file."""

import io
import struct
import tarfile
import zipfile
from typing import Any

import torch
from torch import Tensor

from sweep.models.restricted_unpickler import Storage, TensorRecord, read_pickle

ZIP_SIGNATURE = b"PK\x03\x04"

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_FORMAT_VERSION = 1001
_TAR_SIGNATURE_OFFSET = 257


def read_torch_file(data: bytes) -> Any:
    """Return the content of a `torch.save` file, as `read_pickle` does, with its tensors on the CPU.

    Raises:
        UnsafePickleError: The file would call a function.
        Exception: It is damaged, or has another format.
    """
    if data.startswith(ZIP_SIGNATURE):
        return _read_zip_format(data)
    if data.startswith(b"ustar", _TAR_SIGNATURE_OFFSET):
        return _read_tar_format(data)
    return _read_sequential_format(data)


class _StorageTable:
    """The storages of one file, by key. Their total size cannot exceed `file_size`."""

    def __init__(self, file_size: int) -> None:
        self._unassigned_bytes = file_size
        self.storages: dict[Any, Storage] = {}

    def declare_storage(self, key: Any, dtype: Any, element_count: int) -> Storage:
        """Return the storage `key`, which the first call allocates."""
        if not isinstance(dtype, torch.dtype):
            raise ValueError("it has a quantized or unknown storage type")
        if key not in self.storages:
            self._unassigned_bytes -= element_count * dtype.itemsize
            if element_count < 0 or self._unassigned_bytes < 0:
                raise ValueError("it is truncated, or declares storages that are larger than the file")
            self.storages[key] = Storage(torch.zeros(element_count, dtype=dtype))
        values = self.storages[key].values
        if values.dtype != dtype or len(values) != element_count:
            raise ValueError("a storage is declared with two different types or sizes")
        # The unpickler can modify the object that it receives.
        return Storage(values)

    def load_reference(self, identifier: Any) -> Any:
        """Return the object for a persistent identifier of the zip or the sequential format."""
        if identifier[0] == "module":
            # The class of a pickled module, followed by its source code.
            return identifier[1]
        _, dtype, key, _, element_count, *view = identifier
        storage = self.declare_storage(key, dtype, element_count)
        if not view or view[0] is None:
            return storage
        _, offset, length = view[0]
        return Storage(storage.create_view(offset, (length,), (1,)))


def _read_zip_format(data: bytes) -> Any:
    """Since PyTorch 1.6: an uncompressed archive of `data.pkl` and one file per storage."""
    table = _StorageTable(len(data))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > len(data):
            raise ValueError("its members are larger than the file")
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        content = read_pickle(io.BytesIO(archive.read(members["data.pkl"])), table.load_reference)
        for key, storage in table.storages.items():
            _fill_values(storage.values, io.BytesIO(archive.read(members[f"data/{key}"])))
    return content


def _read_sequential_format(data: bytes) -> Any:
    """Until PyTorch 1.5: five pickles, followed by the element count and the bytes of each storage."""
    file = io.BytesIO(data)
    table = _StorageTable(len(data))
    if read_pickle(file) != _MAGIC_NUMBER or read_pickle(file) != _FORMAT_VERSION:
        raise ValueError("it was not written by torch.save")
    _system_information = read_pickle(file)
    content = read_pickle(file, table.load_reference)
    storage_keys = read_pickle(file)
    if sorted(storage_keys) != sorted(table.storages):
        raise ValueError("its list of storages does not match its tensors")
    for key in storage_keys:
        values = table.storages[key].values
        if _read_integers(file, 1) != (len(values),):
            raise ValueError("the size of a storage differs from the size that its tensors declare")
        _fill_values(values, file)
    return content


def _read_tar_format(data: bytes) -> Any:
    """PyTorch 0.1, including the first torchvision weights: an archive of `storages`, `tensors` and `pickle`."""
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        members = [archive.getmember(name) for name in ("storages", "tensors", "pickle")]
    storage_file, tensor_file, content_file = (
        io.BytesIO(data[member.offset_data : member.offset_data + member.size]) for member in members
    )
    table = _StorageTable(len(data))
    for _ in range(read_pickle(storage_file)):
        key, _, dtype = read_pickle(storage_file)
        _fill_values(table.declare_storage(key, dtype, *_read_integers(storage_file, 1)).values, storage_file)
    objects: dict[int, Any] = dict(table.storages)
    for key, root_key, offset, length in read_pickle(storage_file):
        objects[key] = Storage(objects[root_key].create_view(offset, (length,), (1,)))
    for _ in range(read_pickle(tensor_file)):
        key, storage_key, _ = read_pickle(tensor_file)
        # The 32-bit dimension count is padded to 64 bits.
        (dimension_count,) = struct.unpack("<i4x", tensor_file.read(8))
        shape = _read_integers(tensor_file, dimension_count)
        strides = _read_integers(tensor_file, dimension_count)
        objects[key] = TensorRecord(objects[storage_key], *_read_integers(tensor_file, 1), shape, strides)

    def load_reference(identifier: Any) -> Any:
        # A tuple is the class of a pickled module, followed by its source code.
        return identifier[0] if isinstance(identifier, tuple) else objects[int(identifier)]

    return read_pickle(content_file, load_reference)


def _read_integers(file: io.BytesIO, count: int) -> tuple[int, ...]:
    data = file.read(8 * count)
    if len(data) != 8 * count:
        raise ValueError("it is truncated")
    return struct.unpack(f"<{count}q", data)


def _fill_values(values: Tensor, file: io.BytesIO) -> None:
    if len(values) and file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
        raise ValueError("it is truncated")
