"""Fetches the rows of many jobs' model arguments, so that only differing values are stored.

The queries run on a thread of their own. On the store's thread, a lock on one of the project's
tables would stop the heartbeat and every write.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from django.db import connections

from ..core.records import JobRecord
from ..core.threads import start_thread
from ..serialization.envelope import JobInputs, call_in_job_context, find_argument_references
from ..serialization.references import RowReference
from ..serialization.saved_rows import SavedRows, fetch_saved_rows

_TIMEOUT = 1.0
_TIMEOUT_PER_ROW = 0.0001


@dataclass
class _Group:
    """The jobs that have the same tenant, and so can share queries."""

    inputs: JobInputs
    references: set[RowReference] = field(default_factory=set)
    rows: SavedRows = field(default_factory=dict)


class ArgumentRowFetcher:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def fetch_rows(self, jobs: Sequence[tuple[JobRecord, JobInputs]]) -> list[SavedRows]:
        """Return the rows for each job. Those that were not fetched in time are unknown."""
        groups: dict[object, _Group] = {}
        results = []
        for job, inputs in jobs:
            rows: SavedRows = {}
            with suppress(Exception):  # Serializing the job reports the error.
                if references := find_argument_references(job, inputs):
                    group = groups.setdefault(_get_tenant_key(job, inputs), _Group(inputs))
                    group.references |= references
                    rows = group.rows
            results.append(rows)
        # While an earlier query is blocked, another would only wait for its timeout too.
        if groups and not (self._thread and self._thread.is_alive()):
            row_count = sum(len(group.references) for group in groups.values())
            with suppress(RuntimeError):  # No thread can be started.
                self._thread = start_thread(
                    "ordoq-rows", partial(_fetch_groups, [*groups.values()])
                )
                self._thread.join(_TIMEOUT + row_count * _TIMEOUT_PER_ROW)
        return results


def _get_tenant_key(job: JobRecord, inputs: JobInputs) -> object:
    states = inputs.propagated.states if inputs.propagated else ()
    if any(carrier.needs_worker for carrier, _ in states):  # It may select any database or schema.
        return job
    return tuple(carrier.get_tenant_key(state) for carrier, state in states if carrier.has_tenants)


def _fetch_groups(groups: list[_Group]) -> None:
    try:
        for group in groups:
            with suppress(Exception):
                call_in_job_context(
                    group.inputs, partial(fetch_saved_rows, group.references, group.rows)
                )
    finally:
        connections.close_all()
