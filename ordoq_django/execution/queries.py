"""Stops an interrupted attempt at its next query or commit, or in the middle of a query."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._internals import db
from ..core.current import (
    current_attempt,
    get_remaining_seconds,
    raise_if_interrupted,
)
from ..core.errors import JobInterrupted
from ..core.forks import PerProcess
from ..core.records import Attempt
from .canceller import Canceller
from .connections import this_thread

_SQLITE_STEPS_BETWEEN_CHECKS = 200_000  # This many steps take a few milliseconds.
_MAX_CANCEL_ATTEMPTS = 5
_CANCEL_RETRY_INTERVAL = 0.2
_FETCH_METHODS = ("fetchone", "fetchmany", "fetchall", "scroll")
_PSYCOPG2_COPY_METHODS = ("copy_expert", "copy_from", "copy_to")
_END = sentinel("_END")
_match_orm_statement = re.compile(
    r"""SAVEPOINT |BEGIN|(INSERT (\w+ )*INTO|UPDATE|DELETE FROM|\(*SELECT .* FROM \(*) ?["`]""",
    re.S,
).match
_find_session_side_effect = re.compile(r"advisory|set_config|get_lock|:=", re.I).search

canceller = PerProcess(Canceller)


def guard_connection(connection: db.Connection) -> None:
    """Make the queries and commits of `connection` interruptible during an attempt."""
    if (driver_connection := db.get_driver_connection(connection)) is None:
        return
    if connection.vendor == "sqlite":
        driver_connection.set_progress_handler(_should_stop, _SQLITE_STEPS_BETWEEN_CHECKS)
    elif connection.vendor == "postgresql":
        # Start the thread in advance, because cancels are posted under the queue's lock.
        canceller.get().start()
    is_new = db.guard_connection(connection, _guard_query, _guard_commit)
    if is_new and connection.vendor == "postgresql":
        db.guard_cursors(connection, _PostgresCursor)


def _should_stop() -> bool:
    attempt = current_attempt.get()
    return (
        attempt is not None
        and not attempt.interrupt_delivered
        and not get_remaining_seconds(attempt)
    )


def _guard_commit(rollback: Callable[..., None], commit: Callable[..., None], *args: str) -> None:
    if attempt := current_attempt.get():
        try:
            raise_if_interrupted(attempt)
        except JobInterrupted:
            rollback(*args)  # `atomic()` rolls back only if the commit raises a DatabaseError.
            raise
    commit(*args)


def _guard_query(
    execute: Callable[..., Any], sql: object, params: object, many: bool, context: dict[str, Any]
) -> Any:
    if current_attempt.get() is None or _is_savepoint_end(sql):
        return execute(sql, params, many, context)
    if not (this_thread.has_session_state or _is_stateless_sql(sql)):
        this_thread.has_session_state = True
    with _allow_interruption(context["connection"]):
        return execute(sql, params, many, context)


@contextmanager
def _allow_interruption(connection: db.Connection) -> Iterator[None]:
    attempt = current_attempt.get()
    if attempt is None or attempt.interrupt_delivered:
        yield
        return
    raise_if_interrupted(attempt)
    try:
        if connection.vendor == "postgresql":
            with _PostgresQuery(connection).cancel_with_attempt(attempt):
                yield
        else:
            yield
    except Exception:
        raise_if_interrupted(attempt)  # If a cancel failed the query, raise the interruption.
        raise


class _PostgresCursor:
    """A cursor mixin that guards the server calls that bypass `execute()`."""

    db: Any
    cursor: Any

    def callproc(self, *args: Any, **kwargs: Any) -> Any:
        this_thread.has_session_state = True
        with _allow_interruption(self.db):
            return super().callproc(*args, **kwargs)  # type: ignore[misc]

    @contextmanager
    def copy(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with (
            _allow_interruption(self.db),
            self._get_inherited_method("copy")(*args, **kwargs) as copy,
        ):
            yield copy

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._iter_interruptibly(self._get_inherited_method("stream")(*args, **kwargs))

    def __iter__(self) -> Iterator[Any]:
        rows: Iterator[Any] = super().__iter__()  # type: ignore[misc]
        return self._iter_interruptibly(rows) if self._is_server_side() else rows

    def __getattr__(self, name: str) -> Any:
        attribute = super().__getattr__(name)  # type: ignore[misc]
        is_server_fetch = name in _FETCH_METHODS and self._is_server_side()
        return (
            _allow_interruption(self.db)(attribute)
            if is_server_fetch or name in _PSYCOPG2_COPY_METHODS
            else attribute
        )

    def _get_inherited_method(self, name: str) -> Any:
        return getattr(super(), name, None) or getattr(self.cursor, name)

    def _is_server_side(self) -> bool:
        return bool(getattr(self.cursor, "name", None))

    def _iter_interruptibly(self, rows: Iterator[Any]) -> Iterator[Any]:
        try:
            while True:
                with _allow_interruption(self.db):
                    row = next(rows, _END)
                if row is _END:
                    return
                yield row
        finally:
            rows.close()  # type: ignore[attr-defined]


def _is_stateless_sql(sql: object) -> bool:
    """Return True only if `sql` is known to leave no state in the database session."""
    return (
        isinstance(sql, str)
        and bool(_match_orm_statement(sql))
        and not _find_session_side_effect(sql)
    )


def _is_savepoint_end(sql: object) -> bool:
    return isinstance(sql, str) and sql.startswith(("ROLLBACK TO", "RELEASE SAVEPOINT"))


class _PostgresQuery:
    def __init__(self, connection: db.Connection) -> None:
        self._error_class = db.get_driver_error_class(connection)
        self._driver_connection = db.get_driver_connection(connection)
        self._cancel_lock = threading.Lock()
        self._running_lock = threading.Lock()  # Held until the query ends.
        self._running_lock.acquire()

    @contextmanager
    def cancel_with_attempt(self, attempt: Attempt) -> Iterator[None]:
        try:
            with attempt.job.queue.watch_interruption(
                attempt, lambda: canceller.get().post_cancel(self._cancel_query)
            ):
                yield
        finally:
            # The server acknowledges a cancel after it has signalled the session. Waiting for the
            # acknowledgement keeps the cancel from hitting the next query, which may be another
            # job's.
            with self._cancel_lock:
                self._running_lock.release()

    def _cancel_query(self) -> None:
        # A cancel that arrives before its query has no effect, so retry until the query ends.
        for _ in range(_MAX_CANCEL_ATTEMPTS):
            with self._cancel_lock, suppress(self._error_class):
                if not self._running_lock.locked():
                    return
                # psycopg 2 has no `cancel_safe()`.
                getattr(self._driver_connection, "cancel_safe", self._driver_connection.cancel)()
            if self._running_lock.acquire(timeout=_CANCEL_RETRY_INTERVAL):
                return
