"""Access to CPython's private thread, exit hook and signal APIs."""

import _thread
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures.thread import _threads_queues
from types import FrameType
from typing import Any
lazy import ctypes

from .patching import assert_internals, wrap_method


def register_pre_join_hook(hook: Callable[[], object]) -> None:
    """Call `hook` at exit, before `concurrent.futures` executors shut down.

    Guarantees that jobs can use executors during the drain. `atexit` hooks run too late for that.
    """
    # These hooks run in LIFO order, and `concurrent.futures.thread` has already registered its
    # hook.
    threading._register_atexit(hook)  # type: ignore[attr-defined]


assert_internals(hasattr(threading, "_shutdown"), "threading._shutdown()")


def is_joining_threads(frame: FrameType | None) -> bool:
    """Return True if `frame` is inside `threading._shutdown()`, which runs the pre-join hooks."""
    while frame is not None and not (
        frame.f_globals is vars(threading) and frame.f_code.co_name == "_shutdown"
    ):
        frame = frame.f_back
    return frame is not None


def start_native_thread(target: Callable[[], object]) -> None:
    """Start an operating system thread, even under gevent, without waiting for it to run."""
    start = _thread.start_new_thread
    if monkey := sys.modules.get("gevent.monkey"):
        start = monkey.get_original("_thread", "start_new_thread")
    start(target, ())


def is_executor_thread(thread: threading.Thread) -> bool:
    return thread in _threads_queues


def watch_smtp_writes(connection: object, wrapper: Callable[..., None]) -> None:
    """Route each write of an `smtplib.SMTP` through `wrapper(send, data)`.

    Guarantees that a message is not resent after the server may have accepted it, by detecting when
    its body has been written.
    """
    wrap_method(connection, "send", wrapper)


def get_frames_by_thread() -> dict[int, FrameType]:
    return sys._current_frames()


# These functions access the operating system's signal action, bypassing the `signal` module's
# handler table. An action is a C function address, or None for the default. Any thread can set it.


@functools.cache
def _load_c_function(name: str, *, takes_action: bool) -> Any:
    argument_types = (ctypes.c_int, ctypes.c_void_p) if takes_action else (ctypes.c_int,)
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)((name, ctypes.pythonapi))


def get_signal_action(signum: int) -> int | None:
    return _load_c_function("PyOS_getsig", takes_action=False)(signum)  # type: ignore[no-any-return]


def set_signal_action(signum: int, action: int | None) -> int | None:
    """Set the operating system's action for `signum`, and return the previous action.

    Guarantees a drain on SIGTERM from the first job on, whichever thread enqueues that job.
    """
    return _load_c_function("PyOS_setsig", takes_action=True)(signum, action)  # type: ignore[no-any-return]
