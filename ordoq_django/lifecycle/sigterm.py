"""Converts SIGTERM into a normal exit in a process that has enqueued a job.

A Python handler runs only when the main thread next executes bytecode, so it is less reliable than
the default action. The handler is therefore registered at startup, which runs on the main thread,
but the operating system keeps the default action until the first job.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from .._internals import python
from ..core.errors import Terminated
from ..core.forks import PerProcess
from ..core.threads import start_thread
from . import server_detection, signal_guard

_SIGNAL_RESEND_COUNT, _SIGNAL_RESEND_INTERVAL = 20, 0.05


class _SignalState:
    def __init__(self) -> None:
        self.is_armed = False
        self.signal: int | None = None  # A caught signal that would have killed the process.
        self.stop_requested = False  # True once another library's handler received a stop signal.
        self.has_raised = False
        self.is_exit_scheduled = False  # True once a thread is waiting to force the exit.
        self.has_running_threads = False  # The main thread has ended and is joining the others.


state = PerProcess(_SignalState)
_python_action: int | None = None
_force_exit: Callable[[int], object]
_drain_hook_code: object = None
_watcher: _SignalWatcher | None = None


def configure_handler(
    force_exit: Callable[[int], object], drain_hook: Callable[[], object]
) -> None:
    """Register the SIGTERM handler. `force_exit` terminates a process that fails to exit, and
    `drain_hook` is the last exit hook."""
    global _force_exit, _drain_hook_code
    _force_exit, _drain_hook_code = force_exit, drain_hook.__code__
    _register_handler()


def _register_handler() -> None:
    global _python_action
    if (
        server_detection.has_native_signal_handlers()
        or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
    ):
        return
    with suppress(ValueError):  # Only the main thread can set a signal handler.
        signal.signal(signal.SIGTERM, exit_normally)
        _python_action = python.get_signal_action(signal.SIGTERM)
        if not state.get().is_armed:
            python.set_signal_action(signal.SIGTERM, None)


def _is_ordoq_handler_set() -> bool:
    return signal.getsignal(signal.SIGTERM) is exit_normally


def has_foreign_handler() -> bool:
    return server_detection.has_native_signal_handlers() or not (
        _is_ordoq_handler_set() or signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    )


def install_handler() -> None:
    """Activate the SIGTERM handler. This is called before the first job is enqueued."""
    if not state.get().is_armed:
        state.get().is_armed = True
        if _drain_hook_code is not None:
            _register_handler()  # A server may have reset the handler in this worker.
        if _is_ordoq_handler_set() and python.get_signal_action(signal.SIGTERM) is None:
            python.set_signal_action(signal.SIGTERM, _python_action)


def exit_normally(signum: int, frame: FrameType | None) -> None:
    """Raise `Terminated` to unwind the main thread. Draining inside a signal handler would deadlock
    on any lock that the interrupted code holds."""
    signal_state = state.get()
    if not signal_state.is_armed:
        exit_with_signal(signum)
    # Supervisors may send SIGTERM twice.
    if signal_state.has_raised and signal_state.is_exit_scheduled:
        return
    signal_state.signal = signum
    if not signal_state.is_exit_scheduled:
        # If no thread can be started, the next signal raises `Terminated` again.
        with suppress(RuntimeError):
            python.start_native_thread(lambda: _force_exit(signum))
            signal_state.is_exit_scheduled = True
    # Raising inside an exit hook would skip the drain.
    if not (signal_guard.defer_signal(signum) or _is_about_to_drain(frame)):
        signal_state.has_raised = True
        _raise_again_if_ignored(signum)
        raise Terminated(128 + signum)


def _is_about_to_drain(frame: FrameType | None) -> bool:
    if python.is_joining_threads(frame):
        return not state.get().has_running_threads
    while frame is not None and frame.f_code is not _drain_hook_code:
        frame = frame.f_back
    return frame is not None


def _raise_again_if_ignored(signum: int) -> None:
    """Resend `signum` if `Terminated` is raised in a finalizer, where Python ignores it."""
    previous_hook = sys.unraisablehook

    def resend_signal() -> None:
        time.sleep(0.01)
        state.get().has_raised = False
        os.kill(os.getpid(), signum)

    def handle_unraisable(unraisable: Any) -> None:
        if not isinstance(unraisable.exc_value, Terminated):
            previous_hook(unraisable)
            return
        sys.unraisablehook = previous_hook
        with suppress(RuntimeError):
            python.start_native_thread(resend_signal)

    sys.unraisablehook = handle_unraisable


def exit_with_signal(signum: int) -> None:
    """Terminate by `signum`, so that the status is nonzero and systemd records a clean stop."""
    signal.signal(signum, signal.SIG_DFL)
    signal.raise_signal(signum)
    os._exit(128 + signum)  # PID 1 in a container ignores default signal actions.


# Signals that do not reach Ordoq's Python handler


class _SignalWatcher:
    """Detects each signal on arrival, through `signal.set_wakeup_fd()`.

    If a signal arrives just before the main thread blocks, its Python handler does not run until
    the blocking call returns. A process pool's child that is terminated just before it waits for
    its next task would never exit.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self.thread: threading.Thread | None = None

    def start(self) -> bool:
        previous_fd = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if previous_fd != -1:  # The server's or the application's event loop owns the wakeup fd.
            signal.set_wakeup_fd(previous_fd)
        else:
            with suppress(RuntimeError):
                self.thread = start_thread("ordoq-signals", self._read_signals)
        if self.thread is None:
            self.close()
        return self.thread is not None

    def close(self) -> None:
        """Unregister the wakeup fd and close the pipe. This must run on the main thread."""
        if (current_fd := signal.set_wakeup_fd(-1)) != self._writer:
            signal.set_wakeup_fd(current_fd)
        has_reader = self.thread is not None and self.thread.is_alive()
        os.close(self._writer)  # The thread exits when it reads EOF.
        if not has_reader:
            os.close(self._reader)

    def _read_signals(self) -> None:
        while signums := os.read(self._reader, 64):
            if signal.SIGTERM in signums or signal.SIGINT in signums:
                self._handle_signal(signal.SIGTERM if signal.SIGTERM in signums else signal.SIGINT)
        os.close(self._reader)

    def _handle_signal(self, signum: int) -> None:
        signal_state, main_thread_id = state.get(), threading.main_thread().ident
        if signal.getsignal(signum) not in (exit_normally, signal.default_int_handler):
            signal_state.stop_requested = True
        for _ in range(
            _SIGNAL_RESEND_COUNT if signum == signal.SIGTERM and main_thread_id is not None else 0
        ):
            time.sleep(_SIGNAL_RESEND_INTERVAL)
            if signal_state.signal is not None or not _is_ordoq_handler_set():
                return
            signal.pthread_kill(main_thread_id or 0, signum)
        if signum == signal.SIGTERM:  # The main thread is in C code that ignores signals.
            signal_state.signal = signum
            _force_exit(signum)


