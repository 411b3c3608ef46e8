"""Awaits and cancels a job's coroutine on the shared event loop.

Attempts of `async def` tasks run directly on the loop. Any other coroutine, such as a callback's,
is submitted by a thread, which blocks on it and executes its `sync_to_async` calls.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync

from .._internals import asgiref
from ..context.propagation import PropagatedContext
from ..core.current import current_attempt, get_remaining_seconds
from ..core.records import Attempt, Outcome
from .connections import this_thread
from .loops import LoopThread, loops
from .scopes import Scope, ThreadLocalCoroutine, current_scope

type RunAsync = Callable[[Context, Scope], Awaitable[Outcome]]


class AttemptLoop:
    """The queue's interface to the event loop thread."""

    def __init__(self, thread: LoopThread, run_attempt: RunAsync) -> None:
        self.thread = thread.ident
        self.call_soon, self.send_probe = thread.call_soon, thread.send_probe
        self._thread = thread
        self._run_attempt = run_attempt
        # This also holds a strong reference to each asyncio task.
        self._scopes: dict[Attempt, Scope] = {}

    @property
    def is_blocked(self) -> bool:
        return self._thread.is_blocked

    def start(self, attempt: Attempt, on_end: Callable[[Attempt, Outcome], None]) -> None:
        job_context = Context()  # A new context isolates each job's context variables.
        asyncio.Task(
            self._supervise_attempt(job_context, attempt, on_end),
            loop=self._thread.loop,
            context=job_context,
            eager_start=True,
        )

    async def _supervise_attempt(
        self, job_context: Context, attempt: Attempt, on_end: Callable[[Attempt, Outcome], None]
    ) -> None:
        scope = self._scopes[attempt] = Scope(attempt)
        outcome = await self._run_attempt(job_context, scope)
        del self._scopes[attempt]
        scope.close(partial(on_end, attempt, outcome))
        scope.attempt = None
        del job_context, attempt, outcome  # An exception's traceback may reference this frame.

    def interrupt(self, attempt: Attempt) -> None:
        self.call_soon(self._interrupt_scope, attempt)

    def _interrupt_scope(self, attempt: Attempt) -> None:
        if (scope := self._scopes.get(attempt)) is not None:
            scope.interrupt()


async def await_in_context(
    propagated: PropagatedContext,
    create_awaitable: Callable[[], Awaitable[Any]],
    *,
    enter_all_states: bool,
) -> Any:
    """Await `create_awaitable()` with the carrier states of `propagated` entered.

    If `enter_all_states` is False, only the thread-bound states are entered.
    """
    scope = current_scope.get()
    assert scope is not None
    with ExitStack() as stack:
        for carrier, state in propagated.states:
            if (attributes := carrier.get_thread_attributes()) is not None:
                scope.thread_locals += ((attributes, dict(state)),)
            elif enter_all_states or carrier.is_thread_bound:
                stack.enter_context(carrier.enter(state))
        if scope.thread_locals:
            return await ThreadLocalCoroutine(_create_and_await(create_awaitable), scope)
        return await create_awaitable()


async def _create_and_await(create_awaitable: Callable[[], Awaitable[Any]]) -> Any:
    return await create_awaitable()


def run_from_thread(coroutine: Coroutine[Any, Any, Any]) -> Any:
    thread, attempt = loops.get().get_current(), current_attempt.get()
    errors: list[BaseException] = []
    if attempt is not None:
        attempt.coroutine = coroutine
    try:
        with asgiref.bind_async_to_sync_loop(thread.loop):
            value = async_to_sync(_await_in_scope)(
                coroutine, thread, this_thread.is_ordoq_thread, errors
            )
    finally:
        if attempt is not None:
            attempt.coroutine = None
    if errors:
        raise errors.pop()
    return value


async def _await_in_scope(
    coroutine: Coroutine[Any, Any, Any],
    thread: LoopThread,
    has_timer: bool,
    errors: list[BaseException],
) -> Any:
    attempt = current_attempt.get()
    token = current_scope.set(scope := Scope(attempt))
    scope.has_calling_thread = True
    loop, context = asyncio.get_running_loop(), copy_context()

    def schedule_interrupt() -> None:
        loop.call_soon_threadsafe(scope.interrupt, context=context)
        thread.send_probe()

    try:
        if attempt is None:
            return await coroutine
        if not has_timer:
            _enforce_timeout(scope)
        with attempt.job.queue.watch_interruption(attempt, schedule_interrupt):
            propagated = attempt.propagated or PropagatedContext()
            return await await_in_context(propagated, lambda: coroutine, enter_all_states=False)
    except BaseException as error:
        # Raising `error` through asgiref would create a reference cycle with asgiref's frames,
        # which reference the job's arguments.
        errors.append(error)
    finally:
        scope.close((closed := asyncio.Event()).set)
        await closed.wait()
        scope.attempt = None
        current_scope.reset(token)


def _enforce_timeout(scope: Scope) -> None:
    """Time out the attempt of `scope` in a queue that has no timer thread."""
    if scope.task is None or (attempt := scope.attempt) is None:
        return
    if remaining_seconds := get_remaining_seconds(attempt):
        # The empty context keeps the timer from retaining the job's context variables.
        scope.task.get_loop().call_later(
            remaining_seconds, _enforce_timeout, scope, context=Context()
        )
    elif attempt.interruption is None:
        attempt.job.queue.expire_attempts()
