"""Calls a task's function with the setup and cleanup that Django gives a view."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from logging import INFO
from threading import Thread
from types import AsyncGeneratorType, GeneratorType
from typing import Any, cast

from asgiref.sync import sync_to_async
from django.core.cache import caches

from .._internals.django import wait_for_apps
from ..context.propagation import PropagatedContext, inherit_context
from ..core import events
from ..core.calls import Call
from ..core.current import current_attempt, raise_if_interrupted
from ..core.errors import InvalidJob, StackFrame
from ..core.records import NO_CONTEXT, Attempt, Failure, JobRecord, Outcome, StartDenied, Success
from ..core.retries import classify_exception
from ..serialization import codec
from ..serialization.arguments import Arguments
from ..serialization.originals import copy_arguments, restore_keys
from ..signals import TelemetrySignal
from ..telemetry.dispatcher import EventDispatcher, call_suppressing_errors
from ..telemetry.tracebacks import clear_internal_frames
from ..transaction_guard import raise_if_transaction_aborts
from . import cache_clients, connections, queries, stacks, transactions
from .awaiting import AttemptLoop, await_in_context, run_from_thread
from .connections import this_thread
from .loops import loops, submit_to_native_thread
from .scopes import Scope, current_scope

_UNREPORTED_SUCCESS = Success(None, False)
_noop: Any = tuple
# The return types of an async generator function and of `contextlib`'s decorated generators.
_LAZY_RESULT_TYPES = (
    AsyncGeneratorType,
    type(contextmanager(_noop)()),
    type(asynccontextmanager(_noop)()),
)
_set_attempt, _set_scope = current_attempt.set, current_scope.set


class _StartDeniedError(Exception):
    """Aborts an attempt whose start was denied. `args[0]` is the `StartDenied`."""


class Runner:
    def __init__(self, dispatcher: EventDispatcher, is_ready: Callable[[], bool]) -> None:
        self.is_ready = is_ready
        self.end_forked_child: Callable[[BaseException | None], object] | None = None
        self._is_logged = dispatcher.is_enabled

    def run(self, attempt: Attempt) -> Outcome:
        job_context = Context()  # A new context isolates each job's context variables.
        try:
            value = job_context.run(_call_task, job_context, attempt)
        except BaseException as error:
            try:
                return self._handle_failure(attempt, error)
            finally:
                del attempt, job_context  # The exception's traceback references this frame.
        if value is None and not (
            self.end_forked_child or TelemetrySignal.in_use or self._is_logged(INFO)
        ):
            return _UNREPORTED_SUCCESS
        return self._handle_success(value)

    def run_call(self, call: Call) -> Outcome:
        call_context = Context()
        try:
            return self._handle_success(call_context.run(_perform_call, call_context, call))
        except BaseException as error:
            self._end_forked_child(error)
            clear_internal_frames(error)
            return Failure(error, None)

    def run_inline(self, work: Attempt | Call) -> Outcome:
        if isinstance(work, Call):
            return self.run_call(work)
        # On Ordoq's threads, `guard_connection()` runs when a connection opens.
        for connection in () if this_thread.is_ordoq_thread else this_thread.connections:
            queries.guard_connection(connection)
        return self.run(work)

    async def _run_async(self, job_context: Context, scope: Scope) -> Outcome:
        try:
            return self._handle_success(await _await_task(job_context, scope))
        except BaseException as error:
            try:
                return self._handle_failure(cast(Attempt, scope.attempt), error)
            finally:
                del job_context

    def _handle_success(self, value: object) -> Outcome:
        self._end_forked_child(None)
        return Success(value, TelemetrySignal.in_use or self._is_logged(INFO))

    def _handle_failure(self, attempt: Attempt, error: BaseException) -> Outcome:
        if isinstance(error, _StartDeniedError):
            return cast(StartDenied, error.args[0])
        self._end_forked_child(error)
        clear_internal_frames(error)
        return classify_exception(attempt, error)

    def _end_forked_child(self, error: BaseException | None) -> None:
        # A forked child must exit here, or it would run its parent's next job.
        if self.end_forked_child is not None:
            self.end_forked_child(error)

    def get_event_loop(self) -> AttemptLoop:
        return AttemptLoop(loops.get().get_current(), self._run_async)

    def stop_sync_threads(self) -> list[Thread]:
        return loops.get().sync_threads.stop_threads()

    def mark_waiting(self) -> AbstractContextManager[object]:
        return loops.get().sync_threads.mark_waiting()

    def wait_until_ready(self) -> None:
        wait_for_apps()

    @contextmanager
    def enter_thread_scope(self) -> Iterator[None]:
        connections.mark_ordoq_thread()
        cache_clients.reuse_clients_on_thread(is_shared=False)
        try:
            yield
        finally:
            call_suppressing_errors(connections.close_all)

    def needs_connection_reset(self) -> bool:
        return connections.has_open_connections()

    def reset_connections(self) -> None:
        call_suppressing_errors(connections.reset_connections)

    def capture_stack(self, attempt: Attempt) -> Sequence[StackFrame]:
        return stacks.capture_stack(attempt)

    def list_uncommitted_jobs(self) -> list[JobRecord]:
        return transactions.list_uncommitted_jobs()

    def guard_transactions(self) -> AbstractContextManager[object]:
        return raise_if_transaction_aborts("a job that ran in the caller")

    def is_in_transaction(self) -> bool:
        return connections.is_in_transaction()

    async def call_in_sync_thread(self, func: Callable[[], None]) -> None:
        await sync_to_async(func)()


def _call_task(job_context: Context, attempt: Attempt) -> Any:
    job = attempt.job
    # Read these before checking for an interruption, because a terminal job clears them.
    func, args, kwargs = job.spec.func, job.args, job.kwargs
    # Inline the common case of `needs_start_permission`, to save a call for each job.
    if (job.persistence or job.name or job.spec.rate) and job.needs_start_permission:
        _request_start(attempt)
    if job.has_containers:
        args, kwargs = _prepare_arguments(job, (args, kwargs))
    propagated = _prepare_attempt(attempt)
    variable_count = len(job_context)
    try:
        if propagated is not None:
            return _call_with_states(propagated, partial(func, *args, **kwargs))
        value = func(*args, **kwargs) if kwargs else func(*args)  # `**` copies the dict.
        return None if value is None else _resolve_result(value)
    finally:
        if this_thread.in_use:
            current_attempt.set(None)  # The cleanup's own queries must not be interrupted.
            connections.release_connections(attempt)
        if len(job_context) > variable_count:  # Creating a cache client adds a context variable.
            call_suppressing_errors(caches.close_all)


async def _await_task(job_context: Context, scope: Scope) -> Any:
    attempt = cast(Attempt, scope.attempt)
    job = attempt.job
    func, args, kwargs = job.spec.func, job.args, job.kwargs
    if job.needs_start_permission:
        await _run_in_native_thread(_request_start, attempt)
    if job.has_containers:
        args, kwargs = _prepare_arguments(job, (args, kwargs))
    propagated = _prepare_attempt(attempt)
    _set_scope(scope)
    variable_count = len(job_context)
    try:
        value: Any
        if propagated is None:
            attempt.coroutine = value = func(*args, **kwargs)
        else:
            value = _await_with_states(propagated, attempt, partial(func, *args, **kwargs))
        while value is not None and issubclass(type(value), Coroutine):
            value = await value
        return None if value is None else _resolve_result(value)
    finally:
        attempt.coroutine = None
        if len(job_context) > variable_count:
            call_suppressing_errors(caches.close_all)


def _perform_call(call_context: Context, call: Call) -> object:
    try:
        return call.func(call.argument)
    finally:
        # Calls come in bursts, and reconnecting costs more than one call.
        if this_thread.in_use and not connections.are_connections_clean():
            connections.release_connections(None)
        if call_context:
            call_suppressing_errors(caches.close_all)


async def _run_in_native_thread(func: Callable[[Attempt], None], attempt: Attempt) -> None:
    try:
        # The loop's executor would retain as many threads as the peak number of waiting jobs.
        future = submit_to_native_thread(Context().run, func, attempt)
    except RuntimeError:  # No thread could be started.
        return func(attempt)
    await asyncio.wrap_future(future)


async def _await_with_states(
    propagated: PropagatedContext, attempt: Attempt, call: Callable[[], Any]
) -> Any:
    call_result = (
        await sync_to_async(_call_and_fetch_rows)(propagated, call) if propagated.has_rows else None
    )

    async def await_result() -> Any:
        value: Any = call_result if propagated.has_rows else call()
        attempt.coroutine = value
        while issubclass(type(value), Coroutine):
            value = await value
        return value

    return await await_in_context(propagated, await_result, enter_all_states=True)


def call_and_await(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _resolve_result(func(*args, **kwargs))


def _resolve_result(value: Any) -> Any:
    """Await `value` if it is a coroutine, and reject a generator or context manager.

    This inspects the value because a sync decorator can hide that a function is async.
    """
    while issubclass(type(value), Coroutine):
        value = run_from_thread(value)
    if _is_unevaluated(value):
        raise InvalidJob(
            "The task returned a generator or a context manager, so its body has not run. "
            "Make the task a function that iterates over the generator or enters the context."
        )
    return value


def _is_unevaluated(value: object) -> bool:
    if type(value) is GeneratorType:
        is_expression = value.gi_code.co_name == "<genexpr>"
        return not is_expression and inspect.getgeneratorstate(value) == inspect.GEN_CREATED
    return type(value) in _LAZY_RESULT_TYPES


def _request_start(attempt: Attempt) -> None:
    if denial := attempt.job.queue.request_start(attempt):
        raise _StartDeniedError(denial)


def _prepare_arguments(job: JobRecord, arguments: Arguments) -> Arguments:
    """Before the first attempt, give the job its own model instances and keep a snapshot."""
    if job.originals is not None:
        return arguments
    with suppress(Exception):  # Arguments that cannot be copied cannot be serialized either.
        if job.captured_keys:
            # The enqueuer runs concurrently, and deleting its instance would clear the primary key.
            is_concurrent = this_thread.is_ordoq_thread or job.spec.on_loop
            arguments = restore_keys(arguments, job.captured_keys, copies_all=is_concurrent)
            job.args, job.kwargs = arguments
        job.originals = copy_arguments(arguments)
    return arguments


def _prepare_attempt(attempt: Attempt) -> PropagatedContext | None:
    """Set up the current context for `attempt`, on a thread or on the event loop.

    Return the propagated context if it still has states to enter or rows to fetch.
    """
    job = attempt.job
    context = job.context
    propagated: PropagatedContext | None = job.propagated
    if TelemetrySignal.in_use and not job.spec.is_callback:
        job.queue.emit_event(events.STARTED, attempt, {})
    if attempt.interruption is not None:
        raise_if_interrupted(attempt)
    if context is not NO_CONTEXT:
        inherit_context(context)
    _set_attempt(attempt)
    if propagated is None:
        return None
    attempt.propagated = propagated
    propagated.activate()
    return propagated if propagated.states or propagated.has_rows else None


def _call_with_states(propagated: PropagatedContext, call: Callable[[], Any]) -> Any:
    with propagated.enter_states():
        return _resolve_result(_call_and_fetch_rows(propagated, call))


def _call_and_fetch_rows(propagated: PropagatedContext, call: Callable[[], Any]) -> Any:
    """Return `call()`. If the result is a coroutine, first fetch a stored job's lazily loaded rows,
    because a coroutine cannot run sync queries."""
    value = call()
    if propagated.has_rows and issubclass(type(value), Coroutine):
        codec.fetch_lazy_rows(
            [[state for _, state in propagated.states], [*copy_context().values()]]
        )
    return value
