"""The definition of an `@ordoq_task`, and the lookup of tasks by dotted path."""

import contextlib
import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..config.triggers import Trigger
from ..core.errors import InvalidJob
from ..core.records import JobRecord
from ..serialization import imports
from ..serialization.validation import NotLoadableError

_TASKS_API_MODULES = ("django.tasks.base", "django_tasks.base")


class TaskDefinition:
    func: Callable[..., Any]
    path: str
    options: Mapping[str, Any]
    resume: Callable[..., JobRecord]  # Creates the job for a row, given its stored options.
    create_occurrence_job: Callable[..., JobRecord]

    @property
    def trigger(self) -> Trigger | None:
        return self.options.get("cron") or self.options.get("every")

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.options.get("aliases", ())  # type: ignore[no-any-return]


class UnknownTaskError(NotLoadableError):
    def __init__(self) -> None:
        super().__init__("this release has no such task. If it was renamed, set aliases= on it")


tasks_by_alias: dict[str, TaskDefinition] = {}


def get_signature(func: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return the signature of `func`, even if an annotation has an undefined name."""
    return inspect.signature(
        func, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
    )


def find_signature_error(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str | None:
    """Return the reason why `func` cannot be called with these arguments, or None if it can."""
    # A context manager that is used as a decorator, such as `atomic`, passes every argument on.
    while getattr(func, "__globals__", None) is vars(contextlib) and hasattr(func, "__wrapped__"):
        func = func.__wrapped__
    try:
        # Do not follow other decorators, which may supply or consume arguments.
        get_signature(func, follow_wrapped=False).bind(*args, **kwargs)
    except ValueError:  # Some built-ins have no signature.
        pass
    except TypeError as error:
        return str(error)
    return None


def find_call_error(task: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    """Return which function of `task` cannot accept a stored job's arguments and why, or None."""
    context = (None,) if getattr(task, "takes_context", False) else ()
    if reason := find_signature_error(task.func, *context, *args, **kwargs):
        return f"its signature: {reason}"
    hook = task.options.get("on_failure") if isinstance(task, TaskDefinition) else None
    if hook is not None and (reason := find_signature_error(hook, None, *args, **kwargs)):
        return f"its on_failure: {reason}"
    return None


def resolve_path(path: str) -> object:
    """Return the object at the dotted `path`, or None."""
    with suppress(NotLoadableError):
        return imports.resolve_path(path)
    return None


def is_importable(task: TaskDefinition) -> bool:
    resolved = resolve_path(task.path)
    return isinstance(resolved, TaskDefinition) and resolved.func is task.func


def find_task(path: str) -> TaskDefinition:
    """Return the `@ordoq_task` at `path`. This keeps a stored job from calling other objects."""
    resolved = find_any_task(path)
    if not isinstance(resolved, TaskDefinition):
        raise InvalidJob(
            f"{path} is not an @ordoq_task that another process can import. Define the task at "
            "the top level of a module, and do not assign it to another name."
        )
    return resolved


def find_import_error(path: str, func: object) -> str | None:
    """Return an error message unless `path` imports the task of `func` in another process."""
    if getattr(find_any_task(path), "func", None) is not func:
        return "another process cannot import its task by name"
    return None


def find_any_task(path: str) -> Any:
    """Return the `@ordoq_task` or `@task` that has `path` as its path or alias, or None."""
    with suppress(NotLoadableError):
        return load_task(path)
    return None


def load_task(*paths: str) -> Any:
    """Return the first task that one of `paths` refers to, or raise `NotLoadableError`."""
    import_error = None
    for path in paths:
        resolved = None
        try:
            resolved = imports.resolve_path(path)
        except imports.PathNotFoundError:
            pass
        except NotLoadableError as error:
            import_error = import_error or error
        # `isinstance()` would evaluate a lazy object.
        if any(
            cls is TaskDefinition
            or (cls.__name__ == "Task" and cls.__module__ in _TASKS_API_MODULES)
            for cls in type(resolved).__mro__
        ):
            return resolved
        if path in tasks_by_alias:
            return tasks_by_alias[path]
    raise import_error or UnknownTaskError
