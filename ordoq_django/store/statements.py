"""Raw SQL for the three statements that every persisted job needs, portable across databases.

The ORM takes longer to compile each statement than the database takes to execute it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from django.db import connections

from ..models import Lease, StoredJob
from .clock import DatabaseTime
from .persistence_records import RUNNING, WAITING

type Row = Mapping[str, Any]

ROW_DUE_AT = sentinel("ROW_DUE_AT")  # As an update value, this copies the row's `due_at`.

MAX_BATCH_SIZE = 900  # SQLite's parameter limit can be as low as 999.
_MAX_ROW_OVERHEAD = 4096  # Bytes of SQL for the columns other than `payload`.
_UNCHECKED_PAYLOAD_SIZE = 32 * 1024  # No usable max_allowed_packet is this small.

_JOB_TABLE, _LEASE_TABLE = StoredJob._meta.db_table, Lease._meta.db_table  # noqa: SLF001
_DEFAULTS = {
    field.name: field.get_default()
    for field in StoredJob._meta.concrete_fields  # noqa: SLF001
    if field.has_default() or field.null
}


class Statement(NamedTuple):
    sql: str
    params: list[Any]


def execute_statement(alias: str, statement: Statement) -> int:
    """Execute `statement` and return the number of affected rows."""
    with connections[alias].cursor() as cursor:
        cursor.execute(*statement)
        return int(cursor.rowcount)


def find_size_error(alias: str, payload: str) -> str | None:
    """Return why a row with `payload` cannot be inserted, or None if it fits."""
    size = _estimate_row_size(payload)
    if size <= (limit := _fetch_statement_limit(alias, len(payload))):
        return None
    return f"its row is {size:,} bytes, and the database's max_allowed_packet is {limit:,}"


def _estimate_row_size(payload: str) -> int:
    """Return an upper bound for the bytes that a row adds to an `INSERT`. `payload` is ASCII."""
    return len(payload) + sum(map(payload.count, "\\\"'")) + _MAX_ROW_OVERHEAD


def _fetch_statement_limit(alias: str, payload_size: int) -> float:
    """Return the maximum size of a statement in bytes.

    MySQL closes the connection on a longer statement, which aborts the transaction.
    """
    connection = connections[alias]
    if connection.vendor != "mysql" or payload_size <= _UNCHECKED_PAYLOAD_SIZE:
        return math.inf
    with connection.cursor() as cursor:
        cursor.execute("SELECT @@max_allowed_packet")
        return int(cursor.fetchone()[0])


def _split_rows(alias: str, rows: Sequence[Row], max_row_count: int) -> Iterator[list[Row]]:
    """Yield batches that each fit in one statement."""
    if len(rows) == 1:  # One row cannot be split, so do not query the limit or scan its payload.
        yield list(rows)
        return
    limit = _fetch_statement_limit(alias, sum(len(row["payload"]) for row in rows))
    batch: list[Row] = []
    batch_size = 0
    for row in rows:
        size = 0 if limit == math.inf else _estimate_row_size(row["payload"])
        if batch and (len(batch) == max_row_count or batch_size + size > limit):
            yield batch
            batch, batch_size = [], 0
        batch.append(row)
        batch_size += size
    yield batch


def insert_rows(alias: str, rows: Sequence[Row]) -> None:
    column_names = list(dict.fromkeys(name for row in rows for name in row))
    column_names += [
        name for name, value in _DEFAULTS.items() if value is not None and name not in column_names
    ]
    sql_prefix = f"INSERT INTO {_JOB_TABLE} ({', '.join(column_names)}) VALUES "
    row_placeholders = f"({', '.join(['%s'] * len(column_names))})"
    for batch in _split_rows(alias, rows, MAX_BATCH_SIZE // len(column_names)):
        params = [row.get(name, _DEFAULTS.get(name)) for row in batch for name in column_names]
        execute_statement(
            alias, Statement(sql_prefix + ", ".join([row_placeholders] * len(batch)), params)
        )


def build_update(
    owner: str, ids: Sequence[str], changes: Mapping[str, Any], is_unclaimed: bool
) -> Statement:
    """Build an `UPDATE` of the rows in `ids` that are active and belong to `owner`."""
    assignments = [
        f"{name} = {'due_at' if value is ROW_DUE_AT else '%s'}" for name, value in changes.items()
    ]
    params = [value for value in changes.values() if value is not ROW_DUE_AT]
    # COALESCE stops the planner from using the owner indexes, which would scan terminal rows.
    owner_sql, state_sql = "COALESCE(owner, '')", "COALESCE(state, '')"
    condition = f"{owner_sql} = %s AND {state_sql} IN ('{WAITING}', '{RUNNING}')"
    # Also match a row that was inserted without an owner and that no process has started.
    if is_unclaimed:
        condition = (
            f"({condition} OR {owner_sql} = '' AND {state_sql} = '{WAITING}' AND attempts = 0)"
        )
    if changes.get("state") == RUNNING and "locked" not in changes:
        condition += " AND NOT locked"
    id_placeholders = ", ".join(["%s"] * len(ids))
    sql = (
        f"UPDATE {_JOB_TABLE} SET {', '.join(assignments)} "
        f"WHERE {condition} AND id IN ({id_placeholders})"
    )
    return Statement(sql, [*params, owner, *ids])


def build_lease_renewal(
    vendor: str, owner: str, seconds: float, unconfirmed_from: float | None
) -> Statement:
    """Build an `UPDATE` that renews the lease of `owner`, unless `has_news` is set."""
    sql = (
        f"UPDATE {_LEASE_TABLE} SET expires_at = {DatabaseTime.SQL[vendor]} + %s, "
        "unconfirmed_from = %s WHERE owner = %s AND NOT has_news"
    )
    return Statement(sql, [seconds, unconfirmed_from, owner])


def execute_combined(alias: str, first: Statement, dependents: Sequence[Statement]) -> list[int]:
    """Execute the statements in one PostgreSQL round trip, and return their row counts.

    `dependents` take effect only if `first` changes a row.
    """
    ctes = [f"s0 AS ({first.sql} RETURNING 1)"] + [
        f"s{index} AS ({statement.sql} AND EXISTS (SELECT FROM s0) RETURNING 1)"
        for index, statement in enumerate(dependents, 1)
    ]
    counts = [f"(SELECT COUNT(*) FROM s{index})" for index in range(len(ctes))]
    params = [param for statement in (first, *dependents) for param in statement.params]
    with connections[alias].cursor() as cursor:
        cursor.execute(f"WITH {', '.join(ctes)} SELECT {', '.join(counts)}", params)
        return list(cursor.fetchone())
