"""Makes a task in a class body bind like the function that it wraps."""

import inspect
from collections.abc import Callable
from typing import Any

_INTERNAL_MODULES = (__name__, "ordoq_django.task")


def rewrap_if_classmethod(task: Any, rewrap: Callable[[Any], object]) -> None:
    """If `@classmethod` wraps `task`, replace the attribute with `rewrap(classmethod(func))`.

    This writes to the class body's namespace, which guarantees that `@ordoq_task` also works below
    `@classmethod`. That binds only direct calls, so `enqueue()` would not receive the class.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in _INTERNAL_MODULES:
        frame = frame.f_back
    is_class_body = frame is not None and not frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if frame is not None and is_class_body and "__qualname__" in frame.f_locals:
        frame.f_locals[f"__ordoq_{id(task)}__"] = _ClassmethodRewrapper(task, rewrap)


class _ClassmethodRewrapper:
    """A temporary class attribute whose `__set_name__()` runs when the class is created."""

    def __init__(self, task: Any, rewrap: Callable[[Any], object]) -> None:
        self._task = task
        self._rewrap = rewrap

    def __set_name__(self, owner: type, attribute_name: str) -> None:
        delattr(owner, attribute_name)
        func = self._task.func
        for name, value in list(vars(owner).items()):
            if isinstance(value, classmethod) and value.__func__ is self._task:
                type.__setattr__(owner, name, self._rewrap(classmethod(func)))
