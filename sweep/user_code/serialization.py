"""Serializing an object with its user code, so that every worker runs exactly what the driver validated."""

import dis
import functools
import importlib
import inspect
import io
import os
import pickle
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from attacks.models.adapter import is_quantized
from attacks.models.exported import BATCH_SIZE_LIMITS_ATTRIBUTE, find_batch_size_limits, is_exported_module
from sweep.user_code.importer import wrap_user_errors
from sweep.user_code.project_imports import register_project_directory
from sweep.user_code.source_files import SourceArchive, get_import_root, is_user_file

_CACHED_FUNCTION_TYPE = type(functools.cache(print))


@dataclass(frozen=True)
class SerializedObject:
    """A pickled object and what its imports need.

    Attributes:
        pickle_data: A uint8 array, because the workers on a node share an array without copying it.
        source_archives: The user files that the object may import.
        import_paths: The driver's `sys.path`.
    """

    pickle_data: np.ndarray
    source_archives: list[SourceArchive]
    import_paths: list[str]


def serialize_object(value: Any) -> SerializedObject:
    """Serialize `value` with the user code that it runs now, regardless of later edits to the files.

    Raises:
        InputError: `value` cannot be pickled.
    """
    with wrap_user_errors("the model cannot be pickled for the workers"):
        try:
            return _pickle_object(value, pickle_modules_by_value=True)
        except (pickle.PicklingError, TypeError):
            # A module-level object, such as a lock, cannot be copied. Workers then import the module from its file.
            return _pickle_object(value, pickle_modules_by_value=False)


def deserialize_object(serialized: SerializedObject) -> Any:
    """Make the user files of `serialized` importable in this process, and return a new copy of its object."""
    for archive in serialized.source_archives:
        register_project_directory(archive.install_files(), archive.root_directory)
    sys.path.extend(path for path in serialized.import_paths if path not in sys.path)
    return pickle.loads(serialized.pickle_data.data)


def copy_object(value: Any) -> Any:
    """Return a deep copy of `value` that also has its own copy of the user classes, functions and global values."""
    return deserialize_object(serialize_object(value))


def find_dynamic_globals(function: FunctionType) -> dict[str, Any]:
    """If `function` calls `globals` or `eval`, return its module's own functions, classes and upper-case constants."""
    instructions = dis.get_instructions(function)
    global_names = {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}
    if global_names.isdisjoint({"globals", "eval"}):
        return {}
    module_name = function.__globals__.get("__name__")
    return {
        name: value
        for name, value in sorted(function.__globals__.items())
        if name.isupper() or (isinstance(value, FunctionType | type) and value.__module__ == module_name)
    }


def _pickle_object(value: Any, pickle_modules_by_value: bool) -> SerializedObject:
    buffer = io.BytesIO()
    with ExitStack() as registrations:
        pickler = _UserCodePickler(buffer, registrations if pickle_modules_by_value else None)
        pickler.dump(value)
    return SerializedObject(
        pickle_data=np.frombuffer(buffer.getbuffer(), np.uint8),
        source_archives=[SourceArchive.from_files(root, paths) for root, paths in pickler.paths_by_import_root.items()],
        import_paths=[os.path.abspath(path) for path in sys.path],
    )


