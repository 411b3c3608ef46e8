"""Creation of the queue's threads."""

import threading
from collections.abc import Callable
from contextvars import Context


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    # The thread is a daemon, so that only the drain decides how long an exit waits. Its context is
    # empty, because on free-threaded builds a thread inherits the starting thread's context.
    thread = threading.Thread(target=target, name=name, daemon=True, context=Context())
    thread.start()
    return thread
