"""Detects the servers and hosting platforms that need non-default behavior."""

import os
import sys
from collections.abc import Callable

lazy from celery.signals import worker_process_shutdown

from .._internals import servers
from . import uwsgi

# These platforms suspend the process after each response. Keys are environment variables.
_SERVERLESS_HOSTS = {
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
    "FUNCTION_TARGET": "Google Cloud Functions",
    "VERCEL_REGION": "Vercel",
}
_SERVER_MODULES = {"daphne.cli", "granian", "hypercorn.run", "uvicorn.server", "waitress.runner"}
_APACHE_DRAIN_TIMEOUT = 1.5  # Apache kills its processes after 3 s, regardless of configuration.


def get_thread_restriction() -> str | None:
    for variable, host in _SERVERLESS_HOSTS.items():
        if os.environ.get(variable):
            return f"{host} freezes the process between requests"
    return None


def _is_mod_wsgi() -> bool:
    # Only the module that Apache embeds has `process_group`. The PyPI package does not.
    return hasattr(sys.modules.get("mod_wsgi"), "process_group")


def is_server_worker() -> bool:
    """Return True during startup if a server is loading the application to serve it here."""
    if "gunicorn.workers.base" in sys.modules:
        return servers.find_gunicorn_worker() is not None
    has_application = sys.modules.keys() & {"django.core.wsgi", "django.core.asgi"}
    return bool(
        has_application and (sys.modules.keys() & _SERVER_MODULES or has_native_signal_handlers())
    )


def is_being_replaced(request_count: int) -> bool:
    """Return True if a replacement process is waiting for this process to exit."""
    return servers.is_reloader_child() or servers.has_reached_max_requests(request_count)


def has_native_signal_handlers() -> bool:
    """Return True if the server handles signals in C, invisibly to the `signal` module."""
    return uwsgi.is_present() or _is_mod_wsgi()


def forbids_signal_handlers() -> bool:
    return _is_mod_wsgi()


def limit_drain_timeout(configured_timeout: float) -> float:
    return min(configured_timeout, _APACHE_DRAIN_TIMEOUT) if _is_mod_wsgi() else configured_timeout


def register_abrupt_exit_hook(hook: Callable[[], object]) -> None:
    """Register `hook` in processes that skip Python's exit hooks or run them too late."""
    if "celery" in sys.modules:
        worker_process_shutdown.connect(lambda **_: hook(), weak=False)
    if _is_mod_wsgi():
        sys.modules["mod_wsgi"].subscribe_shutdown(lambda *_, **__: hook())
    servers.register_dirty_worker_exit_hook(hook)
