"""Unpickling the content of a `torch.save` file. Nothing that a pickle names is imported or called.

Tensors become records whose bounds are checked, and any other object becomes an inert `OpaqueObject`.
"""

import io
import math
import pickle
import pickletools
import re
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_DTYPES_BY_STORAGE_NAME = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_TENSOR_PATTERN = re.compile(
    r"torch\._utils\._rebuild_(tensor|tensor_v2|parameter|parameter_with_state)|torch\.(cuda\.)?[A-Za-z]*Tensor"
    r"|torch\.nn\.parameter\.Parameter|torch\.autograd\.variable\.Variable"
)
# The parts of the standard library, by their Python 2 or 3 names, that describe data.
_STANDARD_DATA_PATTERN = re.compile(
    r"(argparse|collections|datetime|decimal|enum|fractions|pathlib(\._local)?|typing|uuid)\.\w+"
    r"|(builtins|__builtin__)\.(bool|bytearray|bytes|complex|dict|float|frozenset|int|list|long|object|range|set|slice"
    r"|str|tuple|unicode|xrange)|copy_?reg\._reconstructor|_codecs\.encode|types\.SimpleNamespace"
)


class UnsafePickleError(ValueError):
    """A pickle refers to a function or to the standard library. The message is the name."""


class OpaqueObject(dict[Any, Any]):
    """Replaces an object of a class that is not imported. It keeps only the items of a subclass of `dict`."""

    class_name = ""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        pass

    def extend(self, values: Any) -> None:
        """Ignore the items of a subclass of `list`."""


@dataclass(frozen=True)
class Storage:
    """The flat `values` of a storage. They may be filled after the tensors that view them have been unpickled."""

    values: Tensor

    def create_view(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        """Return a tensor that shares the memory of this storage.

        Raises:
            ValueError: The tensor would exceed the storage.
        """
        if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
            raise ValueError("a tensor has an invalid offset, shape or stride")
        if not math.prod(shape):
            return self.values.new_zeros(shape)
        last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if last_index >= len(self.values):
            raise ValueError("a tensor exceeds its storage")
        return self.values[offset:].as_strided(shape, strides)


class TensorRecord:
    """Stands for a tensor, so that a pickle cannot call the methods of a real one.

    Each version of torch passes either a storage and a geometry, or another tensor, as the arguments or as the state.
    """

    tensor: Tensor | None = None

    def __init__(self, *arguments: Any) -> None:
        self.__setstate__(arguments)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple) and state and isinstance(state[0], Storage):
            self.tensor = state[0].create_view(*state[1:4])
        elif isinstance(state, tuple) and state and isinstance(state[0], TensorRecord):
            self.tensor = state[0].tensor


def read_pickle(file: io.BytesIO, load_reference: Callable[[Any], Any] | None = None) -> Any:
    """Return the next pickle in `file`, with tensors in place of records, and without shared or cyclic containers.

    Args:
        file: Its position is moved to the end of the pickle.
        load_reference: Returns the `Storage` or `TensorRecord` for a persistent identifier.

    Raises:
        UnsafePickleError: The pickle would call a function.
        Exception: It is damaged.
    """
    start = file.tell()
    # The unpickler would allocate memory for a declared length or memo index before checking it.
    for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and int(argument or 0) > opcode_index + 1):
            raise ValueError(f"its pickle has the invalid instruction {opcode.name} {argument}")
    length = file.tell() - start
    file.seek(start)
    return _replace_records(_Unpickler(io.BytesIO(file.read(length)), load_reference).load(), set())


class _Unpickler(pickle.Unpickler):
    """Each callable that it returns is created for one reference, so that a pickle cannot modify shared state."""

    def __init__(self, file: io.BytesIO, load_reference: Callable[[Any], Any] | None) -> None:
        # Python 2 stored text and binary data in one type, and Latin-1 decodes both.
        super().__init__(file, encoding="latin1")
        self._load_reference = load_reference

    def find_class(self, module_name: str, name: str) -> Any:
        full_name = f"{module_name}.{name}"
        package_name = module_name.partition(".")[0]
        if module_name in ("torch", "torch.cuda") and name in _DTYPES_BY_STORAGE_NAME:
            return _DTYPES_BY_STORAGE_NAME[name]
        if _TENSOR_PATTERN.fullmatch(full_name):
            return type(TensorRecord.__name__, (TensorRecord,), {})
        if full_name == "collections.OrderedDict":
            return lambda items=(): OrderedDict(items)
        is_standard = package_name in sys.stdlib_module_names or package_name == "__builtin__"
        is_user_class = not is_standard and name.rpartition(".")[2].lstrip("_")[:1].isupper()
        # An opaque object would be harmless, but such a file is not a plain checkpoint, and its user should know.
        if not (is_user_class or package_name in ("numpy", "torch") or _STANDARD_DATA_PATTERN.fullmatch(full_name)):
            raise UnsafePickleError(full_name)
        return type(OpaqueObject.__name__, (OpaqueObject,), {"class_name": full_name})

    def persistent_load(self, identifier: Any) -> Any:
        if self._load_reference is None:
            raise ValueError("its header refers to a storage")
        return self._load_reference(identifier)


def _replace_records(value: Any, visited_ids: set[int]) -> Any:
    if isinstance(value, TensorRecord):
        return value.tensor
    if not isinstance(value, dict | list | tuple):
        return value
    # Each container is expanded once, since repeated references can describe an exponentially large tree.
    if value and id(value) in visited_ids:
        return None
    visited_ids.add(id(value))
    if not isinstance(value, dict):
        return [_replace_records(item, visited_ids) for item in value]
    mapping = type(value)() if isinstance(value, OpaqueObject) else {}
    for key, item in dict.items(value):
        mapping[key] = _replace_records(item, visited_ids)
    return mapping
