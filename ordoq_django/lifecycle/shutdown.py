"""Drains the queue when the process exits, whatever causes the exit."""

import atexit
import faulthandler
import logging
import math
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType

from django.apps import apps

from .._internals import python
from ..core.drain import GRACE_PERIOD
from ..core.forks import PerProcess
from ..core.status import QueueState
from . import current, server_detection, sigterm
from .requests import request_tracker
from .runtime import Runtime

_REQUEST_TIMEOUT = 5.0
_POOL_CHILD_EXIT_TIMEOUT = 1.0
_CLEANUP_TIMEOUT = 0.5  # Time for interrupted attempts to roll back.
_JOIN_TIMEOUT = 2.0  # Time for Python to join other threads after the drain.


class _ExitState:
    def __init__(self) -> None:
        self._drain_owner: dict[None, int] = {}
        self.is_drained = False

    def claim_drain(self) -> bool:
        """Return True if the calling thread owns the drain and the drain has not completed.

        The first caller becomes the owner, and can claim again after a signal interrupts it.
        """
        thread = threading.get_ident()
        return self._drain_owner.setdefault(None, thread) == thread and not self.is_drained


_exit_state = PerProcess(_ExitState)


def install_exit_hooks() -> None:
    python.register_pre_join_hook(_run_pre_join_hook)
    atexit.register(_run_atexit_hook)
    sigterm.configure_handler(_force_exit_after_timeout, _run_atexit_hook)


def _force_exit_after_timeout(signum: int) -> None:
    """Drain and terminate the process if it has not begun to exit some time after `signum`.

    A bare `except:` can swallow the `Terminated` exception that the signal handler raises.
    """
    timeout = current.get_config().limits.shutdown_timeout
    # A process pool's child always catches the exception and continues with its next task.
    is_child = _is_multiprocessing_child()
    exit_timeout = _POOL_CHILD_EXIT_TIMEOUT if is_child else max(timeout, _REQUEST_TIMEOUT + 1)
    time.sleep(exit_timeout)
    if _exit_state.get().claim_drain():
        if runtime := current.get_existing_runtime():
            _Shutdown(runtime, max(timeout - exit_timeout, 0)).run()
        _flush_output()
        os._exit(128 + signum)


def _run_pre_join_hook() -> None:
    try:
        if not _try_defer_drain():
            drain_at_exit()
    except KeyboardInterrupt:  # Python would ignore the exception here and exit with status 0.
        sigterm.state.get().signal = signal.SIGINT
        drain_at_exit()


def _try_defer_drain() -> bool:
    """Return True if the drain is deferred to `_run_atexit_hook()` because other threads may still
    enqueue. The backlog runs now, since `concurrent.futures` is about to shut down."""
    runtime = current.get_existing_runtime()
    if runtime is None or runtime.testing or not _has_application_threads():
        return False
    is_deferred = False
    try:
        sigterm.state.get().has_running_threads = True
        is_deferred = not _has_deadline() and runtime.queue.run_backlog()
    finally:
        if _has_deadline():
            drain_at_exit()
    return is_deferred


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _has_application_threads() -> bool:
    """Return True if non-daemon application threads remain and `atexit` will run after them."""
    return not _is_multiprocessing_child() and any(
        not (thread.daemon or python.is_executor_thread(thread))
        for thread in set(threading.enumerate()) - {threading.current_thread()}
    )


def _has_deadline() -> bool:
    """Return True if the drain has a timeout. Only a script that ended normally has none."""
    state = sigterm.state.get()
    is_signalled = state.signal is not None or state.stop_requested
    return is_signalled or _is_keyboard_interrupt_exit() or _is_server()


def _is_keyboard_interrupt_exit() -> bool:
    """Return True if an unhandled `KeyboardInterrupt` ended the program. In an interactive shell,
    `sys.last_exc` may be left over from an earlier command."""
    error = getattr(sys, "last_exc", None)
    if not isinstance(error, KeyboardInterrupt) or error.__traceback__ is None:
        return False
    return error.__traceback__.tb_frame.f_back is None and not hasattr(sys, "ps1")


def _is_server() -> bool:
    """Return True if the process has served a request, or if it has loaded the application and has
    its own SIGTERM handler."""
    has_application = bool(sys.modules.keys() & {"django.core.wsgi", "django.core.asgi"})
    return request_tracker.get().has_served or (has_application and sigterm.has_foreign_handler())


def end_forked_child(error: BaseException | None) -> None:
    """Drain and exit a child that a task forked, once the task's function ends in the child."""
    status = error.code if isinstance(error, SystemExit) else int(error is not None)
    if error is not None and not isinstance(error, SystemExit):
        traceback.print_exception(error)
    drain_at_exit()
    _flush_output()
    os._exit(status if isinstance(status, int) else int(status is not None))


