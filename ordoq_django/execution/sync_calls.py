"""The thread pool that executes async jobs' `sync_to_async` calls, including ORM calls.

A job acquires a thread for each call, and its calls run sequentially. The job keeps the thread
until it ends if the connection may have state: a transaction, a cursor, or the effects of raw SQL.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from ..core.policy import IDLE_TIMEOUT, Limits
from ..core.records import Attempt
from ..core.threads import start_thread
from ..telemetry.dispatcher import call_suppressing_errors
from . import cache_clients, connections
from .connections import this_thread
from .scopes import current_scope

# A thread that waits this long for its job's next call counts as blocked. Most jobs call again
# sooner, so an extra thread and connection would be wasted.
_BLOCKED_THRESHOLD = 0.05


class _Call(NamedTuple):
    func: Callable[[], Any]
    future: Future[Any]
    is_cleanup: bool  # True if the call was submitted after its coroutine was cancelled.


class SyncCallQueue:
    """The pending sync calls of one attempt, guarded by `SyncThreads._lock`."""

    def __init__(self, threads: SyncThreads, attempt: Attempt | None) -> None:
        self.attempt = attempt
        self.calls: deque[_Call] = deque()
        self.thread: _SyncThread | None = None
        self.timeout_suspended_until: float | None = None  # Set while waiting for a thread.
        self.is_cancelled = False
        # Set if the queue is closed while it has a thread.
        self.cleanup_future: Future[None] | None = None
        states = attempt.propagated.states if attempt and attempt.propagated else ()
        self.states = [(carrier, state) for carrier, state in states if carrier.is_thread_bound]
        self._threads = threads

    def close(self) -> Future[None] | None:
        return self._threads.close_queue(self)

    def cancel(self) -> bool:
        """Return True if a call is in progress, which has yet to receive the interruption."""
        self.is_cancelled = True
        self._threads.dispatch()  # The assigned thread may be stuck and need a replacement.
        return self.thread is not None and self.thread.is_calling


class _SyncThread:
    def __init__(self) -> None:
        self.wakeup_queue: SimpleQueue[None] = SimpleQueue()
        self.call_queue: SyncCallQueue | None = None
        self.is_calling = self.is_blocked = self.is_stopping = False
        self.thread: threading.Thread

    @property
    def is_unavailable(self) -> bool:
        attempt = self.call_queue and self.call_queue.attempt
        return self.is_blocked or bool(attempt and attempt.interruption)


class _ThreadState(threading.local):
    thread: _SyncThread | None = None


_this_sync_thread = _ThreadState()


class SyncThreads(Executor):
    """A pool of `ORDOQ_WORKERS` threads, plus one for each thread that is stuck or blocked."""

    limits: Limits | None = None

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: list[_SyncThread] = []
        self._idle: list[_SyncThread] = []
        self._waiting: dict[SyncCallQueue, None] = {}

    # Called on the event loop's thread

    def submit(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        scope, future = current_scope.get(), Future[Any]()
        if scope is None or scope.is_closed:
            call_queue = SyncCallQueue(self, None)
            call_queue.cleanup_future = Future()
        else:
            call_queue = scope.call_queue = scope.call_queue or SyncCallQueue(self, scope.attempt)
            scope.track_future(future)
        with self._lock:
            call_queue.calls.append(
                _Call(partial(func, *args, **kwargs), future, call_queue.is_cancelled)
            )
            if call_queue.thread is not None:
                call_queue.thread.wakeup_queue.put(None)
                return future
            self._waiting[call_queue] = None
            self.dispatch()
            attempt = call_queue.attempt
            must_wait = call_queue.thread is None and not call_queue.timeout_suspended_until
            if attempt is not None and must_wait:
                call_queue.timeout_suspended_until = attempt.job.queue.suspend_timeout(attempt)
        return future

    def close_queue(self, call_queue: SyncCallQueue) -> Future[None] | None:
        with self._lock:
            self._waiting.pop(call_queue, None)
            if call_queue.thread is not None:
                call_queue.cleanup_future = Future()
                call_queue.thread.wakeup_queue.put(None)
            return call_queue.cleanup_future

    def dispatch(self) -> None:
        # If no thread can be started, the existing threads process the calls.
        with self._lock, suppress(RuntimeError):
            while self._waiting and self._has_capacity():
                thread = self._idle.pop() if self._idle else self._start_thread()
                call_queue = next(iter(self._waiting))
                del self._waiting[call_queue]
                thread.call_queue, call_queue.thread = call_queue, thread
                thread.wakeup_queue.put(None)

    def _has_capacity(self) -> bool:
        worker_count, max_extra_threads = (
            (self.limits.workers, self.limits.max_stuck) if self.limits else (4, 16)
        )
        busy_count = len(self._threads) - len(self._idle)
        if busy_count < worker_count:
            return True
        unavailable_count = sum(thread.is_unavailable for thread in self._threads)
        return busy_count < worker_count + min(unavailable_count, max_extra_threads)

    def _start_thread(self) -> _SyncThread:
        thread = _SyncThread()
        thread.thread = start_thread("ordoq-sync", partial(self._run_thread, thread))
        self._threads.append(thread)
        return thread

    def stop_threads(self) -> list[threading.Thread]:
        with self._lock:
            idle = self._idle.copy()
            for thread in self._threads:
                thread.is_stopping = True
            for thread in idle:
                self._stop_thread(thread)
        return [thread.thread for thread in idle]

    def _stop_thread(self, thread: _SyncThread) -> None:
        self._threads.remove(thread)
        self._idle.remove(thread)
        thread.is_stopping = True
        thread.wakeup_queue.put(None)

    # Called on the pool's threads

    @contextmanager
    def mark_waiting(self) -> Iterator[None]:
        """Count the calling thread as blocked while it waits for the job queue or for its
        coroutine. Either may depend on another job that also needs a thread."""
        if (thread := _this_sync_thread.thread) is not None:
            thread.is_blocked = True
            self.dispatch()
        try:
            yield
        finally:
            if thread is not None:
                thread.is_blocked = False

    def _run_thread(self, thread: _SyncThread) -> None:
        _this_sync_thread.thread = thread
        connections.mark_ordoq_thread()
        cache_clients.reuse_clients_on_thread(is_shared=True)
        while self._wait_for_assignment(thread):
            self._process_queue(thread)
        call_suppressing_errors(connections.close_all)

    def _wait_for_assignment(self, thread: _SyncThread) -> bool:
        while True:
            with self._lock:
                if thread.call_queue is not None or thread not in self._threads:
                    return thread.call_queue is not None
            try:
                thread.wakeup_queue.get(
                    timeout=IDLE_TIMEOUT if connections.has_open_connections() else None
                )
            except Empty:
                call_suppressing_errors(connections.reset_connections)

    def _process_queue(self, thread: _SyncThread) -> None:
        call_queue = thread.call_queue
        assert call_queue is not None
        with self._lock:
            attempt, suspended_until = call_queue.attempt, call_queue.timeout_suspended_until
            call_queue.timeout_suspended_until = None
        if attempt is not None and suspended_until is not None:
            attempt.job.queue.resume_timeout(attempt, suspended_until)
        while True:
            with ExitStack() as states:
                while call := self._get_next_call(thread, call_queue):
                    self._execute_call(call, thread, call_queue, states)
                    del call
            if _has_connection_state():
                connections.release_connections(attempt)
            with self._lock:
                if not call_queue.calls:
                    self._release_thread(thread, call_queue)
                    return

    def _get_next_call(self, thread: _SyncThread, call_queue: SyncCallQueue) -> _Call | None:
        while (
            not call_queue.calls and call_queue.cleanup_future is None and _has_connection_state()
        ):
            try:
                thread.wakeup_queue.get(timeout=_BLOCKED_THRESHOLD)
            except Empty:
                with self.mark_waiting():
                    thread.wakeup_queue.get()
        return call_queue.calls.popleft() if call_queue.calls else None

    def _execute_call(
        self, call: _Call, thread: _SyncThread, call_queue: SyncCallQueue, states: ExitStack
    ) -> None:
        if not call.future.set_running_or_notify_cancel():
            return
        if (attempt := call_queue.attempt) is not None:
            attempt.sync_thread = threading.get_ident()
            attempt.interrupt_delivered |= call.is_cleanup
        thread.is_calling = True
        try:
            states.close()
            for carrier, state in call_queue.states:
                states.enter_context(carrier.enter(state))
            try:
                value = call.func()
            finally:  # Save the carrier states for the next call, which may run on another thread.
                call_queue.states = [
                    (carrier, carrier.create_reader()()) for carrier, _ in call_queue.states
                ]
                thread.is_calling = False
                if attempt is not None:
                    attempt.sync_thread = None
        except BaseException as error:
            call.future.set_exception(error)
            del call, call_queue, attempt  # The exception's traceback references this frame.
        else:
            call.future.set_result(value)

    def _release_thread(self, thread: _SyncThread, call_queue: SyncCallQueue) -> None:
        thread.call_queue = call_queue.thread = None
        self._idle.append(thread)
        self.dispatch()
        is_surplus = self.limits is not None and len(self._threads) > self.limits.workers
        if thread.call_queue is None and (is_surplus or thread.is_stopping):
            self._stop_thread(thread)
        if call_queue.cleanup_future is not None:
            call_queue.cleanup_future.set_result(None)


def _has_connection_state() -> bool:
    return this_thread.in_use and (
        this_thread.has_session_state or not connections.are_connections_clean()
    )
