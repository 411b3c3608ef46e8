"""The work of `AppConfig.ready()`: install hooks, detect the process type, and start the queue."""

import functools
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.core.signals import request_finished, request_started, setting_changed
from django.db.backends.signals import connection_created

from .._internals import db, servers
from ..config.resolution import TIMEOUT_CLAMP_HINT
from ..core.current import current_attempt
from ..execution import connections, queries, sqlite
from ..ipc.server import Server
from ..telemetry.dispatcher import EventDispatcher
from . import current, requests, server_detection, shutdown, sigterm, uwsgi

_INSPECTION_COMMANDS = ("ordoq_status", "ordoq_control")


@functools.cache  # Tests that change INSTALLED_APPS call `ready()` again.
def initialize_process() -> None:
    config = current.get_config()
    _install_hooks()
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command in _INSPECTION_COMMANDS:
        return
    if command == "runserver" and not servers.is_reloader_child() and "--noreload" not in sys.argv:
        servers.replace_reloader_runner(_run_reloader_child)
        return
    for problem in config.describe_clamped_timeouts():
        EventDispatcher().dispatch_queue_event(
            "queue.timeout_clamped", problem=problem, advice=TIMEOUT_CLAMP_HINT
        )
    if config.eager is None and (reason := server_detection.get_thread_restriction()):
        advice = (
            "Jobs run in the caller. Set ORDOQ_EAGER to True to silence this warning, "
            "or to False to use threads."
        )
        EventDispatcher().dispatch_queue_event("queue.eager", reason=reason, advice=advice)
    current.allow_start()
    servers.suppress_uvicorn_signal_reraise(requests.request_tracker.get().mark_served)
    if uwsgi.is_master():
        uwsgi.register_post_fork_hook(requests.enter_server_mode)
    elif _is_management_command() and not command.startswith("runserver"):
        current.start_without_socket()
    elif command == "runserver" or server_detection.is_server_worker():
        requests.enter_server_mode()
    else:
        # With --preload, this process is gunicorn's master.
        servers.register_gunicorn_load_hook(requests.enter_server_mode)
        current.get_runtime()


def _is_management_command() -> bool:
    program = Path(sys.argv[0] if sys.argv else "")
    return program.stem in ("manage", "django-admin") or program.match("django/__main__.py")


def _install_hooks() -> None:
    connections.refresh_connections()
    for connection in connections.this_thread.connections:
        connections.register_connection(connection)
        sqlite.configure_connection(connection)
    connection_created.connect(_on_connection_created)
    setting_changed.connect(_on_setting_changed)
    request_started.connect(requests.on_request_started)
    request_finished.connect(requests.on_request_finished)
    shutdown.install_exit_hooks()
    if hasattr(os, "register_at_fork"):
        sigterm.guard_forks()
        os.register_at_fork(before=_prepare_for_fork, after_in_child=_reset_after_fork)
    server_detection.register_abrupt_exit_hook(_drain_with_deadline)


def _on_connection_created(connection: db.Connection, **_: object) -> None:
    connections.register_connection(connection)
    sqlite.configure_connection(connection)
    if current_attempt.get() is not None:
        queries.guard_connection(connection)
    current.watch_tests()  # Creating the test database is the earliest sign of a test run.


def _on_setting_changed(**_: object) -> None:
    current.invalidate_config()


def _drain_with_deadline() -> None:
    requests.request_tracker.get().mark_served()
    shutdown.drain_at_exit()


def _prepare_for_fork() -> None:
    # A lock that another thread holds during a fork stays locked in the child. A process that
    # serves requests keeps its threads, so that other processes can still look up its jobs.
    if not requests.request_tracker.get().has_served:
        current.stop_idle_threads()


def _reset_after_fork() -> None:
    if (runtime := current.handle_fork()) is not None and current_attempt.get() is not None:
        current_attempt.set(None)  # A task has forked.
        runtime.runner.end_forked_child = shutdown.end_forked_child
    Server.close_inherited()


def _run_reloader_child(args: list[str], **options: Any) -> subprocess.CompletedProcess[bytes]:
    """Run runserver's child like `subprocess.run`, but stop it with SIGTERM and wait for it."""
    child = subprocess.Popen(args, **options)
    try:
        return subprocess.CompletedProcess(args, child.wait())
    finally:
        while child.poll() is None:
            with suppress(KeyboardInterrupt, SystemExit):  # The child gets a second Ctrl-C too.
                # If the whole process group received the signal, give the child time to begin its
                # exit.
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.25)
                if os.name == "posix":  # On Windows, `terminate()` kills the child immediately.
                    child.terminate()
                child.wait()
