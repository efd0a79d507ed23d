"""Traversing the objects, user functions and global values that a model or attack can reach."""

import argparse
import ast
import copyreg
import hashlib
import os
import random
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from sweep.identity import compute_digest, compute_tensor_digest
from sweep.user_code.code_digest import bytecode, deferred_imports, public_interface
from sweep.user_code.serialization import find_dynamic_globals
from sweep.user_code.source_files import get_import_root, is_library_path, is_user_module

# The end of the label of the entry for the default values that an `Attack` subclass declares.
DECLARED_DEFAULTS_LABEL_SUFFIX = ", default settings"

_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_SCALAR_TYPES = (bool, int, float, complex, range, slice)
_IGNORED_MEMBERS = ("__annotate_func__", "__annotate__", "_abc_impl")
_DYNAMIC_LOOKUP_NAMES = {"attrgetter", "methodcaller", "vars", "__dict__"}
_HEAP_TYPE_FLAG = 1 << 9

# An owner's `id` and a name. It is valid only while the owner is alive.
EntryKey = tuple[int, str]


@dataclass(frozen=True)
class DigestEntry:
    """One function body, variable or attribute. `label` names it in messages, and is None for a library object's."""

    key: EntryKey
    label: str | None
    digest: str


class ObjectGraph:
    """Describes everything reachable from a root object as a list of entries, in a reproducible order.

    Library code is described by its name alone. A member of a user class or module counts only if reachable code
    references its name, so that an edit to an unrelated function changes no entry. The entry names and descriptions
    are hashed, so they are part of the results format.

    Args:
        project_directory: Paths under it are described relative to it.
        hashed_tensors: Tensors that another digest covers.
        ignored_keys: Entries to omit.
        user_package: An installed package that counts as user code.

    Attributes:
        referenced_names: The global names, attribute names and strings in the reachable user code.
        library_names: The top-level packages of the reachable library code.
        generators: The reachable random number generators.
    """

    def __init__(
        self,
        project_directory: Path,
        hashed_tensors: Collection[Tensor] = (),
        ignored_keys: Collection[EntryKey] = (),
        user_package: str | None = None,
    ) -> None:
        self._hashed_tensor_ids = set(map(id, hashed_tensors))
        self._project_pattern = re.compile(f"^{re.escape(str(project_directory.resolve()))}(?=/|$)")
        self._ignored_keys = ignored_keys
        self._user_package = user_package
        # References persist between traversals, so that an unchanged entry keeps its digest. Storing the object
        # prevents the reuse of its id.
        self._references: dict[int, tuple[Any, str]] = {}
        self._reference_counts = Counter[str]()
        self._parse_file = cache(deferred_imports.parse_statements)
        self._has_dynamic_getattr = False
        self._generated_method_owners: dict[FunctionType, type] = {}
        self.referenced_names: set[str] = set()
        self.library_names: set[str] = set()
        self.generators: list[Any] = []

    def collect_entries(self, root: Any) -> list[DigestEntry]:
        """Return the entries of everything that `root` can reach, in breadth-first order."""
        self._entries: list[DigestEntry] = []
        self._visited: set[int | Path] = set()
        self._queue: deque[Any] = deque()
        self._ancestor_container_ids: set[int] = set()
        # Each member is added only if its name is referenced. A member with an empty name is always added.
        self._optional_members: list[tuple[str, Callable[[], None]]] = []
        self._add_entry(None, "root", root, None)
        while True:
            while self._queue:
                self._expand_object(self._queue.popleft())
            members = self._optional_members
            self._optional_members = []
            has_dynamic_lookup = self._has_dynamic_getattr or bool(self.referenced_names & _DYNAMIC_LOOKUP_NAMES)
            has_new_member = False
            for name, add_member in members:
                if not name or has_dynamic_lookup or name in self.referenced_names:
                    add_member()
                    has_new_member = True
                else:
                    self._optional_members.append((name, add_member))
            if not has_new_member:
                return self._entries

    def _add_entry(self, owner: Any, name: str, value: Any, label: str | None) -> None:
        if (key := (id(owner), name)) not in self._ignored_keys:
            self._entries.append(DigestEntry(key, label, compute_digest(name, self._describe_value(value))))

    def _describe_value(self, value: Any) -> Any:
        """Return JSON-serializable data for a value, or a reference for an object that has entries of its own."""
        value_type = type(value)
        if isinstance(value, os.PathLike) or value_type is str:
            # A project keeps its identity when it is moved.
            return repr(self._project_pattern.sub(".", os.fsdecode(value)))
        if value is None or value_type in _SCALAR_TYPES or isinstance(value, np.generic):
            return repr(value)
        if value_type in (bytes, bytearray):
            return hashlib.sha256(value).hexdigest()
        if nn.parameter.is_lazy(value):
            return "uninitialized"
        if isinstance(value, Tensor):
            omits_content = id(value) in self._hashed_tensor_ids or value.is_meta
            content = None if omits_content else compute_tensor_digest([value])
            return [str(value.dtype), list(value.shape), content]
        if isinstance(value, np.ndarray):
            elements = value.tolist() if value.dtype.hasobject else value.tobytes()
            return [str(value.dtype), value.shape, self._describe_value(elements)]
        if value_type is torch.device:
            return value_type.__name__
        if isinstance(value, _GENERATOR_TYPES):
            if value not in self.generators:
                self.generators.append(value)
            return value_type.__name__
        if value_type in (tuple, list, dict, set, frozenset):
            return self._describe_container(value)
        if value_type is MethodType:
            return [self._describe_value(value.__func__), self._describe_value(value.__self__)]
        if value_type is BuiltinFunctionType:
            owner = value.__self__
            return [value.__name__, None if isinstance(owner, ModuleType | type) else self._describe_value(owner)]
        return self._get_library_name(value) or self._get_reference(value)

    def _describe_container(self, container: Any) -> Any:
        if id(container) in self._ancestor_container_ids:
            return "cycle"
        self._ancestor_container_ids.add(id(container))
        items = container.items() if isinstance(container, dict) else container
        if isinstance(container, set | frozenset):
            items = sorted(container, key=repr)
        descriptions = list(map(self._describe_value, items))
        self._ancestor_container_ids.remove(id(container))
        return descriptions

    def _get_library_name(self, value: Any) -> str | None:
        """Return the name of a library's module, class or top-level function, and None for any other value."""
        is_library_class = isinstance(value, type) and not self._is_user_class(value)
        is_library_function = isinstance(value, FunctionType) and not self._is_user_function(value)
        if isinstance(value, ModuleType) and not self._is_user_module(value):
            module_name = name = str(vars(value).get("__name__"))
        elif is_library_class or (is_library_function and not value.__closure__):
            module_name = str(value.__module__)
            name = public_interface.get_definition_name(value)
        else:
            return None
        package_name = module_name.partition(".")[0]
        self.library_names.add(package_name)
        return f"{package_name}:{name}"

    def _get_reference(self, value: Any) -> str:
        if id(value) not in self._references:
            type_name = type(value).__name__
            self._reference_counts[type_name] += 1
            self._references[id(value)] = (value, f"{type_name} {self._reference_counts[type_name]}")
        if id(value) not in self._visited:
            self._visited.add(id(value))
            self._queue.append(value)
        return self._references[id(value)][1]

    def _is_in_user_package(self, module_name: Any) -> bool:
        return str(module_name).partition(".")[0] == self._user_package

    def _is_user_module(self, module: ModuleType) -> bool:
        return is_user_module(module) or self._is_in_user_package(vars(module).get("__name__"))

    def _is_user_function(self, function: FunctionType) -> bool:
        path = function.__code__.co_filename
        is_library = is_library_path(path) or path.startswith("<frozen")
        return not is_library or self._is_in_user_package(function.__globals__.get("__name__"))

    def _is_user_class(self, cls: type) -> bool:
        if not cls.__flags__ & _HEAP_TYPE_FLAG:
            return False
        # A user module is removed from `sys.modules` after its import, and may be named like a library.
        module = sys.modules.get(cls.__module__)
        return module is None or self._is_user_module(module) or not hasattr(module, cls.__qualname__.split(".")[0])

    def _expand_object(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._expand_function(value)
        elif isinstance(value, type):
            self._expand_class(value)
        elif isinstance(value, ModuleType):
            file_name = os.path.basename(vars(value).get("__file__") or value.__name__)
            for name, member in sorted(vars(value).items()):
                if not name.startswith("__"):
                    add_member = partial(self._add_entry, value, name, member, f"{file_name}: {name}")
                    self._optional_members.append((name, add_member))
        else:
            self._expand_instance(value)

    def _expand_function(self, function: FunctionType) -> None:
        code = function.__code__
        is_user_code = self._is_user_function(function)
        file_name = _get_file_name(function)
        label = f"{file_name}: {code.co_qualname}" if is_user_code else None
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # An empty cell raises ValueError.
            with suppress(ValueError):
                self._add_entry(function, name, cell.cell_contents, f"{label}, variable {name}" if label else None)
        if not is_user_code:
            self._add_entry(function, "def", code.co_qualname, None)
            return
        attack_class = self._generated_method_owners.get(function)
        if attack_class is None:
            self._add_entry(function, "def", compute_digest(bytecode.normalize_code(code)), label)
            self._add_entry(function, "default values", (function.__defaults__, function.__kwdefaults__), label)
        elif code.co_name == "__init__":
            self._add_declared_defaults(attack_class, function)
        self.referenced_names |= bytecode.find_referenced_names(code)
        for name, value in sorted(vars(function).items()):
            self._add_entry(function, f"attribute {name}", value, label)
        for name in bytecode.find_dynamic_getattr_objects(code):
            owner = function.__globals__.get(name)
            self._has_dynamic_getattr |= not isinstance(owner, ModuleType) or self._is_user_module(owner)
        global_values = {name: function.__globals__.get(name) for name in bytecode.find_global_names(code)}
        for name, value in (global_values | find_dynamic_globals(function)).items():
            if name in function.__globals__ and not name.startswith("__"):
                self._add_entry(function, f"global {name}", value, f"{file_name}: {name}")
        path = Path(code.co_filename).absolute()
        for statement in bytecode.find_imports(code):
            self._add_import(statement, path, get_import_root(path, str(function.__globals__.get("__name__"))))

    def _add_declared_defaults(self, attack_class: type, constructor: FunctionType) -> None:
        library_base = next(base for base in attack_class.__mro__ if not self._is_user_class(base))
        defaults = public_interface.find_declared_defaults(constructor, library_base)
        label = _get_class_label(attack_class) + DECLARED_DEFAULTS_LABEL_SUFFIX
        self._add_entry(constructor, "default values", defaults, label)

    def _add_import(self, statement: bytecode.ImportStatement, importer_path: Path, import_root: Path) -> None:
        def add_statement(node: ast.stmt, path: Path, name: str | None) -> None:
            self._add_entry(node, "statement", ast.dump(node), f"{path.name}: {name or 'top-level code'}")
            deferred_imports.check_loaded_constant(node, path)
            names = deferred_imports.find_statement_names(node)
            self.referenced_names |= names
            self._has_dynamic_getattr |= "getattr" in names
            for nested_import in deferred_imports.find_statement_imports(node):
                self._add_import(nested_import, path, import_root)

        for path in deferred_imports.find_imported_files(statement, importer_path, import_root):
            if path not in self._visited:
                self._visited.add(path)
                for node in self._parse_file(path):
                    name = deferred_imports.get_defined_name(node)
                    self._optional_members.append((name or "", partial(add_statement, node, path, name)))

    def _expand_class(self, cls: type) -> None:
        prefix = _get_class_label(cls)
        self._add_entry(cls, "base classes", cls.__bases__, prefix)
        self._generated_method_owners |= dict.fromkeys(public_interface.find_generated_methods(cls), cls)
        # pydantic moves the defaults out of the class attributes.
        for name, field in vars(cls).get("__pydantic_fields__", {}).items():
            self._add_entry(cls, name, (field.default, field.default_factory), f"{prefix}.{name}")
        library_bases = [base for base in cls.__mro__ if not self._is_user_class(base)]
        for name, member in sorted(vars(cls).items()):
            is_special = name.startswith("__") and name.endswith("__")
            if name in _IGNORED_MEMBERS or (is_special and not isinstance(member, FunctionType | staticmethod)):
                continue
            # A library can call special methods and overrides without user code referencing them.
            is_required = is_special or any(hasattr(base, name) for base in library_bases)
            add_member = partial(self._add_entry, cls, name, _unwrap_descriptor(member), f"{prefix}.{name}")
            self._optional_members.append(("" if is_required else name, add_member))

    def _expand_instance(self, instance: Any) -> None:
        cls = type(instance)
        prefix = _get_class_label(cls) if self._is_user_class(cls) else None
        self._add_entry(instance, "class", cls, prefix)
        for name, value in _iterate_attributes(instance):
            if cls in (argparse.Namespace, SimpleNamespace):
                # The model does not read most command-line arguments of a script.
                self._optional_members.append((name, partial(self._add_entry, instance, name, value, f"option {name}")))
            else:
                self._add_entry(instance, name, value, f"{prefix}, attribute {name}" if prefix else None)


def _iterate_attributes(instance: Any) -> Iterator[tuple[str, Any]]:
    """Yield the state of `instance` as names and values."""
    state = getattr(instance, "__dict__", {})
    if isinstance(instance, nn.Module):
        state = public_interface.get_module_state(instance)
        yield from ((name.lstrip("_"), dict(state[name])) for name in _MODULE_CONTAINERS)
        # The keys of hooks come from a process-wide counter.
        yield "hooks", [list(state[name].values()) for name in _MODULE_HOOKS]
        state = {name: value for name, value in state.items() if name not in _BASE_MODULE_ATTRIBUTES}
    elif OmegaConf.is_config(instance):
        # A node refers to its parent, which holds unrelated settings.
        yield "values", OmegaConf.to_container(instance, resolve=True)
        return
    elif isinstance(reduced := _reduce_object(instance), str):
        yield "name", reduced
    elif reduced:
        # A worker receives the pickled state, which omits caches and includes values that are not in `__dict__`.
        constructor, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if not (isinstance(state, dict) and all(isinstance(name, str) for name in state)):
            state = {"state": state}
        state = public_interface.select_public_state(instance, state)
        yield "contents", (constructor, arguments, list(items or ()), list(pairs or ()))
    yield from sorted(state.items())


def _reduce_object(instance: Any) -> Any:
    """Return the result of the pickle protocol, or None if `instance` cannot be pickled."""
    with suppress(Exception):
        reducer = copyreg.dispatch_table.get(type(instance))
        return reducer(instance) if reducer else instance.__reduce_ex__(4)
    return None


def _unwrap_descriptor(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, cached_property):
        return member.func
    return (member.fget, member.fset) if isinstance(member, property) else member


def _get_file_name(function: FunctionType) -> str:
    """Return the name of the function's file. A notebook cell's changes between sessions, so it is not used."""
    return os.path.basename(function.__globals__.get("__file__") or str(function.__module__))


def _get_class_label(cls: type) -> str:
    methods = (member for member in map(_unwrap_descriptor, vars(cls).values()) if isinstance(member, FunctionType))
    file_names = (_get_file_name(method) for method in methods if not is_library_path(method.__code__.co_filename))
    return f"{next(file_names, cls.__module__)}: {cls.__qualname__}"
