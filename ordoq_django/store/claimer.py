"""Claims unowned jobs. Each poll also recovers expired leases and prunes old rows."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

from ..config.resolution import Config
from ..context.propagation import ContextCapturer
from ..core.errors import InvalidJob
from ..core.queue import Queue
from ..core.records import JobRecord, JobState
from ..execution import definition
from ..models import StoredJob
from ..serialization.class_paths import get_stored_path
from ..serialization.validation import MalformedDataError, NotLoadableError
from . import payload
from .clock import Clock
from .loader import JobLoader, describe_load_error
from .persistence_records import MAX_ERRORS, Columns, build_error_record
from .repository import FAILED, ClaimFilter, GlobalControls, JobRepository
from .writer import StoreWriter, build_option_columns

_MAX_CLAIM_COUNT = 500
_PRUNE_INTERVAL = 60.0
_MAX_LOAD_ERRORS = 200
_LOAD_ERROR_LIFETIME = 60.0
_LOAD_RETRY_DELAY = 10

# The ids of the claimed rows that need each set of column values.
type _Updates = defaultdict[frozendict[str, Any], list[str]]


class JobClaimer:
    def __init__(
        self,
        queue: Queue,
        writer: StoreWriter,
        context_capturer: Callable[[], ContextCapturer],
        presets: Collection[str] | None,
        clock: Clock,
    ) -> None:
        """`presets` is None in a server. In a worker, an empty `presets` means all presets."""
        self.next_poll_at = 0.0  # On the monotonic clock.
        self.is_exhausted = False  # True if the last poll found no due job.
        # Live owners need time to renew their leases after an outage.
        self.recovery_grace_deadline = 0.0
        self._queue = queue
        self._clock = clock
        self._writer = writer
        self._get_context_capturer = context_capturer
        self._claim_filter = ClaimFilter(
            includes_dedicated=presets is not None, presets=presets or ()
        )
        self._controls = GlobalControls()
        self._unstarted_jobs: list[JobRecord] = []
        # The values of `load_error` that this process has confirmed, with the time of the last.
        self._load_errors: dict[str, float] = {}
        self._has_checked_dedicated_rows = presets is not None
        self._batch_size = 0
        self._claimed_at = self._pruned_at = -math.inf
        self._is_next_claim_by_age = self._has_claimed_rows = False
        # True if an error may have left claimed rows without a job in the queue.
        self._may_have_orphaned_claims = False
        self._has_backlog = False

    def should_prefetch(self, config: Config) -> bool:
        """Return True if another batch should be claimed before `next_poll_at`."""
        if not self._has_backlog:
            return False
        saturated = self._get_saturated_presets(config)
        startable_count = sum(job.spec.preset not in saturated for job in self._unstarted_jobs)
        has_capacity = not saturated.issuperset(self._claim_filter.excluded_presets)
        return has_capacity or (self._has_claimed_rows and startable_count < config.limits.workers)

    def _list_unstarted_jobs(self) -> list[JobRecord]:
        self._unstarted_jobs = [job for job in self._unstarted_jobs if job.state is JobState.QUEUED]
        return self._unstarted_jobs

    def poll_store(self, repository: JobRepository, config: Config, interval: float) -> None:
        self.next_poll_at = self._clock.monotonic() + interval
        if self._may_have_orphaned_claims:
            repository.release_unknown_claims(self._writer.records.copy())
            self._may_have_orphaned_claims = False
        if not self._has_checked_dedicated_rows:
            presets = config.presets.items()
            repository.clear_dedicated_flag(
                [name for name, item in presets if item.get("dedicated")]
            )
            self._has_checked_dedicated_rows = True
        self._update_claim_filter(config)
        poll_result = repository.fetch_poll_result(self._claim_filter, config.keep_failed)
        self._apply_controls(poll_result.controls)
        available_at = poll_result.next_available_at
        if (
            poll_result.has_expired_leases
            and self._clock.monotonic() >= self.recovery_grace_deadline
        ):
            for row in repository.recover_expired_leases():
                self._report_failure(row)
            available_at = 0.0
        has_due_rows = available_at is not None and available_at <= self._clock.time()
        self._has_backlog = False
        self.is_exhausted = not (has_due_rows or self._may_claim_excluded_presets(config))
        if available_at is not None and not has_due_rows:
            self.next_poll_at = min(
                self.next_poll_at, self._clock.monotonic() + available_at - self._clock.time()
            )
        elif available_at is not None:
            self.claim_batch(repository, config)
        self._has_backlog |= bool(
            self._list_unstarted_jobs() and self._claim_filter.excluded_presets
        )
        is_prune_due = self._clock.monotonic() - self._pruned_at > _PRUNE_INTERVAL
        if is_prune_due and (poll_result.needs_pruning or self._writer.has_failures):
            self._writer.has_failures = False
            if not repository.prune_jobs(config.keep_failed):
                self._pruned_at = self._clock.monotonic()
            else:
                self.next_poll_at = min(self.next_poll_at, self._clock.monotonic() + 0.1)

    def _may_claim_excluded_presets(self, config: Config) -> bool:
        """Return True if a preset that the poll excluded as saturated is making progress."""
        excluded = self._claim_filter.excluded_presets
        return bool(excluded) and (
            self._writer.scheduler_adapter.has_runnable_jobs()
            or self._get_saturated_presets(config) != excluded
        )

    def _get_saturated_presets(self, config: Config) -> set[str]:
        """Return the presets that are paused or already have a queued job for every worker."""
        queued_counts = Counter(job.spec.preset for job in self._list_unstarted_jobs())
        full_presets = {
            preset for preset, count in queued_counts.items() if count >= config.limits.workers
        }
        return full_presets | self._controls.paused_presets

    def claim_batch(self, repository: JobRepository, config: Config) -> None:
        self._has_backlog = False
        if not self._writer.scheduler_adapter.accepts_jobs:
            self.is_exhausted = True
            return
        # The batch size adapts to about 0.25 s of work, so that processes share a backlog.
        was_consumed_quickly = self._clock.monotonic() - self._claimed_at < 0.25
        min_batch_size = config.limits.workers
        self._batch_size = min(
            max(
                self._batch_size * 2 if was_consumed_quickly else self._batch_size // 2,
                min_batch_size,
            ),
            _MAX_CLAIM_COUNT,
        )
        self._update_claim_filter(config)
        # Alternate between age order and priority order, so that no priority is starved.
        self._is_next_claim_by_age = not self._is_next_claim_by_age
        self._writer.write_changes(repository)  # Claiming requires a current lease.
        self._may_have_orphaned_claims = True
        rows = repository.claim_jobs(
            self._claim_filter, self._batch_size, by_age=not self._is_next_claim_by_age
        )
        self._claimed_at, self._has_claimed_rows = self._clock.monotonic(), bool(rows)
        jobs: list[JobRecord] = []
        loader = JobLoader(config, self._get_context_capturer())
        updates: _Updates = defaultdict(list)
        try:
            jobs += filter(
                None, (self._adopt_row(repository, row, loader, updates) for row in rows)
            )
            for changes, ids in updates.items():
                repository.update_jobs(ids, dict(changes), is_unclaimed=False)
        # Every job that has a persistence record must be queued, even if a later row raised.
        finally:
            self._writer.scheduler_adapter.resume_jobs(jobs)
            self._unstarted_jobs += jobs
        self._may_have_orphaned_claims = False
        if rows:
            self._has_backlog = True
            if not jobs:  # No job's end will wake the store thread for the next batch.
                self.next_poll_at = self._clock.monotonic()
        elif not self._claim_filter.excluded_presets or not self._list_unstarted_jobs():
            # Another process claimed the rows first, or none remain. Poll again soon to read the
            # next due time.
            self.next_poll_at = min(self.next_poll_at, self._clock.monotonic() + 0.1)
        else:
            self._has_backlog = True

    def _adopt_row(
        self, repository: JobRepository, row: StoredJob, loader: JobLoader, updates: _Updates
    ) -> JobRecord | None:
        """Return the job of a claimed `row`, or None if this process will not run it."""
        # A `store="always"` job may already be queued in this process.
        if existing_record := self._writer.records.get(row.id):
            existing_record.written_columns["owner"] = row.owner
            return None
        try:
            job = loader.load_job(row)
        except NotLoadableError as error:
            updates[frozendict(self._record_load_error(row, error))].append(row.id)
            return None
        except MalformedDataError as error:
            self._fail_malformed_row(repository, row, error)
            return None
        # This release's options may differ from those that the row was written with.
        columns = build_option_columns(job.spec) | {"priority": job.priority, "load_error": None}
        changes = {name: value for name, value in columns.items() if getattr(row, name) != value}
        if not self._claim_filter.accepts(job.spec.preset, job.spec.dedicated):
            # Without a delay, two releases that disagree would pass the row back and forth.
            available_at = math.ceil(self._clock.time())
            updates[frozendict(changes, owner="", available_at=available_at)].append(row.id)
            return None
        if changes:
            updates[frozendict(changes)].append(row.id)
        job.ready_at = self._queue.clock() + max(row.due_at - self._clock.time(), 0)
        record = self._writer.get_or_create_record(job)
        record.adopt_row(row)
        self._writer.records[row.id] = record
        return job

    def _record_load_error(self, row: StoredJob, error: NotLoadableError) -> Columns:
        """Stop claiming rows that have the same error. Return the columns that release `row`."""
        cause, now = describe_load_error(row, error), self._clock.monotonic()
        if cause not in self._load_errors and len(self._load_errors) < _MAX_LOAD_ERRORS:
            is_unknown = isinstance(error, definition.UnknownTaskError)
            event = "store.unknown_task" if is_unknown else "store.cannot_load"
            advice = "Its jobs wait for a release that can load them."
            self._queue.emit_queue_event(event, task=row.task, reason=str(error), advice=advice)
            self._load_errors[cause] = now
        columns: Columns = {"owner": "", "load_error": cause}
        if cause in self._load_errors:
            self._load_errors[cause] = now
        # Otherwise two releases with different errors would take the row from each other nonstop.
        if cause not in self._load_errors or row.load_error not in (None, cause):
            columns["available_at"] = math.ceil(self._clock.time()) + _LOAD_RETRY_DELAY
        return columns

    def _fail_malformed_row(
        self, repository: JobRepository, row: StoredJob, error: MalformedDataError
    ) -> None:
        message = f"The stored job cannot be read: {str(error).removesuffix('.')}."
        # The status pages must be able to list the row.
        changes: Columns = dict.fromkeys(payload.list_invalid_columns(row), 0)
        vars(row).update(changes)
        record = build_error_record(
            row.attempts, self._clock.time(), get_stored_path(InvalidJob), message
        )
        row.errors = json.dumps([*row.load_errors(), record][-MAX_ERRORS:])
        changes |= {"state": FAILED, "owner": "", "errors": row.errors, "unique_name_hash": None}
        repository.update_jobs([row.id], changes | {"load_error": None}, is_unclaimed=False)
        self._report_failure(row)

    def _update_claim_filter(self, config: Config) -> None:
        self._claim_filter.excluded_presets = self._get_saturated_presets(config)
        # Exclusions expire, because an import error can be transient.
        cutoff = self._clock.monotonic() - _LOAD_ERROR_LIFETIME
        self._claim_filter.excluded_load_errors = [
            cause for cause, failed_at in self._load_errors.items() if failed_at > cutoff
        ]

    def _report_failure(self, row: StoredJob) -> None:
        details = {"id": row.id, "task": row.task, "preset": row.preset}
        error = (row.load_errors() or [{}])[-1].get("error", "Its process died.")
        self._queue.emit_queue_event("task.failed", **details, error=error, reason=error)

    def _apply_controls(self, controls: GlobalControls) -> None:
        """Apply only the changed controls, so that a poll does not undo a pause made from code."""
        previous, self._controls, queue = self._controls, controls, self._queue
        if previous.paused and not controls.paused:
            queue.set_paused(None, False)
            previous = previous._replace(paused_presets=frozenset())
        elif controls.paused != previous.paused:
            queue.set_paused(None, True)
        for preset in controls.paused_presets ^ previous.paused_presets:
            queue.set_paused(preset, preset in controls.paused_presets)
        if controls.gate != previous.gate:
            queue.set_gate("manual", controls.gate)