def drain_at_exit() -> None:
    runtime, exit_state = current.get_existing_runtime(), _exit_state.get()
    if runtime is None:
        return
    if not exit_state.claim_drain():
        while not exit_state.is_drained:  # Another thread is draining and will end the process.
            time.sleep(1)
        return
    if runtime.testing:
        current.discard_runtime()
    else:
        timeout = server_detection.limit_drain_timeout(runtime.config.limits.shutdown_timeout)
        _Shutdown(runtime, timeout if _has_deadline() else None).run()
    exit_state.is_drained = True


class _Shutdown:
    def __init__(self, runtime: Runtime, timeout: float | None) -> None:
        self._runtime = runtime
        self._timeout = timeout
        self._has_shown_progress = False
        # Run no queued jobs if the queue never started or `django.setup()` failed.
        can_run_jobs = apps.ready and runtime.queue.state is not QueueState.CREATED
        persisted_start_window = math.inf if timeout is None else timeout / 4
        if timeout is not None and server_detection.is_being_replaced(request_tracker.get().count):
            persisted_start_window = 0
        self._drain = runtime.queue.drain(
            timeout, finish_queued=can_run_jobs, persisted_start_window=persisted_start_window
        )

    def run(self) -> None:
        state = sigterm.state.get()
        self._install_signal_handlers()
        if self._timeout is not None:
            _schedule_hard_exit(self._timeout + GRACE_PERIOD + _JOIN_TIMEOUT)
            if self._runtime.store is not None:
                # Start persisting jobs now, because SIGKILL may arrive before the timeout.
                self._runtime.store.flush(0)
            request_tracker.get().wait_for_requests(min(_REQUEST_TIMEOUT, self._timeout / 2))
        # The signal arrived just before the drain, and its handler only recorded it.
        elif state.signal is not None:
            self._on_signal(state.signal, None)
        self._drain.run(self._show_progress if sys.stderr and sys.stderr.isatty() else None)
        if self._has_shown_progress:
            print("\r\x1b[K", end="", file=sys.stderr)
        all_attempts_returned = self._runtime.queue.wait_for_stuck_attempts(_CLEANUP_TIMEOUT)
        self._runtime.peers.close()
        # Otherwise Python could stop the store thread in the middle of a query that holds locks.
        for thread in self._runtime.store.stop_threads() if self._runtime.store else ():
            thread.join(_CLEANUP_TIMEOUT)
        faulthandler.cancel_dump_traceback_later()
        if not all_attempts_returned or state.signal is not None:
            # Python is about to join all executor threads, and a stuck job may be blocking one.
            _schedule_hard_exit(_JOIN_TIMEOUT)
            _flush_output()
            # A stuck log handler holds its lock, which `logging` acquires in its exit hook.
            if not self._runtime.queue.has_stuck_reports:
                atexit.register(faulthandler.cancel_dump_traceback_later)

    def _install_signal_handlers(self) -> None:
        if server_detection.forbids_signal_handlers():
            return
        for name in ("SIGTERM", "SIGINT", "SIGQUIT", "SIGABRT"):
            signum = getattr(signal, name, None)
            if signum is None or (handler := signal.getsignal(signum)) is signal.SIG_IGN:
                continue
            # gunicorn's SIGQUIT and SIGABRT handlers would raise in the middle of the drain.
            if name in ("SIGTERM", "SIGINT") or callable(handler):
                with suppress(ValueError):  # Only the main thread can set a signal handler.
                    signal.signal(signum, self._on_signal)

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        if current.get_existing_runtime() is not self._runtime:
            # This process is a child that a job forked during the drain.
            sigterm.exit_normally(signum, frame)
        elif self._timeout is None:
            self._timeout = self._runtime.config.limits.shutdown_timeout
            sigterm.state.get().signal = signum
            _schedule_hard_exit(self._timeout + GRACE_PERIOD + _JOIN_TIMEOUT)
            self._drain.shorten_deadline(self._timeout)
        elif signum in (signal.SIGINT, signal.SIGABRT):
            self._drain.shorten_deadline(0)

    def _show_progress(self, remaining_count: int) -> None:
        self._has_shown_progress = True
        hint = "Ctrl-C to stop" if self._timeout is None else "Ctrl-C to stop now"
        print(
            f"\rOrdoq: finishing {remaining_count:,} job(s); {hint}\x1b[K", end="", file=sys.stderr
        )
        sys.stderr.flush()


def _schedule_hard_exit(seconds: float) -> None:
    """After `seconds`, dump all thread stacks and exit with status 1, without needing the GIL."""
    with suppress(OSError, RuntimeError, OverflowError):
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)


def _run_atexit_hook() -> None:
    state = sigterm.state.get()
    try:
        drain_at_exit()  # The pre-join hook may have deferred the drain or been interrupted.
    except KeyboardInterrupt:
        state.signal = signal.SIGINT
        drain_at_exit()
    if state.signal is not None:
        _flush_output()
        sigterm.exit_with_signal(state.signal)


def _flush_output() -> None:
    runtime = current.get_existing_runtime()
    has_stuck_handler = runtime is not None and runtime.queue.has_stuck_reports
    handlers = () if has_stuck_handler else logging.getLogger("ordoq").handlers
    for stream in (sys.stdout, sys.stderr, *handlers):
        with suppress(Exception):
            stream.flush()
