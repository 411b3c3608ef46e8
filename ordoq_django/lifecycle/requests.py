"""Tracks whether this process serves requests, and which requests are in flight."""

import threading
import time
from collections.abc import Mapping
from typing import Any

from .._internals import servers
from ..core.forks import PerProcess
from ..execution.arguments import requests_with_bodies
from . import current


class RequestTracker:
    def __init__(self) -> None:
        self.has_served = False
        self.count = 0
        # Thread ids identify requests. Under ASGI too, each request has a thread for its sync code.
        self._in_flight: set[int] = set()
        self._finished: threading.Event | None = None

    def mark_served(self) -> None:
        self.has_served = True

    def record_start(
        self, environ: Mapping[str, Any] | None, scope: Mapping[str, Any] | None
    ) -> None:
        self.count += 1
        if self.count == 1:
            self.has_served = True
            servers.suppress_uvicorn_signal_reraise(self.mark_served)
        # An event stream never finishes, so shutdown must not wait for it.
        if environ is not None:
            is_event_stream = environ.get("HTTP_ACCEPT") == "text/event-stream"
        else:
            is_event_stream = scope is not None and _EVENT_STREAM_HEADER in scope.get("headers", ())
        if not is_event_stream:
            self._in_flight.add(threading.get_ident())

    def record_finish(self) -> None:
        self._in_flight.discard(threading.get_ident())
        if self._finished is not None:
            self._finished.set()

    def wait_for_requests(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for in-flight requests, which may still enqueue jobs. Some
        servers begin to exit before their requests finish."""
        self._finished = finished = threading.Event()
        deadline = time.monotonic() + timeout
        other_threads = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        awaited = self._in_flight & other_threads
        while awaited & self._in_flight and finished.wait(deadline - time.monotonic()):
            finished.clear()
            if time.monotonic() >= deadline:
                return


_EVENT_STREAM_HEADER = (b"accept", b"text/event-stream")

request_tracker = PerProcess(RequestTracker)


def enter_server_mode() -> None:
    """Treat this process as a server without waiting for its first request."""
    request_tracker.get().mark_served()
    current.get_runtime().enter_server_mode()


def on_request_started(
    sender: type | None,
    environ: Mapping[str, Any] | None = None,
    scope: Mapping[str, Any] | None = None,
    **_: object,
) -> None:
    request_tracker.get().record_start(environ, scope)
    # A forked worker starts its threads, and appears in `ordoq_status`, at its first request.
    runtime = current.get_runtime()
    runtime.peers.record_request()
    if sender is not None and sender.__module__ != "django.test.client":
        runtime.enter_server_mode()
        if runtime.store is not None:
            runtime.store.find_tasks()  # Import the task modules before the view does.
    runtime.enqueuer.context_capturer.record_request()
    method = environ.get("REQUEST_METHOD") if environ else scope and scope.get("method")
    if method not in ("GET", "HEAD"):
        requests_with_bodies.add(threading.get_ident())


def on_request_finished(**_: object) -> None:
    if runtime := current.get_existing_runtime():
        runtime.queue.run_deferred_jobs()
    request_tracker.get().record_finish()
    requests_with_bodies.discard(threading.get_ident())
