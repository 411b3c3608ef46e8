"""Implements `store="always"`: `enqueue()` inserts the row in the caller's transaction."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from django.db import DatabaseError, IntegrityError

from ..core.errors import InvalidJob, OrdoqError, Overloaded, ShuttingDown
from ..core.job import DuplicateName, Job
from ..core.policy import Priority
from ..core.queue import Queue, is_in_event_loop
from ..core.records import STORE, JobRecord, JobState
from ..execution.transactions import make_autocommit_error
from ..serialization.codec import is_validating_only
from ..telemetry.tracebacks import release_frames
from . import payload
from .persistence_records import Columns, PersistenceRecord
from .store import Store
from .writer import build_job_row

# Seconds for which a due row is reserved for the enqueuing process, which claims the row when the
# job starts.
_LOCAL_CLAIM_WINDOW = 5.0


class _Batch(threading.local):
    rows: dict[str, Columns] | None = None  # The rows not yet inserted, by job id.


class TransactionalEnqueuer:
    """Inserts a job's row at enqueue time. Without a store, as in tests, it only validates."""

    def __init__(self, queue: Queue, store: Store | None) -> None:
        self._queue = queue
        self._store = store
        self._is_schema_verified = False
        self._batch = _Batch()

    @contextmanager
    def batch_inserts(self, should_batch: bool) -> Iterator[None]:
        """Insert the rows of the jobs enqueued in this block together. On failure, no job runs."""
        store = self._store
        if not should_batch or store is None or is_in_event_loop() or not self._has_tables(store):
            yield
            return
        rows: dict[str, Columns] = {}
        with store.repository.atomic():
            self._batch.rows = rows
            try:
                yield
            finally:
                self._batch.rows = None
            store.repository.insert_jobs(list(rows.values()))

    def _has_tables(self, store: Store) -> bool:
        self._is_schema_verified = self._is_schema_verified or store.repository.has_tables()
        return self._is_schema_verified

    def persist_job(self, job: JobRecord) -> bool:
        """Insert the row of `job`. Return True if the job should also be queued locally."""
        store = self._store
        if store is None:
            with is_validating_only.set(True):
                return bool(payload.serialize_or_raise(job))
        if is_in_event_loop():
            raise InvalidJob(
                f"{job.spec.path} is always stored, so async code must use aenqueue()."
            )
        store.schedule_count()
        if store.is_full and not job.is_continuation:
            raise Overloaded(
                f"The store is full: {store.config.max_stored:,} jobs are waiting. Run more "
                "processes, or raise ORDOQ_MAX_STORED."
            )
        if not job.is_continuation:
            store.scheduler_adapter.raise_if_gate_closed()
        job.cached_id = store.scheduler_adapter.generate_id()
        row = build_job_row(job, payload.serialize_or_raise(job), store.clock.time())
        if size_error := store.repository.find_size_error(row["payload"]):
            raise payload.make_unstorable_error(job, size_error)
        if is_unique := payload.has_unique_name(job):
            row["unique_name_hash"] = row["name_hash"]
        if job.spec.dedicated or self._is_commit_unobservable(store, job):
            if not self._insert_row(store, job, row):
                job.cached_id = None
                return True
            self._mark_released(store, job)
            return False
        row["available_at"] += _LOCAL_CLAIM_WINDOW
        # Register the record before the row is visible, or this process could claim the row and
        # queue the job twice.
        record = store.writer.records[job.id] = store.writer.get_or_create_record(job)
        record.written_columns, record.is_in_transaction = row, True
        try:
            record.job.may_have_row = record.has_row = self._insert_row(store, job, row)
        finally:
            if not record.has_row:
                record.is_in_transaction = False
                store.writer.records.pop(job.id, None)
                job.cached_id = None
        if record.has_row:
            if is_unique:
                self._cancel_stale_holder(store, job)
            self._register_commit_hook(store, record)
        return True

    def _is_commit_unobservable(self, store: Store, job: JobRecord) -> bool:
        """Return True if autocommit is off, so that only polling can detect the commit."""
        if not store.repository.is_in_manual_transaction():
            return False
        if job.spec.on_commit is not False:
            raise make_autocommit_error(store.repository.alias)
        store.repository.begin_manual_transaction()
        return True

    def _insert_row(
        self, store: Store, job: JobRecord, row: Columns, *, is_retry: bool = False
    ) -> bool:
        if self._batch.rows is not None and "unique_name_hash" not in row:
            self._batch.rows[row["id"]] = row
            return True
        # A savepoint costs two more queries, so it is used only if the insert is likely to fail.
        needs_savepoint = "unique_name_hash" in row or not self._is_schema_verified
        try:
            with store.repository.atomic() if needs_savepoint else nullcontext():
                store.repository.insert_jobs([row])
        except IntegrityError:
            holder_id = store.repository.find_name_holder(str(row["name_hash"]))
            holder = store.writer.records.get(holder_id)
            is_terminal = holder and holder.job.is_terminal and not holder.is_released
            if is_retry or (holder_id and not is_terminal):
                raise self._build_duplicate_error(store, job, holder_id) from None
            # The job has ended, but its row has not been updated yet.
            store.repository.release_name(holder_id)
            return self._insert_row(store, job, row, is_retry=True)
        except DatabaseError as error:
            if self._is_schema_verified or job.spec.dedicated or store.repository.has_tables():
                raise
            release_frames(error)
            store.report_unavailable(error)
            return False
        self._is_schema_verified = True
        return True

    def _cancel_stale_holder(self, store: Store, job: JobRecord) -> None:
        """Cancel the local job that holds the name of `job`.

        The insert succeeded, so the holder's row has released the name: it was cancelled elsewhere.
        """
        holder = store.scheduler_adapter.find_name_holder(job.name or "")
        if (
            holder
            and (record := holder.persistence)
            and record.has_row
            and payload.has_unique_name(holder)
        ):
            store.scheduler_adapter.apply_stored_cancel(holder)

    def _build_duplicate_error(self, store: Store, job: JobRecord, holder_id: str) -> DuplicateName:
        duplicate = DuplicateName(f"A job named {job.name!r} has not ended yet.")
        if record := store.writer.records.get(holder_id):
            duplicate.job = Job(record.job)
        else:
            holder = JobRecord(self._queue, job.spec, (), job.ready_at)
            holder.cached_id, holder.name = holder_id, job.name
            holder.state, holder.result_value = JobState.HANDED_OFF, STORE
            duplicate.job = Job(holder)
        return duplicate

    def _register_commit_hook(self, store: Store, record: PersistenceRecord) -> None:
        job, alias = record.job, store.repository.alias
        if store.repository.is_in_transaction() and job.spec.on_commit not in (True, alias):
            # The job cannot start until its row is committed.
            job.spec = replace(job.spec, on_commit=True if job.spec.on_commit else alias)

        def handle_commit() -> None:
            record.is_in_transaction = False
            if job.is_terminal or job.locked:
                store.writer.mark_changed(record)

        store.repository.call_after_commit(handle_commit)

    def handle_rejection(self, job: JobRecord, rejection: OrdoqError) -> bool:
        """Handle the local queue's `rejection` of `job`. Return True if the job stays stored."""
        store = self._store
        if store is None or (record := store.writer.records.pop(job.cached_id or "", None)) is None:
            return False
        record.is_disowned = True
        batch = self._batch.rows or {}
        if not isinstance(rejection, (Overloaded, ShuttingDown)):
            if batch.pop(job.id, None) is None:
                store.repository.delete_job(job.id)
            return False
        if job.id in batch:  # Remove the local claim window.
            batch[job.id]["available_at"] = batch[job.id]["due_at"]
        else:
            store.repository.update_jobs([job.id], {"owner": ""}, is_unclaimed=True)
        # A high-priority job should not wait for the next poll.
        if job.priority < Priority.NORMAL:
            store.repository.call_after_commit(store.request_poll)
        self._queue.flush_commands()  # Wait until the queue has withdrawn the job.
        self._mark_released(store, job)
        return True

    def _mark_released(self, store: Store, job: JobRecord) -> None:
        job.state, job.result_value, job.args, job.kwargs = JobState.HANDED_OFF, STORE, (), {}
        store.scheduler_adapter.emit_release_event(job)
