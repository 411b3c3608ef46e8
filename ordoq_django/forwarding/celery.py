"""Adapts `priority` and `run_after` to django-tasks-celery, which interprets them differently."""

from datetime import datetime
from typing import Any

from django.tasks.backends.base import BaseTaskBackend
from django.utils.module_loading import import_string


def translate_options(
    backend: BaseTaskBackend, priority: int, run_after: datetime | None
) -> tuple[int, datetime | None]:
    if not any(cls.__module__.startswith("django_tasks_celery.") for cls in type(backend).__mro__):
        return priority, run_after
    app: Any = import_string(backend.options.get("CELERY_APP") or "celery.current_app")
    if str(app.conf.broker_url).startswith(("redis", "sentinel")):
        # Redis delivers Celery priorities 0, 3, 6 and 9 in that order. The backend maps -100, -98,
        # -95 and -93 to those priorities.
        priority = -100 if priority >= 75 else -98 if priority > 0 else -93 if priority else -95
    # Celery interprets a naive datetime as UTC.
    return priority, run_after and run_after.astimezone()