class _UserCodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Records the user files that it encounters, and handles the objects that cloudpickle rejects or alters.

    Args:
        registrations: If given, user modules are pickled by value until it is closed.
    """

    def __init__(self, buffer: io.BytesIO, registrations: ExitStack | None) -> None:
        super().__init__(buffer)
        self._registrations = registrations
        self.paths_by_import_root: dict[Path, set[Path]] = defaultdict(set)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return self._reduce_code(value)
        if isinstance(value, FunctionType):
            return self._reduce_function(value)
        if isinstance(value, type):
            return self._reduce_class(value)
        if isinstance(value, ModuleType):
            return self._reduce_module(value)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            # torch refuses to pickle a parametrized module.
            return _create_uninitialized_instance, (type(value),), vars(value)
        if is_traced_module(value):
            return _reduce_traced_module(value)
        if isinstance(value, nn.Module) and type(value).__module__.startswith("torch.ao.") and is_quantized(value):
            # A quantized convolution pickles only its weights, and is then not a valid module.
            return _create_uninitialized_instance, (type(value),), vars(value), None, None, _set_attributes
        if type(value) is _CACHED_FUNCTION_TYPE:
            function_globals = getattr(value.__wrapped__, "__globals__", {})
            if is_user_file(function_globals.get("__file__", "")):
                return _create_cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _reduce_code(self, code: CodeType) -> Any:
        # cloudpickle erases the file name, which debuggers, tracebacks and the code digest need.
        constructor, arguments = self.dispatch_table[CodeType](code)
        return constructor, tuple(code.co_filename if value == "<dynamic-code>" else value for value in arguments)

    def _reduce_function(self, function: FunctionType) -> Any:
        if (function.__module__, function.__qualname__) == ("importlib", "import_module"):
            # While `project_imports` replaces this function, one of its two versions cannot be found by name.
            return getattr, (importlib, "import_module")
        self._register_module(function.__globals__)
        reduced = super().reducer_override(function)
        if isinstance(reduced, tuple):
            _, slot_state = reduced[2]
            slot_state["__globals__"] |= find_dynamic_globals(function)
        return reduced

    def _reduce_class(self, cls: type) -> Any:
        self._register_module(getattr(sys.modules.get(cls.__module__), "__dict__", {}))
        reduced = super().reducer_override(cls)
        if isinstance(reduced, tuple) and reduced[0].__name__ == "_make_skeleton_class":
            # With a tracking id, unpickling in this process would replace the methods of the caller's own class.
            constructor, (metaclass, name, bases, namespace, _tracking_id, extra), *state = reduced
            return constructor, (metaclass, name, bases, namespace, None, extra), *state
        return reduced

    def _reduce_module(self, module: ModuleType) -> Any:
        if module is torch.ops:
            # cloudpickle includes it as a submodule that a function uses, but rejects its type.
            return getattr, (torch, "ops")
        self._register_module(getattr(module, "__dict__", {}))
        if type(module) is ModuleType and sys.modules.get(module.__name__, module) is not module:
            # Pickling by reference would import the other module that has this name.
            members = {name: value for name, value in vars(module).items() if not name.startswith("__")}
            return ModuleType, (module.__name__,), members
        return super().reducer_override(module)

    def _register_module(self, module_globals: dict[str, Any]) -> None:
        """If `module_globals` belongs to a user module, record its file and register it for pickling by value."""
        path = os.path.abspath(str(module_globals.get("__file__")))
        if not is_user_file(path):
            return
        module_name = module_globals["__name__"]
        self.paths_by_import_root[get_import_root(Path(path), module_name)].add(Path(path))
        module = sys.modules.get(module_name)
        is_registered = module_name in cloudpickle.list_registry_pickle_by_value()
        if self._registrations and module and vars(module) is module_globals and not is_registered:
            cloudpickle.register_pickle_by_value(module)
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)


def is_traced_module(value: Any) -> bool:
    """Return whether `value` is an exported or FX-quantized module, of which a copy is an ordinary module."""
    return is_exported_module(value) or (isinstance(value, fx.GraphModule) and is_quantized(value))


def _reduce_traced_module(module: fx.GraphModule) -> Any:
    """Reduce `module` to its tensors and generated code. Its graph cannot be pickled, or differs between processes."""
    state: dict[str, Any] = {
        "_parameters": module._parameters,
        "_buffers": module._buffers,
        "_non_persistent_buffers_set": module._non_persistent_buffers_set,
        "_modules": dict(module._modules),
        BATCH_SIZE_LIMITS_ATTRIBUTE: find_batch_size_limits(module) if is_exported_module(module) else None,
    }
    state |= {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) or name in ("_in_spec", "_out_spec")
    }
    for name, child in module.named_children():
        if isinstance(child, fx.GraphModule):
            state["_modules"][name] = _create_generated_module(*_reduce_traced_module(child)[1])
        elif name == "_guards_fn":
            # The shape checks are a function of the instance, inside a tracing wrapper that cannot be pickled.
            check_shapes = inspect.getclosurevars(child.forward).nonlocals.get("func", child.forward)
            state["_modules"][name] = _create_generated_module(staticmethod(check_shapes), {})
    return _create_generated_module, (type(module).forward, state)


def _create_generated_module(forward: Any, state: dict[str, Any]) -> nn.Module:
    module: nn.Module = type("ExportedModule", (nn.Module,), {"forward": forward})()
    _set_attributes(module, state)
    return module


def _set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def _create_cached_function(function: Any, cache_parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**cache_parameters)(function)


def _create_uninitialized_instance(cls: type) -> Any:
    return object.__new__(cls)