def _can_start_watcher() -> bool:
    # Under gevent, signals always reach a blocked thread, and thread idents identify greenlets.
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and hasattr(signal, "pthread_kill") and "gevent.monkey" not in sys.modules


def start_watcher() -> None:
    global _watcher
    if (
        _watcher is None
        and state.get().is_armed
        and _can_start_watcher()
        and not server_detection.has_native_signal_handlers()
    ):
        with suppress(OSError):  # The process is out of file descriptors.
            watcher = _SignalWatcher()
            _watcher = watcher if watcher.start() else None


def stop_watcher() -> list[threading.Thread]:
    global _watcher
    if _watcher is None or not _can_start_watcher():
        return []
    watcher, _watcher = _watcher, None
    watcher.close()
    return [watcher.thread] if watcher.thread else []


# Forks


class _ForkState(threading.local):
    mask: set[Any] | None = None


_fork_state = _ForkState()


def guard_forks() -> None:
    """Make a forked child start with the default SIGTERM action, and block SIGTERM until then.
    Python discards a signal that reaches its handler immediately after a fork."""

    def block_sigterm() -> None:
        if state.get().is_armed:
            _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def unblock_sigterm() -> None:
        mask, _fork_state.mask = _fork_state.mask, None
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def restore_default_action() -> None:
        try:
            stop_watcher()
            if _is_ordoq_handler_set():
                python.set_signal_action(signal.SIGTERM, None)
        finally:
            unblock_sigterm()

    os.register_at_fork(
        before=block_sigterm, after_in_parent=unblock_sigterm, after_in_child=restore_default_action
    )
