"""Imports each app's `tasks` module, so that a server registers the schedules."""

import threading
from collections.abc import Callable
from importlib import import_module

from django.apps import apps
from django.utils.module_loading import module_has_submodule

from ..core.forks import PerProcess

_lock = PerProcess(threading.RLock)
is_done = False
has_import_errors = False


def find_tasks(on_error: Callable[[str, BaseException], object]) -> None:
    """Import each app's `tasks` module, once per process.

    A concurrent caller blocks, because two threads in one circular import would each see partially
    initialized modules.
    """
    global is_done, has_import_errors
    with _lock.get():
        for app in () if is_done else apps.get_app_configs():
            try:
                if module_has_submodule(app.module, "tasks"):
                    import_module(f"{app.name}.tasks")
            except (Exception, SystemExit) as error:
                has_import_errors = True
                on_error(f"{app.name}.tasks", error)
        is_done = True
