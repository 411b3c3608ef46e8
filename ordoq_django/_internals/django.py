"""Access to Django's private startup state, requests, signals, tasks and mail settings."""

from collections.abc import Callable, Mapping
from typing import Any

from django.apps import apps
from django.apps.registry import Apps
from django.conf import settings
from django.core.cache import caches
from django.core.checks import mail as mail_checks
from django.core.handlers.wsgi import LimitedStream
from django.dispatch import Signal
from django.http import HttpRequest
from django.utils.functional import LazyObject, empty

from .patching import assert_internals, wrap_method


def has_setup_started() -> bool:
    """Return True if `django.setup()` has started or finished."""
    return apps.loading


def is_app_missing(name: str) -> bool:
    """Return True if the app `name` is not installed. Return False until the apps are loaded."""
    return apps.apps_ready and not apps.is_installed(name)


def wait_for_apps() -> None:
    if not apps.ready:
        apps.ready_event.wait()


def create_empty_app_registry() -> Apps:
    return Apps()


def is_request_stream(cls: type) -> bool:
    return issubclass(cls, LimitedStream)


def get_wrapped_value(lazy: LazyObject[Any]) -> object:
    """Return the object that `lazy` wraps, or Django's `empty` if it is not yet evaluated."""
    return vars(lazy)["_wrapped"]


def is_safe_to_evaluate(lazy: LazyObject[Any]) -> bool:
    """Return True if `lazy` is already evaluated, or was created by Ordoq or by a middleware, as
    `request.user` is."""
    factory = vars(lazy).get("_setupfunc")
    module = getattr(getattr(factory, "func", factory), "__module__", None) or ""
    return (
        get_wrapped_value(lazy) is not empty
        or "middleware" in module
        or module.startswith("ordoq_")
    )


def is_body_read(request: HttpRequest) -> bool:
    """Return True if reading the body of `request` has started."""
    return getattr(request, "_read_started", True)  # A bare `HttpRequest` has no body stream.


def wrap_cache_client_creation(wrapper: Callable[..., Any]) -> None:
    """Route cache client creation through `wrapper(original, alias)`.

    Guarantees that a worker does not open a new cache connection for each job.
    """
    wrap_method(caches, "create_connection", wrapper)


def has_receivers(signal: Signal) -> bool:
    """Return True if `signal` has receivers. `has_listeners()` costs as much as sending."""
    return bool(signal.receivers)


def has_only_receiver(signal: Signal, receiver: object) -> bool:
    entries = signal.receivers
    return len(entries) == 1 and entries[0][0][0] == id(receiver)


def get_builtin_receiver(task_signals: Any, name: str) -> object:
    """Return Django's built-in receiver of the Tasks API signal `name`, which only logs."""
    return getattr(task_signals, f"log_{name}")


def get_tasks_logger(task_signals: Any) -> Any:
    return task_signals.logger


def set_result_id(task_result: object, result_id: str) -> None:
    """Guarantees that `enqueue()` returns the initial status without building a second result."""
    object.__setattr__(task_result, "id", result_id)


def set_return_value(task_result: object, value: object) -> None:
    """Guarantees that a result has its `return_value`, which the constructor does not accept."""
    assert_internals(hasattr(task_result, "_return_value"), "TaskResult._return_value")
    object.__setattr__(task_result, "_return_value", value)


def create_unvalidated_class(task_class: type) -> type:
    """Return a subclass of `task_class` that skips validation by the task's backend.

    Guarantees that importing `durable.worker` succeeds even if the default backend would reject its
    task, `run_job`.
    """
    assert_internals("__post_init__" in vars(task_class), "Task.__post_init__()")
    return type(task_class.__name__, (task_class,), {"__post_init__": lambda self: None})


def list_mail_backends() -> list[object]:
    """Return the mail backends' dotted paths. Reading `settings.EMAIL_BACKEND` warns or raises."""
    if mailers := getattr(settings, "MAILERS", None):
        return [mailer.get("BACKEND") for mailer in mailers.values()]
    holder: Any = settings._wrapped
    while "EMAIL_BACKEND" not in vars(holder) and "default_settings" in vars(holder):
        holder = holder.default_settings
    return [vars(holder).get("EMAIL_BACKEND")]


def is_development_mail_backend(path: str) -> bool:
    return path in mail_checks.NON_PRODUCTION_EMAIL_BACKENDS


def filter_public_mail_options(options: Mapping[str, object]) -> dict[str, object]:
    """Return `options` without the private keys that `MAILERS` and `get_connection()` add."""
    return {name: value for name, value in options.items() if not name.startswith("_")}
