"""Supports the `django_tasks` backport, whose signals and errors Wagtail and other apps import."""

import functools
import sys
from types import ModuleType

from django.tasks.exceptions import TaskResultDoesNotExist


def get_backport_signals() -> ModuleType | None:
    return sys.modules.get("django_tasks.signals")


def make_missing_result_error(result_id: str) -> Exception:
    """Return an error that is an instance of both packages' `TaskResultDoesNotExist`."""
    backport = sys.modules.get("django_tasks.exceptions")
    if backport is None:
        return TaskResultDoesNotExist(result_id)
    return _make_combined_class(backport.TaskResultDoesNotExist)(result_id)


@functools.cache
def _make_combined_class(backport_class: type[Exception]) -> type[Exception]:
    bases = TaskResultDoesNotExist, backport_class
    return type(backport_class.__name__, bases, {"__module__": __name__})
