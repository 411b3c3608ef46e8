"""Reads the status of the store. The queries never read a job's arguments or result."""

import time
from concurrent.futures import Future
from typing import Any

from django.db import connections
from django.db.models import BooleanField, Count, ExpressionWrapper, Min, Q

from ..core.threads import start_thread
from ..execution import definition, discovery
from ..execution.schedule_registry import get_schedules
from ..store import payload
from ..store.clock import DatabaseTime
from ..store.persistence_records import RUNNING, WAITING
from ..store.schedules import has_trigger_changed
from .database_source import DatabaseSource, build_job_query
from .job_info import ACTIVE_FILTER_STATES, JobFilter, JobInfo
from .status import (
    OVERDUE_THRESHOLD,
    RECENT_FAILURE_WINDOW,
    OwnerStatus,
    ScheduleStatus,
    StoredFailure,
    StoreStatus,
    UnclaimedGroup,
)
lazy from ..store.repository import GlobalControls, JobRepository
lazy from ..store.schedule_repository import ScheduleRepository

_SAMPLE_SIZE = 20_000  # Only this many of the oldest waiting jobs are grouped and analyzed.
_READ_TIMEOUT = 5.0


class StoreStatusReader:
    """Queries on a separate thread with a timeout, so that a locked table cannot hang a page."""

    def __init__(self, database: DatabaseSource) -> None:
        self._database = database
        # Holds the read in progress, if any. `setdefault()` makes starting one atomic.
        self._pending_read: dict[None, Future[StoreStatus]] = {}

    def read_status(self, poll_interval: float, checks_writability: bool) -> StoreStatus:
        # Import errors are already reported by servers and by the system checks.
        discovery.find_tasks(lambda *_: None)

        def fetch_status() -> None:
            try:
                with self._database.open_repository() as repository:
                    if checks_writability:
                        repository.check_writable()
                    status = _build_store_status(repository, poll_interval)
            except Exception as error:
                status = StoreStatus(problem=str(error))
            connections.close_all()
            self._pending_read.clear()
            future.set_result(status)

        # Concurrent callers share one read. Otherwise each would block a thread and a connection.
        future = Future[StoreStatus]()
        if (shared_future := self._pending_read.setdefault(None, future)) is future:
            try:
                start_thread("ordoq-status", fetch_status)
            except RuntimeError:  # No thread can be started.
                fetch_status()
        try:
            return shared_future.result(_READ_TIMEOUT)
        except TimeoutError:
            return StoreStatus(problem=f"The database did not respond within {_READ_TIMEOUT:g}s")


def _build_store_status(repository: JobRepository, poll_interval: float) -> StoreStatus:
    controls = repository.fetch_controls()
    owners = _list_owners(repository)
    overdue_before = time.time() - OVERDUE_THRESHOLD - 2 * poll_interval
    failed = build_job_query(repository, JobFilter("failed"))
    has_payload = ExpressionWrapper(~Q(payload=""), BooleanField())
    recent_failures: Any = failed.annotate(can_retry=has_payload)[:10]
    return StoreStatus(
        counts={
            state: build_job_query(repository, JobFilter(state)).count()
            for state in (*ACTIVE_FILTER_STATES, "failed")
        },
        failed_lately=failed.filter(ended_at__gt=time.time() - RECENT_FAILURE_WINDOW).count(),
        paused=controls.paused,
        paused_presets=sorted(controls.paused_presets),
        gate=controls.gate,
        hosts=owners,
        groups=_group_unclaimed_jobs(repository, controls, owners, overdue_before),
        failures=[
            StoredFailure(
                row.id, row.task, row.ended_at, JobInfo.from_row(row).error, row.can_retry
            )
            for row in recent_failures
        ],
        schedules=_list_schedules(repository),
    )


def _list_owners(repository: JobRepository) -> list[OwnerStatus]:
    leases: dict[str, Any] = repository.leases.annotate(now=DatabaseTime()).in_bulk()
    owned = repository.jobs.filter(owner__in=list(leases)).values_list("owner", "state", "preset")
    owners: dict[str, OwnerStatus] = {}
    for origin, state, preset, job_count in owned.annotate(Count("pk")).order_by("owner"):
        lease = leases[origin]
        lease_left = lease.expires_at - lease.now
        owner = owners.setdefault(origin, OwnerStatus(lease.host, origin, lease_left))
        if state == RUNNING:
            owner.running += job_count
        elif state == WAITING:
            owner.waiting += job_count
        owner.presets = sorted({*owner.presets, preset})
    return sorted(owners.values(), key=lambda owner: (owner.host, owner.origin))


def _group_unclaimed_jobs(
    repository: JobRepository,
    controls: GlobalControls,
    owners: list[OwnerStatus],
    overdue_before: float,
) -> list[UnclaimedGroup]:
    waiting = repository.jobs.filter(state=WAITING, ended_at__isnull=True)
    by_age = waiting.order_by("ended_at", "due_at").values_list("due_at", flat=True)
    if cutoff := list(by_age[_SAMPLE_SIZE : _SAMPLE_SIZE + 1]):
        waiting = waiting.filter(due_at__lte=cutoff[0])
    rows: Any = (
        waiting.filter(owner="")
        .values("task", "preset", "dedicated", "version", "load_error")
        .annotate(jobs=Count("*"), since=Min("available_at", filter=Q(locked=False)))
        .order_by("-jobs")[:100]
    )
    groups = [UnclaimedGroup(**row, is_partial=bool(cutoff)) for row in rows]
    served_presets = {name for owner in owners if owner.lease_left > 0 for name in owner.presets}
    # A backlog of short jobs has no owner between two batches, so these rows also show progress.
    ended = repository.jobs.filter(state__in=("succeeded", "failed"), ended_at__gt=overdue_before)
    for group in groups:
        is_task = definition.find_any_task(group.task) is not None
        group.is_known = is_task and group.version <= payload.VERSION and not group.load_error
        is_paused = controls.paused or group.preset in controls.paused_presets
        is_old = group.since is not None and group.since < overdue_before
        if is_old and not is_paused and controls.gate is None:
            group.is_overdue = not group.is_known or not (
                group.preset in served_presets or ended.filter(preset=group.preset).exists()
            )
    return groups


def _list_schedules(repository: JobRepository) -> list[ScheduleStatus]:
    """Return the status of each schedule that this release defines."""
    if not (schedules := get_schedules()):
        return []
    schedule_repository = ScheduleRepository(repository)
    rows = schedule_repository.fetch_all()
    jobs = repository.fetch_job_states(row.last_job_id for row in rows.values())
    statuses = []
    for path, task in sorted(schedules.items()):
        row, trigger = rows.get(schedule_repository.find_key(task)), task.trigger
        assert trigger is not None
        cursor = row.cursor if row and not has_trigger_changed(row, trigger) else time.time()
        job = jobs.get(row.last_job_id) if row else None
        statuses.append(
            ScheduleStatus(
                task=path,
                timetable=str(trigger),
                last_run_at=row.last_fired_at if row else None,
                last_job_id=job.id if job else None,
                last_state=job.state if job else None,
                next_run_at=trigger.get_next_occurrence(cursor),
            )
        )
    return statuses
