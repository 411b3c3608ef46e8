"""The paths by which stored jobs refer to context variables."""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from .._internals import asgiref
from . import imports
from .validation import NotLoadableError

# These modules' variables have carriers, or are meaningless in another process.
_EXCLUDED_MODULES = ("ordoq_django.", "auditlog.context", "sentry_sdk", "asgiref", "opentelemetry")


@lru_cache(maxsize=1000)
def find_defining_path(variable: ContextVar[Any]) -> str | None:
    """Return `module:attribute` where `variable` is created, or None if it is not stored.

    The path through a module that only imports `variable` would break when that import changes.
    """
    if variable.name in asgiref.VARIABLES or variable.name.startswith(("structlog_", "ordoq.")):
        return None
    paths = [path for path, candidate in _iter_variables() if candidate is variable]
    if not paths or any(path.startswith(_EXCLUDED_MODULES) for path in paths):
        return None
    # Without source code, rely on `sys.modules` listing a module before those that import it.
    return next(filter(_is_assigned_a_call, paths if len(paths) > 1 else ()), paths[0])


def _iter_variables() -> Iterator[tuple[str, ContextVar[Any]]]:
    for name, module in sys.modules.copy().items():
        for attribute, value in list(getattr(module, "__dict__", {}).items()):
            if type(value) is ContextVar and "__main__" not in name:
                yield f"{name}:{attribute}", value


def _is_assigned_a_call(path: str) -> bool:
    module_name, attribute = path.split(":")
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module_name]))
    except OSError, TypeError, SyntaxError, KeyError:
        return False
    return any(
        isinstance(target, ast.Name) and target.id == attribute
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Call)
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
    )


def load_variable(path: str) -> ContextVar[Any]:
    variable = imports.resolve_path(path)
    if type(variable) is not ContextVar or path.startswith(_EXCLUDED_MODULES):
        raise NotLoadableError(f"{path} is not a context variable")
    return variable


def correct_imported_path(path: str) -> str:
    """Return a path that resolves, given that of a module that may have dropped its import.

    The variable must be the only one that a loaded module has under the same attribute name.
    """
    try:
        load_variable(path)
    except NotLoadableError:
        suffix = f":{path.partition(':')[2]}"
        matches = {variable for found, variable in _iter_variables() if found.endswith(suffix)}
        if len(matches) == 1:
            return find_defining_path(matches.pop()) or path
    return path
