"""Resolves the dotted paths in stored jobs, which are untrusted."""

import importlib
import importlib.util
import inspect
import re
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.text import format_value_safely
from .validation import NotLoadableError

_PATH_PATTERN = re.compile(r"[\w-]+(\.[\w-]+)*(:\w+(\.\w+)*)?")
_MISSING = sentinel("MISSING")


class PathNotFoundError(NotLoadableError):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path[:150]} does not exist")


def resolve_path(path: str) -> Any:
    """Return the object at `module.name` or `module:name`, or raise `NotLoadableError`."""
    if not _PATH_PATTERN.fullmatch(path):
        raise PathNotFoundError(path)
    module_name, _, qualified_name = path.partition(":")
    names = qualified_name.split(".")
    if not qualified_name:
        module_name, *names = path.split(".")
    owner: Any = import_module(module_name)
    while not qualified_name and len(names) > 1 and _has_submodule(owner, names[0]):
        owner = import_module(f"{owner.__name__}.{names.pop(0)}")
    for name in names:
        if (owner := _get_member(owner, name)) is _MISSING:
            raise PathNotFoundError(path)
    return owner


def import_module(name: str) -> ModuleType:
    """Import `name` if it is the project's own code or belongs to a library that is in use."""
    parts = name.split(".")
    if not _PATH_PATTERN.fullmatch(name) or any(part.startswith("__") for part in parts):
        raise PathNotFoundError(name)
    if name not in sys.modules and _is_unused_library(parts[0]):
        raise NotLoadableError(
            f"{name} is in a library that this process has not imported. Import it at start-up"
        )
    try:
        return importlib.import_module(name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A module can even call `sys.exit()`.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise PathNotFoundError(name) from None
        raise _make_import_error(name, error) from None


def _make_import_error(name: str, error: BaseException) -> NotLoadableError:
    message = format_value_safely(error)
    return NotLoadableError(f"importing {name} raised {type(error).__name__}: {message}")


def _is_unused_library(package: str) -> bool:
    # Importing some standard modules has side effects, such as opening a browser.
    if package in sys.stdlib_module_names:
        return True
    if package in sys.modules or (spec := importlib.util.find_spec(package)) is None:
        return False
    location = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    is_installed = bool({"site-packages", "dist-packages"} & set(location.parts))
    return is_installed or location.is_relative_to(sysconfig.get_path("stdlib"))


def _has_submodule(module: ModuleType, name: str) -> bool:
    full_name = f"{module.__name__}.{name}"
    if full_name in sys.modules:
        return True
    return "__path__" in vars(module) and importlib.util.find_spec(full_name) is not None


def _get_member(owner: object, name: str) -> object:
    """Return a member of a module or a class. Neither a property nor a lazy object is evaluated."""
    if name.startswith("__"):
        return _MISSING
    if issubclass(type(owner), type):
        member = inspect.getattr_static(owner, name, _MISSING)
        return member.__func__ if issubclass(type(member), classmethod | staticmethod) else member
    if not issubclass(type(owner), ModuleType):
        return _MISSING
    try:
        return getattr(owner, name, _MISSING)
    except Exception as error:  # A lazy import has failed.
        raise _make_import_error(name, error) from None
