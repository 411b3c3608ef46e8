"""Defers SIGINT and SIGTERM while the main thread modifies the queue directly.

That happens only while the queue has no threads: in eager mode, and while threads start or stop.
"""

import signal
import threading
from collections.abc import Callable

from . import server_detection

_deferred_signals: list[int] | None = None


def defer_signal(signum: int) -> bool:
    """Called by a signal handler. Return True if `signum` is deferred and will be raised again."""
    if _deferred_signals is not None:
        _deferred_signals.append(signum)
    return _deferred_signals is not None


def _handle_sigint(signum: int, frame: object) -> None:
    # A second Ctrl-C suggests that the guarded call is hanging.
    if _deferred_signals is not None and signum in _deferred_signals:
        _deferred_signals.remove(signum)
        raise KeyboardInterrupt
    defer_signal(signum)


def run_with_signals_deferred[T](func: Callable[[], T]) -> T:
    global _deferred_signals
    if _deferred_signals is not None or threading.current_thread() is not threading.main_thread():
        return func()
    # Replace only Python's default handler, and only briefly, because servers check for it. Some
    # servers install a C-level handler, which `signal.signal()` would overwrite.
    should_swap_handler = (
        signal.getsignal(signal.SIGINT) is signal.default_int_handler
        and not server_detection.has_native_signal_handlers()
    )
    deferred: list[int] = []
    try:
        _deferred_signals = deferred
        if should_swap_handler:
            signal.signal(signal.SIGINT, _handle_sigint)
        return func()
    finally:
        try:
            if should_swap_handler:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        finally:
            _deferred_signals = None
            for signum in deferred:
                signal.raise_signal(signum)


def run_unguarded[T](func: Callable[[], T]) -> T:
    """Call `func` without deferring signals. A signal aborts a test run anyway."""
    return func()
