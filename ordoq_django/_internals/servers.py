"""Patches for uvicorn, gunicorn's workers, and runserver's reloader."""

import inspect
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import Any

lazy from django.utils import autoreload

from .patching import InternalsChanged, assert_internals, wrap_method


def suppress_uvicorn_signal_reraise(on_signal: Callable[[], object]) -> None:
    """Keep uvicorn from re-raising a stop signal after its graceful shutdown.

    Guarantees that the queue drains on SIGTERM. The re-raised signal would skip every exit hook.
    """

    class SignalDiscardingList(list[int]):
        def append(self, signum: int) -> None:
            on_signal()

    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if (captured := getattr(server, "_captured_signals", None)) is not None:
        vars(server)["_captured_signals"] = SignalDiscardingList()
        if captured:
            on_signal()
    elif type(server).__module__.startswith("uvicorn.") and hasattr(server, "capture_signals"):
        # Warn instead of raising, because this may run on a request's thread.
        description = "uvicorn's Server._captured_signals"
        warnings.warn(str(InternalsChanged(description)), RuntimeWarning, stacklevel=1)


def register_dirty_worker_exit_hook(hook: Callable[[], object]) -> None:
    """Call `hook` when a gunicorn dirty worker exits, before its apps close.

    Guarantees that the queue drains there. Dirty workers call `os._exit()`, which skips exit hooks.
    """
    module = sys.modules.get("gunicorn.dirty.worker")

    def run_hook_and_clean_up(original: Callable[[object], None], worker: object) -> None:
        try:
            hook()
        finally:
            original(worker)

    if module is not None:
        wrap_method(module.DirtyWorker, "_cleanup", run_hook_and_clean_up)


_gunicorn_worker: Any = None


def find_gunicorn_worker() -> object:
    """Return the gunicorn worker that is loading or has loaded the application, or None."""
    global _gunicorn_worker
    worker_class, frame = sys.modules["gunicorn.workers.base"].Worker, inspect.currentframe()
    while frame is not None and _gunicorn_worker is None:
        if frame.f_code.co_name == "load_wsgi" and isinstance(
            frame.f_locals.get("self"), worker_class
        ):
            _gunicorn_worker = frame.f_locals["self"]
        frame = frame.f_back
    return _gunicorn_worker


def register_gunicorn_load_hook(hook: Callable[[], object]) -> None:
    """Call `hook` in each gunicorn worker after it loads the application.

    Guarantees that under `--preload` a worker claims stored jobs and fires schedules before its
    first request.
    """

    def load_application(original: Callable[[object], None], worker: object) -> None:
        global _gunicorn_worker
        original(worker)
        _gunicorn_worker = worker
        hook()

    if module := sys.modules.get("gunicorn.workers.base"):
        wrap_method(module.Worker, "load_wsgi", load_application)
        # The master has imported its worker class by now. The `-k asgi` class overrides the method.
        subclasses = module.Worker.__subclasses__()
        for subclass in subclasses:
            subclasses += subclass.__subclasses__()
            if "load_wsgi" in vars(subclass):
                wrap_method(subclass, "load_wsgi", load_application)


def has_reached_max_requests(request_count: int) -> bool:
    """Return True if the gunicorn worker has reached `max_requests`. `request_count` is needed
    because uvicorn's worker does not update `worker.nr`."""
    worker = _gunicorn_worker
    return worker is not None and max(worker.nr, request_count) >= worker.max_requests


def is_reloader_child() -> bool:
    return os.environ.get(autoreload.DJANGO_AUTORELOAD_ENV) == "true"


def replace_reloader_runner(run: Callable[..., subprocess.CompletedProcess[bytes]]) -> None:
    """Make runserver's reloader call `run` instead of `subprocess.run`.

    Guarantees that the queue drains when runserver stops. `subprocess.run` kills the child process
    when a signal interrupts it.
    """
    names = autoreload.restart_with_reloader.__code__.co_names
    assert_internals(
        {"subprocess", "run"} <= set(names), "runserver's reloader calling subprocess.run()"
    )

    class SubprocessProxy:
        def __getattr__(self, name: str) -> Any:
            return run if name == "run" else getattr(subprocess, name)

    vars(autoreload)["subprocess"] = SubprocessProxy()
