"""The jobs that have a row in the store, and the pause and gate that apply to every host."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched

from django.db import Error
from django.db.models import Q, QuerySet

from ..core.errors import InvalidJob, JobNotFound, SourceUnavailable
from ..core.ids import parse_process_id
from ..core.job import JobSnapshot
from ..core.queue import is_in_event_loop
from ..core.records import STORE, JobState
from ..core.text import escape_unprintable
from ..core.values import suggest_name
from ..execution import discovery
from ..execution.schedule_registry import get_schedules
from ..ipc.peers import Peers
from ..store.payload import hash_name
from ..store.persistence_records import ACTIVE_STATES, RUNNING, WAITING
from ..store.schedules import build_occurrence_row
from ..store.store import Store
from ..transaction_guard import TransactionAborted, raise_if_transaction_aborts
from .job_info import ACTIVE_FILTER_STATES, MAX_LISTED, JobFilter, JobInfo, JobList
from .protocol import DEFAULT_GATE_REASON, Action, ActionResult
lazy from ..models import StoredJob
lazy from ..store.repository import GlobalControls, JobRepository
lazy from ..store.schedule_repository import ScheduleRepository

# The states of the rows to which each bulk action applies.
BULK_ACTION_STATES = {
    Action.CANCEL: ACTIVE_STATES,
    Action.RETRY: ("failed",),
    Action.DISCARD: ("failed",),
}
_BATCH_SIZE = 500


class DatabaseSource:
    def __init__(self, store: Store | None, peers: Peers) -> None:
        self._optional_store = store
        self._peers = peers

    @property
    def _store(self) -> Store:
        if self._optional_store is None:
            raise JobNotFound("The store is disabled. See ORDOQ_STORE and ORDOQ_EAGER.")
        return self._optional_store

    @contextmanager
    def open_repository(self) -> Iterator[JobRepository]:
        """Yield the repository in a savepoint, so missing tables cannot abort the transaction."""
        store = self._store
        if is_in_event_loop():
            raise SourceUnavailable("Async code must access the store through sync_to_async().")
        try:
            with (
                raise_if_transaction_aborts("a query of Ordoq's store"),
                store.repository.create_savepoint_if_needed(),
            ):
                yield store.repository
        except TransactionAborted:
            raise
        except Error as error:
            raise SourceUnavailable(
                f"The store is unavailable. Has manage.py migrate been run? {error}"
            ) from error

    # Queries

    def get_row(self, job_id: str, *, unless_owned_by_enqueuer: bool = False) -> StoredJob:
        """Return the row of `job_id`, or raise `JobNotFound`.

        With `unless_owned_by_enqueuer`, also raise while the enqueuing process owns the row,
        which may be stale.
        """
        with self.open_repository() as repository:
            row = repository.get_job(job_id) if parse_process_id(job_id) else None
        if row is None or (unless_owned_by_enqueuer and row.owner == parse_process_id(job_id)):
            raise JobNotFound(f"The store has no job {job_id[:80]!r}.")
        return row

    def look_up_job(self, job_id: str) -> JobSnapshot:
        return JobInfo.from_row(self.get_row(job_id)).to_snapshot()

    def list_jobs(self, job_filter: JobFilter) -> JobList:
        if self._optional_store is None:
            return JobList()
        rows = self.select_rows(job_filter)
        return JobList([JobInfo.from_row(row) for row in rows[:MAX_LISTED]], rows.count())

    def select_rows(self, job_filter: JobFilter) -> QuerySet[StoredJob]:
        with self.open_repository() as repository:
            # The queryset is lazy, so this query is what detects missing tables.
            repository.fetch_controls()
            return build_job_query(repository, job_filter)

    # Actions

    def apply_action(self, action: Action, target: str | None) -> list[ActionResult]:
        text = action.format_summary()
        match action:
            case Action.PAUSE | Action.RESUME | Action.CLOSE_GATE | Action.OPEN_GATE:
                with self.open_repository() as repository:
                    repository.update_controls(partial(_apply_to_controls, action, target))
                # Processes on this host get the action directly, and the others at their next poll.
                return [ActionResult(STORE, "persisted for all hosts and across restarts", True)]
            case Action.RUN:
                text = action.format_summary(jobs=f"the job {self._run_schedule(target or '')}")
            case _ if target is None:
                raise InvalidJob(f"{action} requires a job's id.")
            case Action.CANCEL:
                if not self._cancel_job(target):
                    return [ActionResult(STORE, "the job had already ended")]
            case Action.LOCK | Action.UNLOCK:
                self._set_lock(target, action is Action.LOCK)
            case Action.RETRY:
                self._retry_job(target)
            case Action.DISCARD:
                self._get_failed_row(target)
                with self.open_repository() as repository:
                    repository.discard_jobs([target])
        if action is not Action.DISCARD:
            self._notify_after_commit()
        return [ActionResult(STORE, text, changed=True)]

    def cancel_released_job(self, job_id: str) -> bool:
        """Implement `Job.cancel()` for a job that was released to the store."""
        with suppress(JobNotFound, SourceUnavailable):
            return self.apply_action(Action.CANCEL, job_id)[0].changed
        return False

    def apply_bulk_action(
        self, action: Action, rows: QuerySet[StoredJob], counted_at: float | None
    ) -> int:
        """Apply `action` to the `rows` whose state allows it, and return the number changed.

        Rows that changed after `counted_at`, when the operator was shown their count, are skipped.
        """
        rows = rows.filter(state__in=BULK_ACTION_STATES[action])
        if counted_at is not None:
            rows = rows.filter(saved_at__lte=counted_at)
            for column in ("due_at", "started_at", "ended_at"):
                rows = rows.exclude(**{f"{column}__range": (counted_at, time.time())})
        changed_count = 0
        with self.open_repository() as repository:
            job_ids = list(rows.order_by().values_list("pk", flat=True))
            for batch in batched(job_ids, _BATCH_SIZE, strict=False):
                if action is Action.CANCEL:
                    changed_count += len(repository.cancel_jobs(Q(pk__in=batch)))
                elif action is Action.RETRY:
                    changed_count += repository.retry_jobs(batch)
                else:
                    changed_count += repository.discard_jobs(batch)
        self._notify_after_commit()
        return changed_count

    def _cancel_job(self, id_or_name: str) -> bool:
        """Cancel the active jobs that match `id_or_name`. Return False if the job has ended."""
        with self.open_repository() as repository:
            owners = repository.cancel_jobs(_match_id_or_name(id_or_name))
        if not owners:
            self.get_row(id_or_name)  # This raises unless `id_or_name` is the id of an ended job.
        return bool(owners)

    def _set_lock(self, name: str, locked: bool) -> None:
        by_name = Q(name_hash=hash_name(name))
        with self.open_repository() as repository:
            owners = repository.update_active_jobs(by_name & Q(state=WAITING), {"locked": locked})
            if not owners and repository.jobs.filter(by_name, state=RUNNING).exists():
                raise InvalidJob(f"The job named {name!r} has already started. Use cancel().")
        if not owners:
            raise JobNotFound(f"The store has no active job named {name[:200]!r}.")

    def _retry_job(self, job_id: str) -> None:
        row = self._get_failed_row(job_id)
        if not row.payload:
            raise InvalidJob(f"Job {job_id} cannot be retried: its arguments could not be stored.")
        with self.open_repository() as repository:
            if not repository.retry_jobs([job_id]):
                # This raises if another process retried or discarded the job first.
                self._get_failed_row(job_id)
                raise InvalidJob(f"Another active job has the same name as job {job_id}.")

    def _get_failed_row(self, job_id: str) -> StoredJob:
        row = self.get_row(job_id)
        if row.state != JobState.FAILED:
            raise InvalidJob(f"Job {job_id} is {JobInfo.from_row(row).state}, and has not failed.")
        return row

    def _run_schedule(self, path: str) -> str:
        """Enqueue a manual run of a schedule, without moving its cursor. Return the job id."""
        discovery.find_tasks(lambda *_: None)
        schedules = get_schedules()
        if (task := schedules.get(path)) is None:
            raise InvalidJob(
                f"{path[:200]!r} is not a scheduled task.{suggest_name(path, schedules)}"
            )
        with self.open_repository() as repository:
            assert task.trigger is not None
            schedule_repository = ScheduleRepository(repository)
            key = schedule_repository.find_key(task)
            _, now = schedule_repository.fetch_or_create(key, task.trigger)
            row = build_occurrence_row(task, self._store.scheduler_adapter.generate_id(), now)
            if not schedule_repository.insert_job(key, row, now, None):
                raise InvalidJob(f"The last job of {path} has not ended yet.")
        return str(row["id"])

    def _notify_after_commit(self) -> None:
        def request_polls() -> None:
            self._store.request_poll()
            self._peers.send_to_all("look")

        self._store.repository.call_after_commit(request_polls)


def _apply_to_controls(
    action: Action, target: str | None, controls: GlobalControls
) -> GlobalControls:
    presets = controls.paused_presets
    match action:
        case Action.CLOSE_GATE:
            return controls._replace(gate=target or DEFAULT_GATE_REASON)
        case Action.OPEN_GATE:
            return controls._replace(gate=None)
        case Action.PAUSE if target:
            return controls._replace(paused_presets=presets | {target})
        case Action.PAUSE:
            return controls._replace(paused=True)
        case _ if target:
            return controls._replace(paused_presets=presets - {target})
    return controls._replace(paused=False, paused_presets=frozenset())


def _match_id_or_name(text: str) -> Q:
    return Q(pk=text) if parse_process_id(text) else Q(name_hash=hash_name(text))


def build_job_query(repository: JobRepository, job_filter: JobFilter) -> QuerySet[StoredJob]:
    """Select the rows that match `job_filter`, without their arguments or results.

    They are ordered by the `ordoq_by_end` index, which also covers `task` and `preset`.
    """
    state, task, preset, search = job_filter
    rows = repository.jobs.defer("payload", "result", "task_metadata")
    if state in (WAITING, "delayed"):
        is_due = Q(due_at__lte=time.time()) if state == WAITING else Q(due_at__gt=time.time())
        rows = rows.filter(is_due, state=WAITING, ended_at__isnull=True)
    elif state:
        rows = rows.filter(state=state)
    rows = rows.filter(task=escape_unprintable(task)) if task else rows
    rows = rows.filter(preset=escape_unprintable(preset)) if preset else rows
    if search:
        return rows.filter(_match_id_or_name(search)).order_by("-saved_at")
    if state in ACTIVE_FILTER_STATES:
        return rows.order_by("ended_at", "due_at")
    return rows.order_by("-ended_at", "-due_at")
