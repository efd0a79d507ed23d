"""A function's code without its comments, docstrings, formatting and line numbers.

Bytecode is used and not source text: a notebook class has no source file, and a file may be edited after its import.
"""

import __future__

import bisect
import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_IGNORED_OPERATIONS = ("NOP", "NOT_TAKEN", "EXTENDED_ARG")
_IGNORED_CLASS_ATTRIBUTES = ("__doc__", "__firstlineno__")
_DYNAMIC_IMPORT_FUNCTIONS = {"import_module", "__import__"}
# Python 3.14 sets this flag if the function has a docstring.
_HAS_DOCSTRING_FLAG = 0x4000000
_FUTURE_ANNOTATIONS_FLAG = __future__.annotations.compiler_flag
# Python 3.13 fuses these operations in pairs, but only within one source line.
_FUSED_OPERATIONS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}


class ImportStatement(NamedTuple):
    """An import statement. `level` is its number of leading dots."""

    module_name: str
    level: int
    member_names: tuple[str, ...]


def normalize_code(code: CodeType) -> list[Any]:
    """Return the signature, instructions and exception handlers of `code` as JSON-serializable values."""
    bytecode = dis.Bytecode(code)
    offsets: list[int] = []
    instructions: list[tuple[str, Any, bool]] = []
    for instruction in bytecode:
        name = instruction.opname.replace("_BORROW", "")
        if name == "STORE_NAME" and instruction.argval in _IGNORED_CLASS_ATTRIBUTES:
            # The previous instruction loads the ignored value.
            offsets.pop()
            instructions.pop()
        elif name in _FUSED_OPERATIONS:
            for single_name, variable in zip(_FUSED_OPERATIONS[name], instruction.argval, strict=True):
                offsets.append(instruction.offset)
                instructions.append((single_name, variable, False))
        elif name not in _IGNORED_OPERATIONS:
            offsets.append(instruction.offset)
            instructions.append((name, instruction.argval, instruction.opcode in dis.hasjrel))

    def get_index(offset: int) -> int:
        return bisect.bisect_left(offsets, offset)

    parameters = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames)
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    return [
        parameters,
        code.co_flags & ~(_HAS_DOCSTRING_FLAG | inspect.CO_NESTED | _FUTURE_ANNOTATIONS_FLAG),
        [(name, get_index(value) if is_jump else _normalize_constant(value)) for name, value, is_jump in instructions],
        [(get_index(handler.start), get_index(handler.end), get_index(handler.target)) for handler in handlers],
    ]


def _normalize_constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return normalize_code(value)
    # The iteration order of a set differs between processes.
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def find_global_names(code: CodeType) -> list[str]:
    """Return the global variables that `code` and its nested functions read."""
    instructions = _iterate_instructions(code)
    names = (instruction.argval for instruction in instructions if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return list(dict.fromkeys(names))


def find_referenced_names(code: CodeType) -> set[str]:
    """Return the global names, attribute names and string constants in `code` and its nested functions."""
    return {
        instruction.argval
        for instruction in _iterate_instructions(code)
        if isinstance(instruction.argval, str)
        and (instruction.opcode in dis.hasname or instruction.opcode in dis.hasconst)
    }


def find_imports(code: CodeType) -> list[ImportStatement]:
    """Return the imports that `code` performs when it runs. With `import_module`, any string may name a module."""
    instructions = list(_iterate_instructions(code))
    # The two instructions before IMPORT_NAME load the level and the member names.
    imports = [
        ImportStatement(instruction.argval, instructions[index - 2].argval, instructions[index - 1].argval or ())
        for index, instruction in enumerate(instructions)
        if instruction.opname == "IMPORT_NAME"
    ]
    names = find_referenced_names(code)
    if names & _DYNAMIC_IMPORT_FUNCTIONS:
        imports += [
            ImportStatement(name, 0, ()) for name in sorted(names) if all(map(str.isidentifier, name.split(".")))
        ]
    return imports


def find_dynamic_getattr_objects(code: CodeType) -> list[str]:
    """Return the object of each `getattr` whose attribute name is computed: its global name, or else ''."""
    instructions = [instruction for instruction in _iterate_instructions(code) if instruction.opname != "PUSH_NULL"]
    object_names = []
    for index, instruction in enumerate(instructions):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval == "getattr":
            object_load, *following_instructions = instructions[index + 1 :]
            operations = [following.opname for following in following_instructions]
            operations = list(itertools.dropwhile(lambda operation: operation == "LOAD_ATTR", operations))
            # A constant name is directly followed by the call, or by a default value and the call.
            if not (operations[:1] == ["LOAD_CONST"] and "CALL" in operations[1:3]):
                object_names.append(object_load.argval if object_load.opname == "LOAD_GLOBAL" else "")
    return object_names
