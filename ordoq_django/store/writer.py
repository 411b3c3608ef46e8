"""Synchronizes the rows of this process's jobs with the jobs' in-memory state.

A job is not blocked while it is persisted. Its row is inserted first. Then, in the same transaction
and under the queue's lock, `may_have_row` is set and any state change since the insert is collected
and written. From then on, the job starts only after its row has been marked as running.

If the commit raises, the job continues as unpersisted, although only the reply may have been lost.
The lease therefore marks new rows as unconfirmed until a second write, and lease recovery treats an
unconfirmed row as a started attempt.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from queue import Empty, SimpleQueue
from typing import Any

from ..core.errors import SerializationError
from ..core.queue import Queue
from ..core.records import Event, JobRecord, JobState, TaskSpec
from ..core.store_adapter import SchedulerStoreAdapter
from ..core.text import escape_unprintable, truncate_text
from ..serialization.envelope import JobInputs, get_job_inputs
from ..serialization.saved_rows import SavedRows
from ..telemetry.tracebacks import describe_error
from . import payload
from .argument_rows import ArgumentRowFetcher
from .clock import Clock
from .persistence_records import (
    ACTIVE_STATES,
    RUNNING,
    TRACKED_COLUMNS,
    WAITING,
    Change,
    Columns,
    PersistenceRecord,
    dump_task_metadata,
    find_metadata_source,
    find_unpersisted_replacement,
    is_persistable,
    needs_persisting,
)
lazy from .repository import JobRepository

START_TIMEOUT = 2.0  # Seconds that a worker waits for the store thread's reply.
_MAX_START_DENIALS = 3
_BATCHING_WINDOW = 0.0005
_MAX_UNPERSISTED_FAILURES = 10_000
_MAX_ENCODING_SECONDS = 0.5  # After this, the rows so far are written and the lease is renewed.
_ARGUMENT_BATCH_SIZE = 500  # Jobs whose model arguments are compared with their rows in one query.
_MAX_ROWS, _MAX_BYTES = 2500, 4 * 1024 * 1024  # These limits apply per transaction.


def build_job_row(job: JobRecord, payload_text: str, now: float) -> Columns:
    spec, due_at = job.spec, payload.get_due_timestamp(job, now)
    return {
        "id": job.id,
        "version": payload.VERSION,
        "task": truncate_text(escape_unprintable(spec.path), 255),
        **build_option_columns(spec),
        "payload": payload_text,
        "state": WAITING,
        "owner": "",
        "priority": spec.priority,
        "attempts": 0,
        "locked": False,
        "deferrals": 0,
        "replaces_at": job.replaces_at,
        "task_metadata": dump_task_metadata(find_metadata_source(job)),
        "saved_at": now,
        "due_at": due_at,
        "available_at": due_at,
    } | _build_name_columns(job.name)


def build_option_columns(spec: TaskSpec) -> Columns:
    """Return the columns by which claims, recovery and `retry()` follow the task's options."""
    return {
        "preset": truncate_text(escape_unprintable(spec.preset), 255),
        "dedicated": spec.dedicated,
        "original_priority": spec.priority,
        "retries": spec.retries,
        "has_on_failure": spec.on_failure is not None,
    }


def _build_name_columns(name: str | None) -> Columns:
    if name is None:
        return {}
    return {
        "name": truncate_text(escape_unprintable(name), 200),
        "name_hash": payload.hash_name(name),
    }


