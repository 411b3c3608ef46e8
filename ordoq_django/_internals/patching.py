"""Helpers that raise an error if another project's internals have changed."""

import functools
from collections.abc import Callable
from typing import Any


class InternalsChanged(RuntimeError):
    def __init__(self, description: str) -> None:
        super().__init__(
            f"Ordoq relies on {description}, which the installed version does not have. Upgrade "
            "ordoq-django, or downgrade that dependency to its previous version."
        )


def assert_internals(condition: object, description: str) -> None:
    if not condition:
        raise InternalsChanged(description)


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of the method `name` of `owner` to `wrapper(original, ...)`."""
    original: Any = getattr(owner, name, None)
    label = getattr(owner, "__name__", type(owner).__name__)
    assert_internals(callable(original), f"{label}.{name}()")

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call_wrapper)
