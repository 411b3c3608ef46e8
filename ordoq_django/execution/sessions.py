"""Reuses a PostgreSQL session for a worker's next job when Django would close it.

Django still runs its close and connect steps, so backend initialization, the time zone, the role
and `connection_created` are unaffected. Only the socket is reused, after a session reset.
"""

import os
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._internals import db

# A session is not reused after this long, even if its worker stayed busy.
_MAX_RETENTION_SECONDS = 1.0

# True if the (host, port) is not behind a connection pooler.
_is_direct_by_server: dict[object, bool] = {}


class Session:
    def __init__(self, connection: db.Connection) -> None:
        """`connection` must have just been opened."""
        # A server-side cursor that outlives its job would interfere with the next job.
        self.has_cursors = False
        self._connection = connection
        self._error_class = db.get_driver_error_class(connection)
        self._params = connection.get_connection_params()
        self._initial_modes = _get_driver_modes(db.get_driver_connection(connection))
        self._retained: Any = None
        self._retained_at, self._pid = 0.0, os.getpid()
        db.wrap_connect_and_close(connection, self._reuse_or_connect, self._close_unless_retained)

    @property
    def is_retained(self) -> bool:
        return self._retained is not None

    def reset_and_retain(self) -> None:
        """Reset the session before Django closes it, and retain it if no state remains."""
        driver_connection = db.get_driver_connection(self._connection)
        with suppress(self._error_class), driver_connection.cursor() as cursor:
            server = self._params.get("host"), self._params.get("port")
            if server not in _is_direct_by_server:
                cursor.execute("SELECT pg_backend_pid()")
                _is_direct_by_server[server] = (
                    cursor.fetchone()[0] == driver_connection.info.backend_pid
                )
            if not _is_direct_by_server[server]:
                return  # Behind a pooler, `DISCARD ALL` could reset another client's session.
            cursor.execute("DISCARD ALL")
            if not self.has_cursors and _get_driver_modes(driver_connection) == self._initial_modes:
                self._retained, self._retained_at = driver_connection, time.monotonic()

    def close_retained(self) -> None:
        retained, self._retained = self._retained, None
        if retained is not None and self._pid == os.getpid():
            with suppress(self._error_class):
                retained.close()

    def _close_unless_retained(self, close: Callable[[], None]) -> None:
        if self._retained is None:
            close()

    def _reuse_or_connect(self, connect: Callable[[Any], Any], params: dict[str, Any]) -> Any:
        self.has_cursors = False
        if self._retained is not None and self._can_reuse_for(params):
            retained, self._retained = self._retained, None
            return retained
        self.close_retained()
        self._params, self._pid = params.copy(), os.getpid()
        return connect(params)

    def _can_reuse_for(self, params: dict[str, Any]) -> bool:
        is_fresh = time.monotonic() - self._retained_at < _MAX_RETENTION_SECONDS
        if not (is_fresh and params == self._params and self._pid == os.getpid()):
            return False
        # The server writes to an idle session only to terminate it.
        with _Selector() as selector:
            selector.register(self._retained.fileno(), selectors.EVENT_READ)
            return not selector.select(0)


# Unlike epoll, poll and select need no file descriptor.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def _get_driver_modes(driver_connection: Any) -> object:
    """Return the driver-side settings that a job can change."""
    return (
        driver_connection.isolation_level,
        getattr(driver_connection, "read_only", None),
        driver_connection.cursor_factory,
    )
