"""User files that a function imports only when it runs. They are parsed and not executed."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from attacks.core.errors import InputError
from sweep.user_code.code_digest.bytecode import ImportStatement
from sweep.user_code.source_files import is_library_path, is_user_file

_DEFINITION_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def find_imported_files(statement: ImportStatement, importer_path: Path, import_root: Path) -> Iterator[Path]:
    """Yield the user files that `statement` may load, when it is in `importer_path` under `import_root`."""
    if statement.level:
        directories = list(importer_path.parents[statement.level - 1 : statement.level])
    else:
        directories = [import_root, *(Path(path).absolute() for path in sys.path if not is_library_path(path))]
    parts = statement.module_name.split(".") if statement.module_name else []
    candidates = [parts[:length] for length in range(1, len(parts) + 1)]
    candidates += [[*parts, member_name] for member_name in statement.member_names]
    for candidate in candidates:
        stems = [os.path.join(directory, *candidate) for directory in directories]
        paths = (path for stem in stems for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"))
        if path := next(filter(is_user_file, paths), None):
            yield Path(path)


def parse_statements(path: Path) -> list[ast.stmt]:
    """Return the top-level statements that an import of `path` runs, without docstrings. Empty if it is invalid."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:
        return []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITION_TYPES)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return [statement for statement in tree.body if not _is_main_guard(statement)]


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test)


def get_defined_name(statement: ast.stmt) -> str | None:
    """Return the one name that `statement` defines, or None if it may have other effects."""
    if isinstance(statement, _DEFINITION_TYPES) and not statement.decorator_list:
        return statement.name
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant()):
            return name
    return None


def find_statement_names(statement: ast.stmt) -> set[str]:
    """Return the variable, attribute and imported names in `statement`."""
    values = (getattr(node, field, None) for node in ast.walk(statement) for field in ("id", "attr", "name"))
    return {value for value in values if isinstance(value, str)}


def find_statement_imports(statement: ast.stmt) -> Iterator[ImportStatement]:
    """Yield the imports in `statement`, at any depth."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (ImportStatement(alias.name, 0, ()) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield ImportStatement(node.module or "", node.level, tuple(alias.name for alias in node.names))


def check_loaded_constant(statement: ast.stmt, path: Path) -> None:
    """Check that the constant that `statement` assigns has the same value in the loaded module as in `path`.

    Raises:
        InputError: The values differ. Workers import the file, so they would not use the loaded value.
    """
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=file_value)):
            namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
            variables = next((namespace for namespace in namespaces if namespace.get("__file__") == str(path)), {})
            is_equal = repr(variables.get(name, file_value)) == repr(file_value)
            # The module's own functions may reassign it, as with a counter or a cache.
            if not is_equal and not re.search(rf"\bglobal\b.*\b{name}\b", path.read_text(errors="replace")):
                raise InputError(
                    f"{name} in the loaded module differs from its value in {path}. That file is imported inside a"
                    " function, so workers would not see the change; import it at the top of your module"
                )
