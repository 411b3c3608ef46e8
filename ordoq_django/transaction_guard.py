"""Detects a database error that was suppressed inside the caller's transaction.

Such an error can abort the transaction. `atomic()` then rolls it back without raising, so the
caller would lose its writes and not know.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connections
from django.db.transaction import TransactionManagementError

from ._internals import db


class TransactionAborted(TransactionManagementError):
    """This is a database `Error`, so code that catches those goes inside the guard's block."""


@contextmanager
def raise_if_transaction_aborts(operation: str) -> Iterator[None]:
    """Raise `TransactionAborted` if the block aborts a transaction that was open before it."""
    active_connections = [
        connection
        for connection in connections.all(initialized_only=True)
        if not db.is_in_autocommit(connection) and not db.is_transaction_aborted(connection)
    ]
    try:
        yield
    except TransactionAborted:
        raise
    except Exception as error:
        _check_connections(active_connections, operation, error)
        raise
    _check_connections(active_connections, operation, None)


def _check_connections(
    active_connections: list[db.Connection], operation: str, cause: Exception | None
) -> None:
    for connection in filter(db.is_transaction_aborted, active_connections):
        raise TransactionAborted(
            f"A database error in {operation} aborted the transaction on {connection.alias!r}, "
            "so none of its writes will be committed. Run the whole transaction again."
        ) from cause
