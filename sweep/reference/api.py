"""Generate docs/api.md from the signatures and docstrings of the public names."""

import ast
import dataclasses
import importlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from attacks import ATTACKS, Attack
from sweep.reference.docstrings import format_docstring

# Maps each public module to its public names, or to None if those are its `__all__`.
_PUBLIC_MODULES = {
    "sweep": None,
    "attacks": None,
    "analysis": None,
    "analysis.figures": None,
    "analysis.report": ["write_report"],
    "analysis.export": ["export"],
    "analysis.tables": ["readable"],
}
# A constant has no docstring at run time.
_CONSTANT_DESCRIPTIONS = {"attacks.ATTACKS": "Maps the name of each attack in a config to its class."}
_MAX_LINE_LENGTH = 120


@dataclasses.dataclass(frozen=True)
class ApiEntry:
    """A public constant, function, class, method or property.

    Attributes:
        qualified_name: The dotted path through which users access it.
        signature: Its declaration in Python syntax, or an empty string for a constant.
        docstring: Its dedented docstring.
        parameter_names: The parameters that the `Args` section of `docstring` must describe.
        is_member: Whether it belongs to the preceding class.
    """

    qualified_name: str
    signature: str
    docstring: str
    parameter_names: tuple[str, ...] = ()
    is_member: bool = False


def collect_api_entries() -> dict[str, list[ApiEntry]]:
    """Return the entries of each public module, in alphabetical order with each class followed by its members."""
    entries: dict[str, list[ApiEntry]] = {}
    for module_name, public_names in _PUBLIC_MODULES.items():
        module = importlib.import_module(module_name)
        entries[module_name] = []
        for name in sorted(public_names or module.__all__, key=str.lower):
            entries[module_name] += _describe_object(f"{module_name}.{name}", getattr(module, name))
    return entries


def format_api_reference() -> str:
    """Return the content of docs/api.md."""
    blocks = ["# Python API reference", "Generated from the source by `python -m sweep.reference.api > docs/api.md`."]
    for module_name, entries in collect_api_entries().items():
        blocks.append(f"## Module `{module_name}`")
        for entry in entries:
            blocks.append(f"{'####' if entry.is_member else '###'} `{entry.qualified_name}`")
            if entry.signature:
                blocks.append(f"```python\n{entry.signature}\n```")
            blocks.append(format_docstring(entry.docstring))
    return "\n\n".join(blocks)


def _describe_object(qualified_name: str, value: Any) -> Iterator[ApiEntry]:
    if not callable(value):
        yield ApiEntry(qualified_name, "", _CONSTANT_DESCRIPTIONS[qualified_name])
    elif not inspect.isclass(value):
        yield _describe_function(qualified_name, value)
    elif issubclass(value, Attack) and value in ATTACKS.values():
        yield _describe_attack(qualified_name, value)
    else:
        yield _describe_class(qualified_name, value)
        yield from _describe_members(qualified_name, value)


def _describe_function(qualified_name: str, function: Callable[..., Any], is_member: bool = False) -> ApiEntry:
    definition = _parse_definition(function)
    parameters = _format_parameters(definition)
    return_annotation = f" -> {ast.unparse(definition.returns)}" if definition.returns else ""
    signature = _format_signature(f"def {definition.name}", parameters, return_annotation)
    docstring = inspect.cleandoc(function.__doc__ or "")
    return ApiEntry(qualified_name, signature, docstring, _get_parameter_names(function), is_member)


def _describe_attack(qualified_name: str, attack_class: type[Attack]) -> ApiEntry:
    """The settings reference has the complete docstring of an attack, and describes its parameters."""
    parameters = [f"{field.name}={field.default!r}" for field in dataclasses.fields(attack_class)]
    signature = _format_signature(f"class {attack_class.__name__}", ["*", *parameters])
    summary = inspect.cleandoc(attack_class.__doc__ or "").partition("\n\n")[0]
    link = f"[`{attack_class.name}`](reference.md#attack-{attack_class.name})"
    return ApiEntry(qualified_name, signature, f"{summary}\n\nSee {link} for the algorithm and its settings.")


def _describe_class(qualified_name: str, public_class: type) -> ApiEntry:
    declaration = f"class {public_class.__name__}"
    docstring = inspect.cleandoc(public_class.__doc__ or "")
    constructor = vars(public_class).get("__init__")
    if issubclass(public_class, Exception):
        base_names = [base.__name__ for base in public_class.__bases__]
        return ApiEntry(qualified_name, _format_signature(declaration, base_names), docstring)
    if constructor is None or dataclasses.is_dataclass(public_class):
        return ApiEntry(qualified_name, declaration, docstring)
    _self, *parameters = _format_parameters(_parse_definition(constructor))
    signature = _format_signature(declaration, parameters)
    docstring += "\n\n" + inspect.cleandoc(constructor.__doc__ or "")
    return ApiEntry(qualified_name, signature, docstring.strip(), _get_parameter_names(constructor))


def _describe_members(class_name: str, public_class: type) -> Iterator[ApiEntry]:
    for name, member in vars(public_class).items():
        if name.startswith("_") and name != "__call__":
            continue
        qualified_name = f"{class_name}.{name}"
        if isinstance(member, property | cached_property):
            getter: Any = member.fget if isinstance(member, property) else member.func
            entry = _describe_function(qualified_name, getter, is_member=True)
            yield dataclasses.replace(entry, signature=f"@property\n{entry.signature}")
        elif inspect.isroutine(member):
            yield _describe_function(qualified_name, inspect.unwrap(member), is_member=True)


def _parse_definition(function: Callable[..., Any]) -> ast.FunctionDef:
    """Unlike `inspect.signature`, the source keeps type aliases, and does not depend on library versions."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def _get_parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    nodes = ast.walk(_parse_definition(function).args)
    return tuple(node.arg for node in nodes if isinstance(node, ast.arg) and node.arg not in ("self", "cls"))


def _format_parameters(definition: ast.FunctionDef) -> list[str]:
    arguments = definition.args
    positional = [*arguments.posonlyargs, *arguments.args]
    missing_defaults = [None] * (len(positional) - len(arguments.defaults))
    parameters = list(map(_format_parameter, positional, [*missing_defaults, *arguments.defaults]))
    if arguments.posonlyargs:
        parameters.insert(len(arguments.posonlyargs), "/")
    if arguments.vararg:
        parameters.append(f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(_format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")
    return parameters


def _format_parameter(parameter: ast.arg, default: ast.expr | None) -> str:
    return ast.unparse(parameter) if default is None else f"{ast.unparse(parameter)} = {ast.unparse(default)}"


def _format_signature(declaration: str, parameters: list[str], suffix: str = "") -> str:
    signature = f"{declaration}({', '.join(parameters)}){suffix}"
    if len(signature) <= _MAX_LINE_LENGTH:
        return signature
    return "\n".join([f"{declaration}(", *(f"    {parameter}," for parameter in parameters), f"){suffix}"])


if __name__ == "__main__":
    print(format_api_reference())