class StoreWriter:
    def __init__(
        self,
        queue: Queue,
        scheduler_adapter: SchedulerStoreAdapter,
        wake: Callable[[], object],
        clock: Clock,
    ) -> None:
        self._clock = clock
        # The records of the active jobs that have a row, by job id.
        self.records: dict[str, PersistenceRecord] = {}
        self.is_reachable = True  # While this is False, workers do not send start requests.
        self.is_writing = False
        self.commit_count = 0
        # A failed job was written since this flag was last cleared.
        self.has_failures = False
        # A released job was written since this flag was last cleared.
        self.has_released_jobs = False
        self.scheduler_adapter = scheduler_adapter
        self._queue = queue
        self._owner = queue.ids.origin
        self._wake = wake
        # Any thread may add to these collections. Only the store thread removes items.
        self._changed_records: dict[PersistenceRecord, None] = {}
        # These jobs failed before they had a row.
        self._unpersisted_failures: deque[PersistenceRecord] = deque()
        self._start_requests: deque[tuple[PersistenceRecord, SimpleQueue[bool]]] = deque()
        # The commit of these inserts raised, so the rows may or may not exist.
        self._in_doubt_inserts: dict[PersistenceRecord, Columns] = {}
        self._must_reconcile = False  # Other processes may have changed this process's rows.
        self._expected_start_count, self._batching_deadline = 0, 0.0
        self._row_fetcher = ArgumentRowFetcher()
        self._warned_paths: set[str] = set()

    @property
    def has_work(self) -> bool:
        return bool(
            self._changed_records
            or self._unpersisted_failures
            or self._start_requests
            or self._in_doubt_inserts
            or self._must_reconcile
        )

    # Called by the queue and its workers

    def get_or_create_record(self, job: JobRecord) -> PersistenceRecord:
        """Call this under the queue's lock, or before `job` is admitted."""
        if isinstance(job.persistence, PersistenceRecord):
            return job.persistence
        record = PersistenceRecord(job, self.mark_changed, self._request_start, self._clock)
        record.attach_to_job()
        return record

    def record_failure(self, event: Event) -> None:
        """Record a failure, so that it is persisted even if the job is less than a second old."""
        if event.job is not None and is_persistable(event.job):
            self.get_or_create_record(event.job).handle_event(event)

    def mark_changed(self, record: PersistenceRecord) -> None:
        if record.job.may_have_row:
            self._changed_records[record] = None
        elif (
            record.last_inputs is not None
            and len(self._unpersisted_failures) < _MAX_UNPERSISTED_FAILURES
        ):
            self._unpersisted_failures.append(record)
        else:
            # The job still references the arguments, so no finalizer runs under the lock.
            record.last_inputs = None
            return
        self._wake_unless_batching()

    def _wake_unless_batching(self) -> None:
        # While start requests are being batched, the store thread wakes on a timeout anyway.
        if len(self._start_requests) >= self._expected_start_count:
            self._wake()

    def _request_start(self, record: PersistenceRecord) -> bool:
        if not self.is_reachable:
            return self._can_start_unpersisted(record)
        reply_queue: SimpleQueue[bool] = SimpleQueue()
        record.is_requesting_start = True
        self._start_requests.append((record, reply_queue))
        self._wake_unless_batching()
        try:
            return reply_queue.get(timeout=START_TIMEOUT)
        except Empty:
            # Skip later requests, or every persisted job would block a worker until the timeout.
            self.is_reachable = False
        finally:
            # Clear this before returning, so that the row is never written as waiting while the job
            # runs.
            record.is_requesting_start = False
        return self._can_start_unpersisted(record)

    def _can_start_unpersisted(self, record: PersistenceRecord) -> bool:
        """Return True if the job may start although its row was not written.

        A replacing job is first denied up to `_MAX_START_DENIALS` times, because a job with the
        same name may be running in another process.
        """
        should_stop_waiting = (
            record.job.denied_start_count >= _MAX_START_DENIALS or not self.commit_count
        )
        return not record.job.may_have_row and (
            should_stop_waiting or record.is_unstorable or record.job.replaces_at is None
        )

    # Called on the store thread

    def get_batching_delay(self) -> float:
        """Return the seconds to wait so that more start requests can share one transaction."""
        is_waiting = len(self._start_requests) < self._expected_start_count
        remaining_seconds = self._batching_deadline - self._clock.monotonic()
        if remaining_seconds <= 0 or not is_waiting:
            self._expected_start_count, remaining_seconds = 0, 0.0
        return remaining_seconds

    def persist_jobs(self, repository: JobRepository, jobs: Sequence[JobRecord]) -> bool:
        """Write the rows of `jobs`. Return False if none of them can be stored."""
        rows: dict[PersistenceRecord, Columns] = {}
        size, write_at = 0, self._clock.monotonic() + _MAX_ENCODING_SECONDS
        for record, row in self._build_rows(jobs):
            is_full = len(rows) >= _MAX_ROWS or size + len(row["payload"]) > _MAX_BYTES
            if rows and (is_full or self._clock.monotonic() >= write_at):
                self.write_changes(repository, rows)
                rows, size, write_at = {}, 0, self._clock.monotonic() + _MAX_ENCODING_SECONDS
            rows[record], size = row, size + len(row["payload"])
        if rows:
            self.write_changes(repository, rows)
        return bool(rows)

    def _build_rows(self, jobs: Sequence[JobRecord]) -> Iterator[tuple[PersistenceRecord, Columns]]:
        def snapshot_inputs() -> list[tuple[PersistenceRecord, JobInputs]]:
            return [
                (self.get_or_create_record(job), get_job_inputs(job))
                for job in jobs
                if needs_persisting(job) and not job.is_terminal
            ]

        snapshots = self.scheduler_adapter.call_locked(snapshot_inputs) if jobs else ()
        for batch in batched(snapshots, _ARGUMENT_BATCH_SIZE, strict=False):
            all_rows = self._row_fetcher.fetch_rows(
                [(record.job, inputs) for record, inputs in batch]
            )
            for (record, inputs), rows in zip(batch, all_rows, strict=True):
                if text := self._serialize_payload(record, inputs, rows):
                    yield record, build_job_row(record.job, text, self._clock.time())

    def _serialize_payload(
        self,
        record: PersistenceRecord,
        inputs: JobInputs,
        rows: SavedRows,
        *,
        should_warn: bool = True,
    ) -> str:
        try:
            text = payload.serialize_job(record.job, inputs, rows)
            latest_inputs = record.last_inputs or get_job_inputs(record.job)
            has_new_arguments = (
                latest_inputs.args is not inputs.args or latest_inputs.kwargs is not inputs.kwargs
            )
            return (
                payload.serialize_job(record.job, latest_inputs, rows)
                if has_new_arguments
                else text
            )
        except SerializationError as error:
            reason = str(error)
        except RecursionError:
            reason = "its context is nested too deeply"
        except RuntimeError:  # The running job mutated an argument during serialization.
            return ""
        except BaseException as error:
            reason = f"serialization raised {describe_error(error)}"
        self._mark_unstorable(record, reason, should_warn=should_warn)
        return ""

    def _mark_unstorable(
        self, record: PersistenceRecord, reason: str, *, should_warn: bool = True
    ) -> None:
        record.is_unstorable, path = True, record.job.spec.path
        if should_warn and path not in self._warned_paths and len(self._warned_paths) < 1000:
            self._warned_paths.add(path)
            advice = "These jobs are lost if the process exits. Pass ids, or set store='never'."
            self._queue.emit_queue_event("task.unstorable", task=path, reason=reason, advice=advice)

    def write_changes(
        self, repository: JobRepository, rows: dict[PersistenceRecord, Columns] | None = None
    ) -> None:
        """Insert `rows` and write every pending change, in one transaction."""
        self.is_writing = True
        starts, changed = _drain_deque(self._start_requests), list(self._changed_records.copy())
        for record in changed:
            del self._changed_records[record]
        # A job that replaces a persisted job is inserted in the transaction that ends the old row.
        urgent_jobs = [
            replacement
            for record in changed
            if (replacement := find_unpersisted_replacement(record.job))
        ]
        urgent_jobs += [record.job for record, _ in starts if not record.job.may_have_row]
        rows = (
            (rows or {})
            | dict(self._build_rows(urgent_jobs))
            | self._build_failure_rows()
            | self._in_doubt_inserts
        )
        records = list(dict.fromkeys([*rows, *changed, *(record for record, _ in starts)]))
        newly_marked: list[PersistenceRecord] = []
        started: set[PersistenceRecord] = set()
        is_committing = False
        try:
            for record in records:
                record.format_errors()
            update_results, is_current = None, True
            if not rows and repository.supports_combined_write:
                desired_columns = self._snapshot_row_changes(rows, records, newly_marked)
                changes, is_committing = _group_changes(desired_columns), True
                update_results = repository.renew_and_update([change for change, _ in changes])
            if update_results is None:
                with repository.atomic():
                    is_committing = False
                    saved_at = [row["saved_at"] for row in rows.values()]
                    is_current = repository.renew_lease(min(saved_at, default=None))
                    self._insert_rows(repository, rows)
                    desired_columns = self._snapshot_row_changes(rows, records, newly_marked)
                    changes = _group_changes(desired_columns)
                    update_results = [
                        repository.update_jobs(
                            change.ids, change.columns, is_unclaimed=change.is_unclaimed
                        )
                        for change, _ in changes
                    ]
                    is_committing = True
        except Exception:
            self._restore_pending_changes(rows, newly_marked, records, is_committing)
            raise
        else:
            self.is_reachable = True
            self.commit_count += 1
            unmatched_records = [
                record
                for is_applied, (_, group) in zip(update_results, changes, strict=True)
                if not is_applied
                for record in group
            ]
            conflicts = self._apply_commit_result(
                repository, desired_columns, unmatched_records, is_current, has_inserted=bool(rows)
            )
            for record in {record for record, _ in starts} & desired_columns.keys() - conflicts:
                if desired_columns[record]["state"] == RUNNING or (
                    record.is_awaiting_name and self._acquire_name(repository, record)
                ):
                    started.add(record)
        finally:
            self.is_writing = False
            if started:
                expected = len(started) + len(self._start_requests)
                self._expected_start_count = expected if expected > 1 else 0
                self._batching_deadline = self._clock.monotonic() + _BATCHING_WINDOW
            for record, reply_queue in starts:
                reply_queue.put(record in started or self._can_start_unpersisted(record))

    def _build_failure_rows(self) -> dict[PersistenceRecord, Columns]:
        pending = self._unpersisted_failures
        records = [pending.popleft() for _ in range(min(len(pending), _ARGUMENT_BATCH_SIZE))]
        failures = [
            (record, record.last_inputs)
            for record in records
            if record.last_inputs is not None and not record.job.may_have_row
        ]
        all_rows = self._row_fetcher.fetch_rows(
            [(record.job, inputs) for record, inputs in failures]
        )
        rows: dict[PersistenceRecord, Columns] = {}
        size = 0
        for (record, inputs), saved_rows in zip(failures, all_rows, strict=True):
            if size >= _MAX_BYTES:
                pending.append(record)
                continue
            # A job without a payload cannot be retried, but its error is still recorded.
            text = ""
            if not record.is_unstorable:
                text = self._serialize_payload(record, inputs, saved_rows, should_warn=False)
            rows[record] = build_job_row(record.job, text, self._clock.time())
            size += len(text)
        return rows

    def _insert_rows(
        self, repository: JobRepository, rows: dict[PersistenceRecord, Columns]
    ) -> None:
        for record, row in rows.items():
            if record not in self._in_doubt_inserts:
                record.written_columns = row | {"owner": self._owner}
        try:
            repository.insert_jobs(
                [record.written_columns for record in rows], may_exist=bool(self._in_doubt_inserts)
            )
        except Exception:
            for record, row in rows.items():
                record.failed_insert_count += 1
                # A row that exceeds a limit such as `max_allowed_packet` must not block the others.
                if record.failed_insert_count > 1 and len(row["payload"]) > _MAX_BYTES:
                    self._mark_unstorable(
                        record, "the database rejected the row because of its size"
                    )
            raise

    def _snapshot_row_changes(
        self,
        rows: dict[PersistenceRecord, Columns],
        records: list[PersistenceRecord],
        newly_marked: list[PersistenceRecord],
    ) -> dict[PersistenceRecord, Columns]:
        def snapshot_columns() -> dict[PersistenceRecord, Columns]:
            for record in rows:
                if not record.job.may_have_row:
                    record.job.may_have_row = True
                    newly_marked.append(record)
            for record in records:
                record.is_in_transaction &= record.job.is_terminal or bool(
                    record.job.pending_commits
                )
                # The enqueuing transaction was most likely rolled back.
                if record.is_in_transaction and record.job.is_terminal:
                    self.records.pop(record.job.id, None)
            return {
                record: record.build_columns(self._owner)
                for record in records
                if record.job.may_have_row and not (record.is_in_transaction or record.is_disowned)
            }

        return self.scheduler_adapter.call_locked(snapshot_columns)

    def _acquire_name(self, repository: JobRepository, record: PersistenceRecord) -> bool:
        """Acquire the unique name of a replacing job and mark its row as running.

        This runs outside the write transaction, because two transactions that each needed a name
        held by the other would deadlock.
        """
        job = record.job
        assert job.name is not None and job.replaces_at is not None
        # The other columns are unknown until the update has returned.
        record.written_columns = _get_owner_and_lock(record.written_columns)
        name_hash = payload.hash_name(job.name)
        if not repository.start_exclusive_job(job.id, name_hash, job.replaces_at, job.attempts):
            self._reconcile_jobs(repository, [record])
            return False
        return True

    def _restore_pending_changes(
        self,
        rows: dict[PersistenceRecord, Columns],
        newly_marked: list[PersistenceRecord],
        records: list[PersistenceRecord],
        is_committing: bool,
    ) -> None:
        self.is_reachable = False
        self._must_reconcile |= is_committing  # The commit may have cleared `has_news`.
        if is_committing:
            self._in_doubt_inserts |= rows
        for record in newly_marked:
            record.job.may_have_row = False
        for record in records:
            if is_committing:  # The updates may or may not have been committed.
                record.written_columns = (
                    record.written_columns
                    if record in rows
                    else _get_owner_and_lock(record.written_columns)
                )
            if record.job.may_have_row:
                self._changed_records[record] = None
            elif record.last_inputs is not None:
                self._unpersisted_failures.append(record)

    def _apply_commit_result(
        self,
        repository: JobRepository,
        desired_columns: dict[PersistenceRecord, Columns],
        unmatched_records: list[PersistenceRecord],
        is_current: bool,
        *,
        has_inserted: bool,
    ) -> set[PersistenceRecord]:
        """Update the records after a commit. Return those whose rows differ from their jobs."""
        is_current &= not self._must_reconcile
        records_to_check = set() if is_current else set(self.records.copy().values())
        self._in_doubt_inserts.clear()
        for record, columns in desired_columns.items():
            record.has_row, record.last_inputs = True, None
            record.written_columns = {
                name: columns.get(name, record.written_columns.get(name))
                for name in TRACKED_COLUMNS
            }
            self.has_released_jobs |= record.is_released
            self.has_failures |= columns["state"] == JobState.FAILED
            if columns["state"] in ACTIVE_STATES and columns["owner"]:
                self.records[record.job.id] = record
            else:
                self.records.pop(record.job.id, None)
        self._must_reconcile = True  # This stays set if one of the next queries raises.
        if has_inserted:
            repository.confirm_rows()
        conflicts = self._reconcile_jobs(repository, records_to_check.union(unmatched_records))
        self._must_reconcile = False
        return conflicts

    def _reconcile_jobs(
        self, repository: JobRepository, records: Iterable[PersistenceRecord]
    ) -> set[PersistenceRecord]:
        """Apply cancellations, locks and ownership changes made by other processes.

        Return the `records` whose rows were changed.
        """
        active_records = [
            record for record in records if not (record.job.is_terminal or record.is_in_transaction)
        ]
        rows = repository.fetch_job_states(record.job.id for record in active_records)
        conflicts = set()
        for record in active_records:
            job, row = record.job, rows.get(record.job.id)
            is_unclaimed = record.written_columns.get("owner") == ""
            if row is None or row.state == JobState.CANCELLED:
                self.scheduler_adapter.apply_stored_cancel(job)
            elif row.owner != self._owner and not (is_unclaimed and not row.owner):
                record.is_disowned = True
                self.records.pop(job.id, None)
                self.scheduler_adapter.disown_job(job)
            elif row.locked != record.written_columns.get("locked") or row.locked:
                record.written_columns["locked"] = row.locked
                self.scheduler_adapter.apply_stored_lock(job, row.locked)
            elif record.written_columns.get("state") != RUNNING or row.state == RUNNING:
                continue
            if row is not None:
                record.written_columns |= {"state": row.state, "attempts": row.attempts}
            conflicts.add(record)
        return conflicts

    def discard_unpersisted_failures(self) -> None:
        """Drop the failures that cannot be persisted, to release their jobs' arguments."""
        for record in _drain_deque(self._unpersisted_failures):
            record.last_inputs = None

    def deny_pending_starts(self) -> None:
        for record, reply_queue in _drain_deque(self._start_requests):
            reply_queue.put(self._can_start_unpersisted(record))


