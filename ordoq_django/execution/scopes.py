"""Supervises an attempt's coroutine, with its subtasks, sync calls and thread-local state."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any

from asgiref.sync import sync_to_async

from ..core.records import Attempt

current_scope: ContextVar[Scope | None] = ContextVar("ordoq.scope", default=None)


class Scope:
    """The resources of one async attempt. Only the event loop's thread accesses a scope."""

    __slots__ = ("__dict__", "attempt", "is_closed", "task")

    # True if the thread that waits for the coroutine executes its sync calls.
    has_calling_thread = False
    call_queue: Any = None  # A `SyncCallQueue`, created by the attempt's first sync call.
    # For each carrier's `threading.local`: its `__dict__`, and this attempt's values for it.
    thread_locals: tuple[tuple[dict[str, Any], dict[str, Any]], ...] = ()
    _pending: set[asyncio.Future[Any] | Future[Any]] | None = None
    _on_closed: Callable[[], object] | None = None

    def __init__(self, attempt: Attempt | None) -> None:
        self.attempt = attempt
        self.task = asyncio.current_task()  # None once the attempt's function has ended.
        self.is_closed = False

    def interrupt(self) -> None:
        """Cancel the coroutine. A sync call in progress still receives `JobInterrupted`, and the
        sync calls of the coroutine's cleanup do not."""
        if self.task is None or (attempt := self.attempt) is None:
            return

        def mark_delivered() -> None:
            attempt.interrupt_delivered = True

        if self.has_calling_thread:  # That thread executes the calls in order.
            self.task.get_loop().create_task(sync_to_async(mark_delivered)())
        elif self.call_queue is None or not self.call_queue.cancel():
            mark_delivered()
        attempt.was_interrupted = True
        self.task.cancel(attempt.interruption)

    def track_future(self, future: asyncio.Future[Any] | Future[Any]) -> None:
        """Keep the attempt from ending until `future` is done."""
        loop = asyncio.get_running_loop()

        def on_done(_: object) -> None:
            if isinstance(future, asyncio.Future):
                self._untrack_future(future)
            else:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self._untrack_future, future)

        if self._pending is None:
            self._pending = set()
        self._pending.add(future)
        future.add_done_callback(on_done)

    def _untrack_future(self, future: asyncio.Future[Any] | Future[Any]) -> None:
        assert self._pending is not None
        self._pending.discard(future)
        if not self._pending and self._on_closed is not None:
            on_closed, self._on_closed = self._on_closed, None
            self.close(on_closed)

    def close(self, on_closed: Callable[[], object]) -> None:
        """Cancel the remaining tasks, as `asyncio.run()` does, so that they cannot overlap the next
        job. Call `on_closed` when all tracked futures are done."""
        self.task = None
        if not self._pending and self.call_queue is not None:
            call_queue, self.call_queue = self.call_queue, None
            if (cleanup_future := call_queue.close()) is not None:
                self.track_future(cleanup_future)
        if self._pending:
            self._on_closed = on_closed
            for future in list(self._pending):
                if isinstance(future, asyncio.Future):
                    future.cancel("the job that started this task has ended")
        else:
            self.is_closed = True
            on_closed()


def create_task(
    loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
) -> asyncio.Task[Any]:
    """Create a task that the current scope tracks. This is the loop's task factory."""
    context: Context | None = options.get("context")
    scope = (context and context.get(current_scope)) or current_scope.get()
    if scope is None or scope.is_closed:
        return asyncio.Task(coroutine, loop=loop, **options)
    wrapped = ThreadLocalCoroutine(coroutine, scope) if scope.thread_locals else coroutine
    scope.track_future(task := asyncio.Task(wrapped, loop=loop, **options))
    return task


class ThreadLocalCoroutine(Coroutine[Any, Any, Any]):
    """A coroutine wrapper that installs its attempt's thread-locals for the duration of each step.
    django-multitenant reads a thread-local whenever a QuerySet is built."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], scope: Scope) -> None:
        self._coroutine = coroutine
        self._locals = scope.thread_locals

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any, /) -> Any:
        return self._run_step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._run_step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._run_step(self._coroutine.close)

    def _run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        previous_values = [
            _swap_attributes(attributes, attempt_values)
            for attributes, attempt_values in self._locals
        ]
        try:
            return step(*args)
        finally:
            for (attributes, attempt_values), previous in zip(
                self._locals, previous_values, strict=True
            ):
                _swap_attributes(attempt_values, _swap_attributes(attributes, previous))


def _swap_attributes(attributes: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    old = attributes.copy()
    attributes.clear()
    attributes.update(new)
    return old
