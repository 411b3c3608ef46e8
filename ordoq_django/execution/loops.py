"""The event loop that a process's async jobs share."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import Context
from functools import partial
from typing import Any

from .._internals import asgiref, python
from ..context.propagation import PropagatedContext
from ..core.current import current_attempt
from ..core.forks import PerProcess
from ..core.ports import LOOP_BLOCKED_THRESHOLD
from . import cache_clients, connections
from .connections import this_thread
from .scopes import create_task, current_scope
from .sync_calls import SyncThreads

_MAX_THREADS = 1000  # `to_thread()` threads start on demand, so no job waits for one.
# At most this many of those threads use the database at once, to leave connections for requests.
_MAX_CONNECTED_THREADS = 8


class _DefaultExecutor(ThreadPoolExecutor):
    """The loop's executor for `to_thread()` and DNS lookups."""

    def __init__(self) -> None:
        super().__init__(_MAX_THREADS, thread_name_prefix="asyncio")
        self._permits = threading.Semaphore(_MAX_CONNECTED_THREADS)

    def submit(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # Under gevent the pool's threads would be greenlets on the loop's thread, and asyncio would
        # not wake the loop for their results.
        submit: Callable[..., Future[Any]]
        submit = submit_to_native_thread if is_under_gevent() else super().submit
        attempt = current_attempt.get()
        propagated = (attempt and attempt.propagated) or PropagatedContext()
        future = submit(
            _call_with_job_state, propagated, self._permits, partial(func, *args, **kwargs)
        )
        if scope := current_scope.get():
            # A cancelled call keeps running, and its attempt counts as stuck until the call
            # returns.
            scope.track_future(future)
        return future


def is_under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_anything_patched())


def _call_with_job_state(
    propagated: PropagatedContext, permits: threading.Semaphore, func: partial[Any]
) -> Any:
    """Call `func` with the job's propagated state, then clean up for the thread's next job."""
    if not this_thread.is_ordoq_thread:
        connections.mark_ordoq_thread()
        cache_clients.reuse_clients_on_thread(is_shared=True)
    # `to_thread()` submits the bound method `Context.run`.
    if isinstance(context := getattr(func.func, "__self__", None), Context):
        asgiref.move_locals_to_current_thread(context)
    with ExitStack() as stack:
        this_thread.before_first_use = partial(_acquire_permit, stack, permits)
        try:
            with propagated.enter_states(on_another_thread=True):
                return func()
        finally:
            this_thread.before_first_use = None
            if this_thread.in_use:
                connections.reset_connections()
                # There can be too many of these threads for each to keep a connection open.
                connections.close_all()


def _acquire_permit(stack: ExitStack, permits: threading.Semaphore) -> None:
    this_thread.before_first_use = None
    stack.enter_context(permits)


def submit_to_native_thread(func: Callable[..., Any], *args: Any) -> Future[Any]:
    future: Future[Any] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(func(*args))
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    python.start_native_thread(resolve_future)
    return future


class LoopThread:
    def __init__(self, sync_threads: SyncThreads) -> None:
        started: Future[asyncio.AbstractEventLoop] = Future()
        self.ended: Future[None] = Future()
        self.ident = 0
        self._probe_sent_at: float | None = None  # None unless a probe is pending.
        self._is_stopping = False
        # Use a native thread: with a greenlet, gevent's requests would find a running loop on their
        # own thread.
        python.start_native_thread(lambda: Context().run(self._run_loop, sync_threads, started))
        self.loop = started.result()

    def _run_loop(
        self, sync_threads: SyncThreads, started: Future[asyncio.AbstractEventLoop]
    ) -> None:
        try:
            loop = asyncio.new_event_loop()
        except BaseException as error:
            started.set_exception(error)
            return
        self.ident, executor = threading.get_ident(), _DefaultExecutor()
        loop.set_default_executor(executor)
        loop.set_task_factory(create_task)
        cache_clients.reuse_clients_on_thread(is_shared=True)
        loop.call_soon(started.set_result, loop)
        with asgiref.route_sync_calls(loop, sync_threads):
            while not self._is_stopping:
                with suppress(SystemExit, KeyboardInterrupt):  # A job's subtask can raise these.
                    loop.run_forever()
        loop.close()
        executor.shutdown()
        self.ended.set_result(None)

    def call_soon(self, func: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self.loop.call_soon_threadsafe(func, *args, context=Context())

    def send_probe(self) -> None:
        """Send a probe that detects a blocked loop. This is safe under the queue's lock."""
        if self._probe_sent_at is None:
            self._probe_sent_at = time.monotonic()
            self.call_soon(self._acknowledge_probe)

    def _acknowledge_probe(self) -> None:
        self._probe_sent_at = None

    @property
    def is_blocked(self) -> bool:
        return time.monotonic() - (self._probe_sent_at or math.inf) > LOOP_BLOCKED_THRESHOLD

    def confirm_blocked(self) -> bool:
        """Wait for a pending probe, if any, and return True if the loop is blocked."""
        if (probe_sent_at := self._probe_sent_at) is not None and not self.is_blocked:
            acknowledged: Future[None] = Future()
            self.call_soon(acknowledged.set_result, None)
            with suppress(TimeoutError):
                acknowledged.result(
                    probe_sent_at + LOOP_BLOCKED_THRESHOLD * 1.05 - time.monotonic()
                )
        return self.is_blocked

    def stop_when_idle(self) -> None:
        def stop_if_idle() -> None:
            if tasks := asyncio.all_tasks(self.loop):
                tasks.pop().add_done_callback(lambda _: self.loop.call_soon(stop_if_idle))
            else:
                self._is_stopping = True
                self.loop.stop()

        self.call_soon(stop_if_idle)


class Loops:
    def __init__(self) -> None:
        self.sync_threads = SyncThreads()
        self._current: LoopThread | None = None
        self._lock = threading.Lock()

    def get_current(self) -> LoopThread:
        thread = self._current
        if thread is None or thread.confirm_blocked():
            with self._lock:
                if self._current is thread:
                    self._current = LoopThread(self.sync_threads)
                    if thread is not None:
                        thread.stop_when_idle()
            return self.get_current()
        return thread

    def stop_threads(self, timeout: float) -> None:
        thread, self._current = self._current, None
        if thread is not None:
            thread.stop_when_idle()
            with suppress(TimeoutError):
                thread.ended.result(0 if thread.is_blocked else timeout)


loops = PerProcess(Loops)
