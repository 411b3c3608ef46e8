"""The store's two clocks: the host's, and the database's, which all hosts share."""

import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from django.db.models import Expression, FloatField


class Clock(NamedTuple):
    time: Callable[[], float]
    monotonic: Callable[[], float]


SYSTEM_CLOCK = Clock(time.time, time.monotonic)


class DatabaseTime(Expression):
    """The database's time in seconds since the epoch.

    Django's `Now()` is not used because on MySQL it follows the time zone, including DST changes.
    """

    SQL: ClassVar = {
        "postgresql": "EXTRACT(EPOCH FROM STATEMENT_TIMESTAMP())::float8",
        "mysql": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)",
        "sqlite": "((JULIANDAY('now') - 2440587.5) * 86400)",
    }
    output_field = FloatField()

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        return self.SQL[connection.vendor], ()
