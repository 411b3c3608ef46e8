"""Access to asgiref's private locals, executors and event loop reference."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any

from asgiref.local import Local
from asgiref.sync import AsyncToSync, SyncToAsync, _restore_context

from .patching import assert_internals

# The names of the context variables that store each `Local` (such as Django's caches and active
# language) and a request's executors.
VARIABLES = frozenset(
    ("asgiref.local", "thread_sensitive_context", "deadlock_context", "async_single_thread_context")
)


def find_variable_set_by(action: Callable[[], object]) -> ContextVar[Any]:
    """Return the context variable that backs the `Local` that `action` writes to."""
    context = Context()
    context.run(action)
    assert_internals(len(context) == 1, "asgiref keeping a Local in one context variable")
    return next(iter(context))


assert_internals(
    {
        find_variable_set_by(lambda: setattr(Local(), "probe", None)).name,
        SyncToAsync.thread_sensitive_context.name,
        SyncToAsync.deadlock_context.name,
    }
    <= VARIABLES,
    "the names of asgiref's context variables",
)
assert_internals(
    {"main_event_loop", "main_event_loop_pid"} <= set(SyncToAsync.thread_handler.__code__.co_names),
    "asgiref's SyncToAsync.threadlocal.main_event_loop",
)


@contextmanager
def bind_async_to_sync_loop(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Make `async_to_sync` on this thread use `loop` instead of starting a new loop.

    Guarantees that all of a process's job coroutines run on the shared event loop.
    """
    state = vars(SyncToAsync.threadlocal)
    previous_state = state.copy()
    state.update(main_event_loop=loop, main_event_loop_pid=os.getpid(), task_context=None)
    try:
        yield
    finally:
        state.clear()
        state.update(previous_state)


@contextmanager
def route_sync_calls(loop: asyncio.AbstractEventLoop, executor: Any) -> Iterator[None]:
    """Send `sync_to_async` calls on `loop` to `executor`, unless a thread is blocked on the caller.

    Guarantees that one async job's ORM calls neither block another's nor share its transaction, as
    they would on asgiref's single default thread.
    """
    AsyncToSync.loop_thread_executors[loop] = executor
    try:
        yield
    finally:
        del AsyncToSync.loop_thread_executors[loop]


def move_locals_to_current_thread(context: Context) -> None:
    """Make the `Local` values in `context` visible to the calling thread. asgiref hides them
    from every thread except the one that set them."""
    context.run(_restore_context, context.copy())


def is_per_thread(local: Local) -> bool:
    return isinstance(local._storage, threading.local)


def get_local_attributes(local: Local) -> dict[str, Any]:
    """Return the attributes of `local` that the caller sees. asgiref has no public API for this."""
    storage = local._storage
    names = vars(storage) if isinstance(storage, threading.local) else storage._storage().data
    return {name: getattr(local, name) for name in list(names) if hasattr(local, name)}


def replace_attributes(local: Local, attributes: dict[str, Any]) -> None:
    for name in get_local_attributes(local).keys() - attributes.keys():
        delattr(local, name)
    for name, value in attributes.items():
        setattr(local, name, value)


def get_asgi_request() -> object:
    """Return an object that identifies the current ASGI request, both in its coroutines and on its
    sync thread, or None outside a request."""
    return SyncToAsync.thread_sensitive_context.get(None)
