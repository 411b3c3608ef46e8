"""Access to the private state of Django's database connections, and hooks that they lack."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from django.db import Error, connections, transaction
lazy from django.db.backends.base.base import BaseDatabaseWrapper

from .patching import assert_internals, wrap_method

type Connection = BaseDatabaseWrapper

_ABORTED_STATUSES = (3, 4)  # libpq's PQTRANS_INERROR and PQTRANS_UNKNOWN.


# Transactions


def is_in_autocommit(connection: Connection) -> bool:
    """Unlike `get_autocommit()`, this does not connect."""
    return connection.autocommit or connection.connection is None


def is_in_atomic_block(connection: Connection) -> bool:
    return connection.in_atomic_block


def commits_on_exit(connection: Connection) -> bool:
    """Return True if exiting the outermost `atomic()` commits. With autocommit off, it does not."""
    return connection.in_atomic_block and connection.commit_on_exit


def is_transaction_aborted(connection: Connection) -> bool:
    """Return True if the open transaction can no longer commit."""
    driver_connection = connection.connection
    if driver_connection is None or connection.needs_rollback or connection.closed_in_transaction:
        return True
    # After a failed raw query, PostgreSQL answers COMMIT with a rollback and no error.
    return (
        connection.vendor == "postgresql"
        and driver_connection.info.transaction_status in _ABORTED_STATUSES
    )


def has_committed(connection: Connection) -> bool:
    """Return True if the transaction has committed but its commit hooks have not run."""
    return connection.run_commit_hooks_on_set_autocommit_on and not connection.in_atomic_block


def roll_back_innermost_block(connection: Connection) -> None:
    transaction.atomic(connection.alias).__exit__(Error, Error(), None)


def is_only_in_test_transaction(connection: Connection) -> bool:
    blocks = connection.atomic_blocks
    return bool(blocks) and all(block._from_testcase for block in blocks)  # type: ignore[attr-defined]


# Commit hooks


def list_commit_hooks(connection: Connection) -> list[Callable[[], object]]:
    return [hook for _, hook, _ in connection.run_on_commit]


def has_commit_hooks(connection: Connection) -> bool:
    return bool(connection.run_on_commit)


def add_commit_hook(connection: Connection, hook: Callable[[], None]) -> None:
    """Add a commit hook that Django does not drop at a savepoint rollback.

    Guarantees that only a savepoint around `enqueue()` cancels a job. `on_commit()` compares
    savepoint ids, which `clean_savepoints()` lets repeat.
    """
    connection.run_on_commit.append((set(), hook, False))


def remove_commit_hooks(connection: Connection, should_remove: Callable[[object], bool]) -> None:
    """Guarantees that `captureOnCommitCallbacks()` returns only the application's hooks."""
    hooks = connection.run_on_commit
    hooks[:] = [entry for entry in hooks if not should_remove(entry[1])]


def watch_transactions(
    connection: Connection,
    *,
    run_commit_hooks: Callable[..., None],
    create_savepoint: Callable[..., Any],
    release_savepoint: Callable[..., None],
    roll_back_savepoint: Callable[..., None],
) -> None:
    """Wrap the commit hook and savepoint methods. Each wrapper receives Django's method first.

    Guarantees that a job runs if and only if the transaction and savepoints around its `enqueue()`
    commit. `on_commit()` ignores manual savepoints, and skips a hook if an earlier one raises.
    """
    wrap_method(connection, "run_and_clear_commit_hooks", run_commit_hooks)
    wrap_method(connection, "savepoint", create_savepoint)
    wrap_method(connection, "savepoint_commit", release_savepoint)
    wrap_method(connection, "savepoint_rollback", roll_back_savepoint)


# Connecting


def get_database_settings() -> Mapping[str, Mapping[str, Any]]:
    return connections.settings


def bypass_pool(connection: Connection) -> None:
    """Disable pooling for one thread's `connection`, before its first use.

    Guarantees that slow or stuck jobs cannot exhaust the pool that requests use.
    """
    settings = connection.settings_dict
    options = dict(settings["OPTIONS"])
    if options.pop("pool", None):
        connection.settings_dict = settings | {"OPTIONS": options}
        assert_internals(not getattr(connection, "pool", None), "a pool that depends on OPTIONS")