def _group_changes(
    desired_columns: dict[PersistenceRecord, Columns],
) -> list[tuple[Change, list[PersistenceRecord]]]:
    groups: defaultdict[tuple[Any, ...], list[PersistenceRecord]] = defaultdict(list)
    for record, columns in desired_columns.items():
        columns |= record.get_result_columns()
        written_columns = record.written_columns
        changed = {
            name: value
            for name, value in columns.items()
            if name not in written_columns or _is_column_changed(name, written_columns[name], value)
        }
        if changed or columns["state"] == RUNNING or record.is_released:
            changed |= {"state": columns["state"], "owner": columns["owner"]}
            groups[written_columns.get("owner") == "", *changed.items()].append(record)
    return [
        (Change([record.job.id for record in group], dict(column_items), is_unclaimed), group)
        for (is_unclaimed, *column_items), group in groups.items()
    ]


def _is_column_changed(name: str, written_value: object, value: object) -> bool:
    if name == "due_at" and isinstance(written_value, float) and isinstance(value, float):
        # Clock conversions never give exactly the same value twice.
        return abs(written_value - value) > 0.01
    return written_value != value


def _get_owner_and_lock(written_columns: Columns) -> Columns:
    return {name: written_columns[name] for name in ("owner", "locked") if name in written_columns}


def _drain_deque(items: deque[Any]) -> list[Any]:
    return [items.popleft() for _ in range(len(items))]
