"""The thread that cancels queries. A cancel is a network call, which must not block the queue."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..core.threads import start_thread


class Canceller:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._cancels: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    def start(self) -> None:
        if self._thread is None:
            # If no thread can be started, the next query retries.
            with self._lock, suppress(RuntimeError):
                self._thread = self._thread or start_thread(
                    "ordoq-cancel", partial(_run_cancels, self._cancels)
                )

    def post_cancel(self, cancel: Callable[[], object]) -> None:
        """Queue `cancel`, which must not raise. This is safe to call under the queue's lock."""
        self._cancels.put(cancel)

    def stop_threads(self) -> list[threading.Thread]:
        """Signal the thread to exit, and return it for joining. `start()` creates a new one."""
        with self._lock:
            thread, self._thread = self._thread, None
            self._cancels.put(None)
            self._cancels = queue.SimpleQueue()
        return [thread] if thread else []


def _run_cancels(cancels: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    while (cancel := cancels.get()) is not None:
        cancel()
        # Otherwise this variable would keep a connection alive while the thread is idle.
        del cancel