def wrap_connection_use(
    connection: Connection, before_use: Callable[..., None], open_server_cursor: Callable[..., Any]
) -> None:
    """Call `before_use` before any query or transaction, and `open_server_cursor` for each
    server-side cursor. Both receive Django's method.

    Guarantees that connections are checked and reset around each job that uses the database, at no
    cost to other jobs.
    """
    wrap_method(connection, "ensure_connection", before_use)
    wrap_method(connection, "chunked_cursor", open_server_cursor)


def wrap_connect_and_close(
    connection: Connection, connect: Callable[..., Any], close: Callable[..., None]
) -> None:
    """Wrap the methods that open and close the driver's connection, as a pool does.

    Guarantees that a busy worker does not reconnect for each job under `CONN_MAX_AGE = 0`.
    """
    wrap_method(connection, "get_new_connection", connect)
    wrap_method(connection, "_close", close)


def is_reusable_but_expired(connection: Connection) -> bool:
    """Return True if `CONN_MAX_AGE = 0` is the only reason to close `connection`."""
    driver_connection = connection.connection
    if (
        driver_connection is None
        or connection.errors_occurred
        or connection.settings_dict["CONN_MAX_AGE"] != 0
    ):
        return False
    return (
        not driver_connection.closed
        and bool(driver_connection.autocommit)
        and connection.autocommit
    )


def close_if_unusable(connection: Connection) -> None:
    if connection.connection is not None and not connection.is_usable():
        connection.close()


def default_to_immediate_transactions(connection: Connection) -> None:
    """Make an open SQLite `connection` begin its transactions with `BEGIN IMMEDIATE`.

    Guarantees that a transaction waits for a job's write instead of failing on a lock upgrade.
    """
    assert_internals(
        hasattr(connection, "transaction_mode"), "SQLite's DatabaseWrapper.transaction_mode"
    )
    connection.transaction_mode = "IMMEDIATE"  # type: ignore[attr-defined]


def begin_sqlite_transaction(connection: Connection) -> None:
    """Begin a transaction now. With autocommit off, the driver would wait for the first write."""
    if not connection.connection.in_transaction:
        with connection.cursor() as cursor:
            cursor.execute("BEGIN IMMEDIATE")


def is_in_memory(connection: Connection) -> bool:
    return connection.is_in_memory_db()  # type: ignore[attr-defined, no-any-return]


# Queries


def guard_connection(
    connection: Connection, query: Callable[..., Any], commit: Callable[..., None]
) -> bool:
    """Install `query` as a permanent execute wrapper, and wrap commits with `commit`.

    Guarantees that an interrupted attempt stops at its next query or commit. `commit` receives the
    matching rollback method, Django's method, and its arguments. Return False if `connection` was
    already guarded.
    """
    is_new = query not in connection.execute_wrappers
    if is_new:
        # Insert at index 0, because an `execute_wrapper()` block pops the last item on exit.
        connection.execute_wrappers.insert(0, query)
        wrap_method(connection, "commit", lambda *args: commit(connection.rollback, *args))
        wrap_method(
            connection,
            "savepoint_commit",
            lambda *args: commit(connection.savepoint_rollback, *args),
        )
    return is_new


def guard_cursors(connection: Connection, mixin: type) -> None:
    """Add the methods of `mixin` to the cursors of `connection`.

    Guarantees that a timeout or cancel also interrupts the calls that bypass execute wrappers.
    """

    def make_guarded_cursor(original: Callable[[Any], Any], cursor: Any) -> Any:
        wrapper = original(cursor)
        wrapper.__class__ = _create_cursor_class(mixin, wrapper.__class__)
        return wrapper

    wrap_method(connection, "_prepare_cursor", make_guarded_cursor)


@functools.cache
def _create_cursor_class(mixin: type, cursor_class: type) -> type:
    return type(cursor_class.__name__, (mixin, cursor_class), {})


def clear_query_log(connection: Connection) -> None:
    """Clear the query log. `reset_queries()` would cost as much as a job in connection lookups."""
    connection.queries_log.clear()


def has_errors(connection: Connection) -> bool:
    return connection.errors_occurred


def close_if_unusable_or_obsolete(connection: Connection) -> None:
    connection.close_if_unusable_or_obsolete()


def get_driver_connection(connection: Connection) -> Any:
    """Return the DB-API connection, or None if `connection` is closed."""
    return connection.connection


def get_driver_error_class(connection: Connection) -> type[Exception]:
    return connection.Database.Error  # type: ignore[attr-defined, no-any-return]
