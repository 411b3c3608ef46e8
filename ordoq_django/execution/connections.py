"""Tracks the calling thread's database connections, and cleans them up as after a request.

The cleanup runs only for jobs that use a connection.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections

from .._internals import db
from ..core import events
from ..core.current import current_attempt
from ..core.records import Attempt
from ..telemetry.dispatcher import call_suppressing_errors
from .sessions import Session

_HEALTH_CHECK_IDLE_SECONDS = 0.5
_OPEN_TRANSACTION_DETAILS = {
    "reason": "the task ended inside atomic(), so its writes in that block were rolled back"
}


class _ThreadState(threading.local):
    # This is cached because a lookup in `django.db.connections` costs as much as a whole job.
    connections: tuple[db.Connection, ...] = ()
    is_ordoq_thread = False  # If False, the application manages this thread's connections.
    # These two flags apply to Ordoq's threads, and `reset_connections()` clears them.
    in_use = False
    has_session_state = False  # True once SQL that may change session state has run.
    used_at = 0.0
    before_first_use: Callable[[], object] | None = None


this_thread = _ThreadState()

# Any thread can add to these sets at any time, so iterate over a copy.
_application_connections: set[weakref.ref[db.Connection]] = set()
_ordoq_connections: set[weakref.ref[db.Connection]] = set()


def refresh_connections() -> None:
    """Update `this_thread.connections`. Call this when the thread may have a new connection."""
    this_thread.connections = tuple(connections.all(initialized_only=True))


def register_connection(connection: db.Connection) -> None:
    if connection not in this_thread.connections:
        refresh_connections()
    if "ordoq_session" not in vars(connection):
        is_reusable = this_thread.is_ordoq_thread and connection.vendor == "postgresql"
        vars(connection)["ordoq_session"] = Session(connection) if is_reusable else None
        registry = _ordoq_connections if this_thread.is_ordoq_thread else _application_connections
        registry.add(weakref.ref(connection, registry.discard))
    if this_thread.is_ordoq_thread:
        _install_usage_hooks(connection)
        this_thread.in_use, this_thread.used_at = True, time.monotonic()


def _get_session(connection: db.Connection) -> Session | None:
    return vars(connection).get("ordoq_session")


def mark_ordoq_thread() -> None:
    """Mark the calling thread as Ordoq's, and make its connections bypass the connection pool.

    A job can hold its connection for minutes, and a stuck job indefinitely.
    """
    this_thread.is_ordoq_thread = True
    for alias in connections:
        with suppress(ImproperlyConfigured):  # For example, an unused driver is not installed.
            _install_usage_hooks(connections[alias])
            db.bypass_pool(connections[alias])


def _install_usage_hooks(connection: db.Connection) -> None:
    if "ordoq_is_watched" not in vars(connection):
        vars(connection)["ordoq_is_watched"] = True
        db.wrap_connection_use(
            connection, _prepare_connection_use, partial(_open_server_cursor, connection)
        )


def _prepare_connection_use(ensure_connection: Callable[[], None]) -> None:
    if not this_thread.in_use and this_thread.is_ordoq_thread:
        this_thread.in_use = True
        if this_thread.before_first_use is not None:
            this_thread.before_first_use()
        if current_attempt.get() is not None:
            _close_unusable_connections()
    ensure_connection()


def _close_unusable_connections() -> None:
    # Without this check, a database restart would fail the next job on each worker.
    needs_health_check = time.monotonic() - this_thread.used_at > _HEALTH_CHECK_IDLE_SECONDS
    for connection in filter(db.get_driver_connection, this_thread.connections):
        with suppress(Error):
            db.close_if_unusable_or_obsolete(connection)
            if needs_health_check:
                db.close_if_unusable(connection)


def _open_server_cursor(connection: db.Connection, open_cursor: Callable[[], Any]) -> Any:
    cursor, this_thread.has_session_state = open_cursor(), True
    if session := _get_session(connection):
        session.has_cursors = True
    return cursor


def is_in_transaction() -> bool:
    return any(map(db.is_in_atomic_block, this_thread.connections))


def get_aliases_awaiting_commit() -> list[str]:
    """Return the aliases whose open transaction will run its `on_commit()` hooks."""
    return [connection.alias for connection in filter(db.commits_on_exit, this_thread.connections)]


def is_any_in_transaction(*, include_ordoq_threads: bool) -> bool:
    """Return True if a connection of any thread has an open transaction."""
    for reference in (
        _application_connections | _ordoq_connections
        if include_ordoq_threads
        else _application_connections.copy()
    ):
        if (connection := reference()) is not None and not db.is_in_autocommit(connection):
            return True
    return False


def are_connections_clean() -> bool:
    return all(
        db.is_in_autocommit(connection)
        and not (db.is_in_atomic_block(connection) or db.has_errors(connection))
        for connection in this_thread.connections
    )


def has_open_connections() -> bool:
    """Return True if the thread has a connection that must be reset before it goes idle."""
    sessions = filter(None, map(_get_session, this_thread.connections))
    return this_thread.in_use or any(session.is_retained for session in sessions)


def reset_connections(*, expects_more_jobs: bool = False) -> bool:
    """Do Django's between-request cleanup. Return True if a transaction was still open."""
    had_open_transaction = False
    for connection in this_thread.connections:
        db.clear_query_log(connection)
        with suppress(Error):  # A failed rollback closes the connection.
            while db.is_in_atomic_block(connection):
                had_open_transaction = True
                db.roll_back_innermost_block(connection)
        session = _get_session(connection)
        if session is not None and not expects_more_jobs:
            session.close_retained()
        with suppress(Error):
            if session is not None and expects_more_jobs and db.is_reusable_but_expired(connection):
                session.reset_and_retain()
                connection.close()
            else:
                db.close_if_unusable_or_obsolete(connection)
    this_thread.in_use = this_thread.has_session_state = False
    this_thread.used_at = time.monotonic() if expects_more_jobs else 0.0
    return had_open_transaction


def release_connections(attempt: Attempt | None) -> None:
    """Reset the connections after `attempt` used them, and report a transaction left open."""
    had_open_transaction = call_suppressing_errors(
        partial(reset_connections, expects_more_jobs=True)
    )
    if had_open_transaction and attempt is not None and not attempt.job.spec.is_callback:
        attempt.job.queue.emit_event(
            events.TRANSACTION_LEFT_OPEN, attempt, _OPEN_TRANSACTION_DETAILS
        )


def close_all() -> None:
    for connection in this_thread.connections:
        if session := _get_session(connection):
            session.close_retained()
        with suppress(Error):
            connection.close()
