"""Supports uWSGI's master, which forks from C without Python's fork hooks or the GIL.

If any thread holds the GIL during the fork, the new worker deadlocks. Jobs that are enqueued in the
master during startup therefore wait until a worker reports that forking has finished.
"""

import os
import sys
import time
from collections.abc import Callable

from .._internals.python import start_native_thread

_master_pipe_fd: int | None = None  # The pipe's write end, while the master is waiting.


def is_present() -> bool:
    return "uwsgi" in sys.modules


def is_master() -> bool:
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and hasattr(uwsgi, "worker_id") and uwsgi.worker_id() == 0


def is_waiting() -> bool:
    return _master_pipe_fd is not None


def call_after_forking(action: Callable[[], object]) -> None:
    global _master_pipe_fd
    read_fd, _master_pipe_fd = os.pipe()

    def wait_and_call() -> None:
        global _master_pipe_fd
        os.read(read_fd, 1)
        _master_pipe_fd = None  # Both ends stay open, because other workers will still write.
        action()

    start_native_thread(wait_and_call)
    time.sleep(0.05)  # Let the thread reach `read()`, where it does not hold the GIL.


def notify_master() -> None:
    global _master_pipe_fd
    write_fd, _master_pipe_fd = _master_pipe_fd, None
    if write_fd is not None:
        os.write(write_fd, b".")


def register_post_fork_hook(action: Callable[[], object]) -> None:
    """Call `action` in each worker after a delay, since the master is still forking the others."""
    uwsgi = vars(sys.modules["uwsgi"])
    previous_hook = uwsgi.get("post_fork_hook")

    def wait_and_call() -> None:
        time.sleep(1)
        action()

    def run_post_fork_hook() -> None:
        if previous_hook is not None:
            previous_hook()
        if uwsgi["worker_id"]():
            start_native_thread(wait_and_call)

    uwsgi["post_fork_hook"] = run_post_fork_hook
