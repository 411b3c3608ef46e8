"""The store thread, which persists jobs older than one second, renews the lease, and polls."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from operator import attrgetter

from django.db import Error

from ..config.intervals import StoreIntervals
from ..config.resolution import Config
from ..context.propagation import ContextCapturer
from ..core.queue import Queue
from ..core.records import Event, JobRecord, StartDenied
from ..core.threads import start_thread
from ..execution import connections, discovery
from ..execution.runner import Runner
from ..telemetry.dispatcher import call_suppressing_errors
from ..telemetry.tracebacks import describe_error, release_frames
from .clock import SYSTEM_CLOCK, Clock
from .overlap_guard import OverlapGuard
from .persistence_records import is_persistable, lacks_committed_row, needs_persisting
from .rates import RateLimiter
from .schedules import ScheduleRunner
from .writer import StoreWriter
lazy from .claimer import JobClaimer
lazy from .repository import JobRepository
lazy from .schedule_repository import ScheduleRepository

_IDLE_TIMEOUT = 2.0  # Seconds for which an idle connection stays open.
_RECOVERY_GRACE_PERIOD = 3.0


class Store:
    config: Config
    cancel: Callable[[str], bool]  # Part of the `JobStore` protocol. `JobService` sets it.

    def __init__(
        self,
        queue_: Queue,
        runner: Runner,
        alias: str,
        context_capturer: Callable[[], ContextCapturer],
        notify_peers: Callable[[], object],
        intervals: StoreIntervals,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.clock = clock
        self._intervals = intervals
        self.is_full = False
        # The error description while the store is unavailable.
        self.problem: str | None = None
        self._alias = alias
        self._queue = queue_
        self._runner = runner
        self._get_context_capturer = context_capturer
        self._notify_peers = notify_peers
        self._wakeup_queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.scheduler_adapter = queue_.attach_store(self)
        self.writer = StoreWriter(queue_, self.scheduler_adapter, self.wake, clock)
        self._rate_limiter = RateLimiter(self.wake)
        self._overlap_guard = OverlapGuard(self.writer, intervals, clock)
        self._schedule_runner: ScheduleRunner | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        # Other threads set these attributes to request work.
        self._flush_requests: deque[queue.SimpleQueue[bool]] = deque()
        self._is_serving = False
        self._presets: Collection[str] | None = None
        self._must_poll = self._must_count = self._is_closing = self._has_new_jobs = False
        # Only the store thread writes these attributes.
        self._claimer: JobClaimer | None = None
        # Each item is a scan's time and the highest sequence number that the scan found.
        self._scan_watermarks: deque[tuple[float, int]] = deque()
        self._next_scan_at = self._next_heartbeat_at = math.inf
        self._retry_at = self._counted_at = -math.inf
        self._failure_count = 0
        self._has_lease = self._has_ever_succeeded = False

    @cached_property
    def repository(self) -> JobRepository:
        return JobRepository(self._alias, self._queue.ids.origin, self._intervals.lease, self.clock)

    # Called on other threads

    def wake(self) -> None:
        if self._wakeup_queue.empty():
            self._wakeup_queue.put(None)

    def start(self) -> None:
        if self._thread is None:
            # The queue reports a failure to start threads.
            with self._lock, suppress(RuntimeError):
                self._thread = self._thread or start_thread("ordoq-store", self._run_loop)

    def stop_threads(self) -> list[threading.Thread]:
        """Ask the store thread to exit, unless it claims jobs or has rows to maintain."""
        if not self._is_closing and (
            self._is_serving or self.writer.records or self.writer.has_work
        ):
            return []
        with self._lock:
            thread, self._thread = self._thread, None
        self.wake()
        return [thread] if thread else []

    def start_serving(
        self, presets: Collection[str] | None = None, *, fires_schedules: bool
    ) -> None:
        """Start claiming jobs: as a server if `presets` is None, and otherwise as a worker."""
        if not self._is_serving:
            if fires_schedules:
                self._schedule_runner = ScheduleRunner(
                    self._queue, self.scheduler_adapter.generate_id, self.clock
                )
            self._presets, self._is_serving = presets, True
            self.start()
            self.wake()

    def find_tasks(self) -> None:
        def report_import_error(module: str, error: BaseException) -> None:
            self._queue.emit_queue_event(
                "schedule.failed", module=module, error=describe_error(error)
            )

        if self._schedule_runner is not None and not discovery.is_done:
            discovery.find_tasks(report_import_error)

    def request_poll(self) -> None:
        self._must_poll = True
        self.wake()

    def schedule_count(self) -> None:
        if self.clock.monotonic() - self._counted_at >= self.config.poll_interval:
            self._counted_at, self._must_count = self.clock.monotonic(), True
            self.wake()

    @property
    def is_exhausted(self) -> bool:
        return self._claimer is not None and self._claimer.is_exhausted and not self._must_poll

    # The `JobStore` protocol

    def record_failure(self, event: Event) -> None:
        self.writer.record_failure(event)

    def request_start(self, job: JobRecord) -> StartDenied | None:
        spec = job.spec
        permit_request = (
            None if spec.rate is None else self._rate_limiter.request_permit(spec.preset, spec.rate)
        )
        if permit_request is not None and permit_request.retry_after:
            return StartDenied(permit_request.retry_after)
        if job.replaces_at is not None and is_persistable(job):
            self.scheduler_adapter.call_locked(lambda: self.writer.get_or_create_record(job))
        if (record := job.persistence) is not None and not record.can_start():
            return StartDenied()
        if permit_request is not None:
            self._rate_limiter.record_start(permit_request)
        return None

    def find(self, job_id: str) -> JobRecord | None:
        record = self.writer.records.get(job_id)
        return None if record is None else record.job

    def notify_new_jobs(self) -> None:
        self._has_new_jobs = True
        self.wake()

    def flush(self, timeout: float) -> bool:
        """Stop claiming jobs, and try for up to `timeout` seconds to write all pending changes."""
        self._is_closing, deadline = True, self.clock.monotonic() + timeout
        commit_count = self.writer.commit_count
        while self._thread is not None and self._has_pending_writes():
            reply_queue: queue.SimpleQueue[bool] = queue.SimpleQueue()
            self._flush_requests.append(reply_queue)
            self.wake()
            try:
                if reply_queue.get(timeout=max(deadline - self.clock.monotonic(), 0)):
                    break
            except queue.Empty:
                # A store that has committed meanwhile is only working through a backlog.
                is_stalled = self.writer.commit_count == commit_count
                if is_stalled and timeout >= self._intervals.persist_after:
                    self.report_unavailable(
                        TimeoutError("The database did not respond during shutdown.")
                    )
                return False
            if self.clock.monotonic() + self._intervals.scan >= deadline:
                return False
            time.sleep(self._intervals.scan)
        return True

    def report_unpersisted_changes(self) -> None:
        records = self.writer.records.copy().items()
        ids = [
            job_id
            for job_id, record in records
            if record.job.is_terminal and not record.is_released
        ]
        if ids:
            advice = "Their final states were not persisted, so these jobs may run again or fail."
            self._queue.emit_queue_event(
                "store.unrecorded", jobs=len(ids), ids=",".join(ids[:20]), advice=advice
            )

    def _has_pending_writes(self) -> bool:
        writer = self.writer
        if (
            writer.has_work
            or writer.is_writing
            or writer.records
            or self._overlap_guard.is_blocking
        ):
            return True
        # An insert may have started since `is_writing` was read, so include uncommitted rows.
        return any(map(lacks_committed_row, self.scheduler_adapter.list_active_jobs()))

    # Called on the store thread

    def _run_loop(self) -> None:
        with self._lock:  # Wait until `start()` has assigned `self._thread`.
            pass
        self._runner.wait_until_ready()
        with self._runner.enter_thread_scope():
            last_query_at = -math.inf
            while self._thread is threading.current_thread():
                if self.run_step():
                    last_query_at = self.clock.monotonic()
                if self._wait_for_batch():
                    continue
                wake_at = self._get_next_wakeup_time()
                if self.clock.monotonic() < last_query_at + _IDLE_TIMEOUT:
                    wake_at = min(wake_at, last_query_at + _IDLE_TIMEOUT)
                elif self._queue.is_finished:
                    call_suppressing_errors(connections.close_all)
                else:
                    self._runner.reset_connections()
                with suppress(queue.Empty):
                    wait_seconds = max(wake_at - self.clock.monotonic(), 0)
                    self._wakeup_queue.get(timeout=None if wake_at == math.inf else wait_seconds)
                    while not self._wakeup_queue.empty():
                        self._wakeup_queue.get()

    def _wait_for_batch(self) -> bool:
        """Return True if this waited, in which case it may have consumed a wakeup."""
        has_waited = False
        while (wait_seconds := self.writer.get_batching_delay()) > 0:
            has_waited = True
            with suppress(queue.Empty):
                self._wakeup_queue.get(timeout=wait_seconds)
        return has_waited

    def _get_next_wakeup_time(self) -> float:
        poll_at = (
            math.inf if self._claimer is None or self._is_closing else self._claimer.next_poll_at
        )
        if self._schedule_runner is not None and not self._is_closing:
            poll_at = min(poll_at, self._schedule_runner.get_next_deadline())
        has_work = self.writer.has_work or self._rate_limiter.has_work
        wake_at = min(
            self._next_heartbeat_at,
            poll_at,
            self._overlap_guard.get_next_deadline(),
            0 if has_work else math.inf,
        )
        count_at = self._counted_at + self.config.poll_interval if self.is_full else math.inf
        return max(min(wake_at, count_at, self._next_scan_at), self._retry_at)

    def run_step(self) -> bool:
        """Perform all work that is due. Return True if a query was executed."""
        flush_requests = [self._flush_requests.popleft() for _ in range(len(self._flush_requests))]
        try:
            if self.clock.monotonic() < self._retry_at and not flush_requests:
                self._deny_pending_starts()
                return False
            # Retry once after a first failure, since the connection may only be stale.
            for is_last_try in (self._failure_count > 0, True):
                try:
                    return self._perform_due_work(is_flush=bool(flush_requests))
                except Exception as error:
                    release_frames(error)
                    self._reset_after_error()
                    if is_last_try:
                        self._handle_failure(error)
                        break
            return False
        finally:
            for reply_queue in flush_requests:
                reply_queue.put(not self._failure_count or not self._is_failure_transient())

    def _is_failure_transient(self) -> bool:
        """Return False if the tables are missing, which only `migrate` can fix."""
        with suppress(Error):
            return self.repository.has_tables()
        return True

    def _perform_due_work(self, *, is_flush: bool) -> bool:
        has_queried = self._rate_limiter.process_requests(self.repository)
        has_queried |= self._overlap_guard.update_execution_leases(
            lambda: ScheduleRepository(self.repository), is_exiting=self._queue.is_finished
        )
        has_queried |= self._write_rows(self._list_jobs_to_persist(include_all=is_flush))
        has_queried |= self._fire_schedules() | self._poll_if_due()
        if is_flush and self._queue.is_finished and self._has_lease:
            self.repository.end_lease()
        if self.writer.has_released_jobs:
            self.writer.has_released_jobs = False
            call_suppressing_errors(self._notify_peers)
        if has_queried:
            self._failure_count, self.problem, self._has_ever_succeeded = 0, None, True
        return has_queried

    def _list_jobs_to_persist(self, *, include_all: bool) -> list[JobRecord]:
        """Return the unpersisted jobs older than `persist_after`, or all of them if `include_all`.

        Jobs have no creation timestamp, so their age is inferred from `_scan_watermarks`.
        """
        now = self.clock.monotonic()
        if self._has_new_jobs:
            self._has_new_jobs = False
            self._next_scan_at = min(self._next_scan_at, now + self._intervals.scan)
        if not (include_all or now >= self._next_scan_at):
            return []
        unpersisted = sorted(
            filter(needs_persisting, self.scheduler_adapter.list_active_jobs()),
            key=attrgetter("sequence_number"),
        )
        if not unpersisted:
            self._next_scan_at = math.inf
            self._scan_watermarks.clear()
            return []
        self._next_scan_at = now + self._intervals.scan
        self._scan_watermarks.append((now, unpersisted[-1].sequence_number))
        while (
            len(self._scan_watermarks) > 1
            and self._scan_watermarks[1][0] <= now - self._intervals.persist_after
        ):
            self._scan_watermarks.popleft()
        scanned_at, max_sequence_number = self._scan_watermarks[0]
        if include_all:
            return unpersisted
        return [
            job
            for job in unpersisted
            if (job.original_sequence_number or job.sequence_number) <= max_sequence_number
            and scanned_at <= now - self._intervals.persist_after
        ]

    def _write_rows(self, jobs_to_persist: list[JobRecord]) -> bool:
        writer, now = self.writer, self.clock.monotonic()
        must_renew = bool(writer.records) and (self._must_poll or now >= self._next_heartbeat_at)
        if self.is_full:
            self.schedule_count()
        has_written = writer.persist_jobs(self.repository, jobs_to_persist)
        if must_renew or writer.has_work:
            writer.write_changes(self.repository)
            has_written = True
        has_queried = has_written or self._must_count
        if self._must_count:
            self._must_count = False
            self.is_full = self.repository.has_waiting_count(self.config.max_stored)
        self._has_lease |= has_written
        if not writer.records:
            self._next_heartbeat_at = math.inf
        elif must_renew or self._next_heartbeat_at == math.inf:
            self._next_heartbeat_at = now + self._intervals.heartbeat
        return has_queried

    def _fire_schedules(self) -> bool:
        if self._schedule_runner is None or self._is_closing:
            return False
        self.find_tasks()
        if not self._schedule_runner.is_any_due():
            return False
        self._must_poll |= self._schedule_runner.fire_due_schedules(
            ScheduleRepository(self.repository)
        )
        return True

    def _poll_if_due(self) -> bool:
        must_poll, self._must_poll = self._must_poll, False
        if not self._is_serving or self._is_closing:
            return False
        if self._claimer is None:
            self._claimer = JobClaimer(
                self._queue, self.writer, self._get_context_capturer, self._presets, self.clock
            )
        claimer, interval = self._claimer, self.config.poll_interval
        if must_poll or self.clock.monotonic() >= claimer.next_poll_at:
            is_worker = self._presets is not None
            claimer.is_exhausted &= not must_poll
            claimer.poll_store(
                self.repository,
                self.config,
                min(interval, self._intervals.worker_poll) if is_worker else interval,
            )
        elif claimer.should_prefetch(self.config):
            claimer.claim_batch(self.repository, self.config)
        else:
            return False
        if self.writer.records:
            self._has_lease = True
            self._next_heartbeat_at = min(
                self._next_heartbeat_at, self.clock.monotonic() + self._intervals.heartbeat
            )
        return True

    def _deny_pending_starts(self) -> None:
        self._rate_limiter.skip_pending_requests()
        self.writer.deny_pending_starts()

    def _reset_after_error(self) -> None:
        call_suppressing_errors(connections.close_all)
        self._next_scan_at = 0.0
        if self._claimer is not None:
            self._claimer.next_poll_at = 0.0

    def _handle_failure(self, error: Exception) -> None:
        self._deny_pending_starts()
        self.report_unavailable(error)
        self._failure_count += 1
        retry_delay = min(0.25 * self._failure_count, 1.0)
        # Without a lease, no other process depends on a prompt reconnection.
        if not self._has_lease:
            retry_delay = min(retry_delay * self._failure_count, self.config.poll_interval)
        if not self._has_ever_succeeded:
            self.writer.discard_unpersisted_failures()
        self._retry_at = self.clock.monotonic() + retry_delay
        if self._claimer is not None:
            self._claimer.recovery_grace_deadline = self._retry_at + _RECOVERY_GRACE_PERIOD

    def report_unavailable(self, error: Exception) -> None:
        if self.problem is None:
            self.problem = describe_error(error)
            self._queue.emit_queue_event(
                "store.unavailable",
                error=self.problem,
                advice="If the process exits before the store recovers, unpersisted jobs are lost, "
                "and persisted jobs that were running count as interrupted. Run manage.py migrate "
                f"and check the database {self._alias!r}, or set ORDOQ_STORE = False.",
            )
