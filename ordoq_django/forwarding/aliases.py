"""Checks that the `TASKS` alias in a preset can accept the preset's jobs."""

from collections.abc import Callable, Mapping
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.tasks import task_backends

from ..core.values import ParseError, suggest_name
from .target import build_backend_task


def check_alias(
    preset_name: str,
    preset: Mapping[str, Any],
    ordoq_backend_class: type,
    run_job: Callable[..., object],
) -> None:
    option = "backend" if preset.get("backend") else "fallback"
    alias, setting_name = preset[option], f"ORDOQ_PRESETS[{preset_name!r}]: {option!r}"
    if alias not in task_backends:
        error = ParseError("an alias in TASKS", suggest_name(alias, task_backends))
        raise ImproperlyConfigured(error.format_message(setting_name, alias))
    backend = task_backends[alias]
    if isinstance(backend, ordoq_backend_class):
        reason = "is an Ordoq backend. Use a durable backend"
    elif not backend.supports_defer and (option == "fallback" or preset.get("backoff")):
        reason = "lacks run_after, which delayed jobs and backoff need. Use another backend"
    elif backend.queues and not backend.queues & {preset_name, "default"}:
        reason = f"has neither {preset_name!r} nor 'default' in its QUEUES. Add one of them"
    else:
        # Some backends, such as Celery's, register a task when they validate it.
        build_backend_task(backend, run_job, preset_name, 0, 0)
        return
    raise ImproperlyConfigured(f"{setting_name} refers to TASKS[{alias!r}], which {reason}.")
