"""Queue shutdown: run the jobs that can still run, and report those that cannot."""

import math
import queue
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial

from . import shutdown_policy
from .event_emitter import format_counts
from .forwarder import Forwarder
from .monitor import Monitor, WakeupQueue
from .ports import EventDispatcher, JobStore
from .records import Attempt, JobRecord, JobState
from .scheduler import Scheduler
from .status import QueueState, list_task_buckets
from .waiting import Waiting

# Seconds after the deadline that pending forwards and reports may still take.
GRACE_PERIOD = 5.0
_FINAL_REPORT_RESERVE = 1.0  # The part of `GRACE_PERIOD` that forwards cannot use.
# Seconds between progress reports, and between stall checks in a drain without a deadline.
PROGRESS_INTERVAL = 1.0
_FLUSH_TIMEOUT = 1.5  # Seconds to wait for each routine flush of the store.
# Seconds to wait, once and within the deadline, for a database outage to end.
_OUTAGE_TIMEOUT = 10.0


@dataclass(eq=False)
class Drain:
    """One call of `drain()`. If `timeout` is None, it ends after a stall of `shutdown_timeout`."""

    scheduler: Scheduler
    monitor: Monitor
    dispatcher: EventDispatcher
    _: KW_ONLY
    forwarder: Forwarder
    waiting: Waiting
    # Methods of the queue:
    close: Callable[[], QueueState | None]
    dispatch: Callable[[], None]
    stop_threads: Callable[[], object]
    clock: Callable[[], float]

    store: JobStore | None

    timeout: float | None
    persisted_start_window: float  # Seconds after which persisted jobs are released to the store.
    finish_queued: bool
    # The drain cannot wait for the caller's attempt or the caller's uncommitted jobs.
    caller_attempt: Attempt | None
    caller_uncommitted_count: int

    def __post_init__(self) -> None:
        self._deadline = math.inf if self.timeout is None else time.monotonic() + self.timeout
        self._release_at = time.monotonic() + self.persisted_start_window
        self._stall_timeout = self.scheduler.limits.shutdown_timeout
        # Without a deadline, the drain waits for delayed jobs that are due by this time.
        self._delayed_job_cutoff = self.clock() + self._stall_timeout
        self._wakeup_queue: WakeupQueue = queue.SimpleQueue()
        # Caches the last delayed job that `_should_wait_for_job()` accepted.
        self._awaited_job: JobRecord | None = None

    def shorten_deadline(self, timeout: float) -> None:
        """Set the deadline to at most `timeout` seconds from now. Safe in a signal handler."""
        self._deadline = min(self._deadline, time.monotonic() + timeout)
        self._release_at = min(self._release_at, time.monotonic() + timeout / 4)
        self._wakeup_queue.put(None)

    def run(self, show_progress: Callable[[int], object] | None = None) -> bool:
        """Drain the queue. Return True if all runnable jobs finished in time."""
        has_emitted_draining = self.monitor.run_command(self._close_queue)
        if self._get_remaining_seconds() > 0:
            self.dispatch()
        in_time = self._wait_for_work(show_progress)
        self._wait_for_reports()
        self._finish_shutdown(in_time, has_emitted_draining)
        self.stop_threads()
        return in_time

    def _wait_for_work(self, show_progress: Callable[[int], object] | None) -> bool:
        scheduler = self.scheduler
        stalled_since, last_progress = time.monotonic(), None
        while True:
            if self._has_deadline and not self.forwarder.is_forwarding_all:
                self.monitor.run_command(self._enter_deadline_mode)
            wait_seconds = min(self._release_persisted_jobs(), self._get_remaining_seconds())
            if self._wait_until(self._is_done, wait_seconds):
                return True
            if self._get_remaining_seconds() <= 0:
                return False
            if show_progress is not None:
                show_progress(len(scheduler.admission.waiting) + len(scheduler.list_attempts()))
            # Timeouts bound attempts, but a callback, a transaction or a stuck pool can stall
            # forever.
            progress = self.monitor.run_command(self._get_progress_marker)
            if progress is None or progress != last_progress:
                stalled_since, last_progress = time.monotonic(), progress
            elif not self._has_deadline and time.monotonic() - stalled_since >= self._stall_timeout:
                return False

    def _release_persisted_jobs(self) -> float:
        """Release persisted jobs to the store. Return the seconds until the next call."""
        if self.store is None or self._release_at == math.inf:
            return PROGRESS_INTERVAL
        self._flush_store(min(_FLUSH_TIMEOUT, self._get_remaining_seconds()))
        remaining_seconds = self._release_at - time.monotonic()
        is_window_over = remaining_seconds <= 0
        self.monitor.run_command(shutdown_policy.release_to_store, self.scheduler, is_window_over)
        return PROGRESS_INTERVAL if is_window_over else min(PROGRESS_INTERVAL, remaining_seconds)

    def _flush_store(self, timeout: float) -> bool:
        return self.store is None or self.store.flush(timeout)

    def _wait_for_reports(self) -> None:
        """Wait for reports: briefly with a deadline, otherwise while they make progress."""
        reports, started_at = self.scheduler.event_emitter.reports, time.monotonic()
        stalled_since, last_progress = started_at, None
        while not self._wait_until(
            lambda: not (reports.backlog or reports.stuck),
            min(PROGRESS_INTERVAL, self._get_remaining_seconds()),
        ):
            now, progress = time.monotonic(), self.dispatcher.progress
            if progress != last_progress:
                stalled_since, last_progress = now, progress
            time_limit = min(PROGRESS_INTERVAL, self._get_remaining_seconds())
            is_time_limit_reached = self._has_deadline and now - started_at >= time_limit
            if is_time_limit_reached or now - stalled_since >= self._stall_timeout:
                return

    def _finish_shutdown(self, in_time: bool, has_emitted_draining: bool) -> None:
        scheduler, run_command = self.scheduler, self.monitor.run_command
        reason = "the queue shut down" if in_time else "the shutdown deadline passed"
        # Flush first, or the rows of jobs that have just succeeded would appear interrupted.
        timeout = max(min(_OUTAGE_TIMEOUT, self._get_remaining_seconds()), 0)
        is_store_down = not self._flush_store(timeout) and timeout >= _OUTAGE_TIMEOUT
        grace_deadline = time.monotonic() + GRACE_PERIOD
        self.dispatcher.begin_shutdown()
        self._flush_store(0 if is_store_down else _FLUSH_TIMEOUT)
        abort_jobs = partial(shutdown_policy.abort_remaining_jobs, scheduler, self.forwarder)
        run_command(abort_jobs, reason, self.caller_attempt)
        report_reserve = min(_FINAL_REPORT_RESERVE, GRACE_PERIOD / 2)
        backlog = self.forwarder.calls.backlog
        while not self._wait_until_deadline(
            self._is_forwarding_done, grace_deadline - report_reserve
        ):
            previous, backlog = backlog, self.forwarder.calls.backlog
            if self._has_deadline or backlog >= previous:
                break
            # Without a deadline, progress restarts the grace period.
            grace_deadline = time.monotonic() + GRACE_PERIOD
        run_command(shutdown_policy.abort_pending_forwards, scheduler)
        timeout = 0 if is_store_down else grace_deadline - report_reserve - time.monotonic()
        if not self._flush_store(max(timeout, report_reserve / 2)) and self.store is not None:
            self.store.report_unpersisted_changes()
        if has_emitted_draining:
            details = {"in_time": in_time}
            run_command(scheduler.event_emitter.emit_queue_event, "queue.drained", details)
        report_deadline = max(grace_deadline, time.monotonic() + _FINAL_REPORT_RESERVE)
        if not self._wait_until_deadline(self._is_reporting_done, report_deadline):
            backlog_events = self.monitor.apply_change(scheduler.event_emitter.take_backlog)
            self.dispatcher.flush_to_streams(backlog_events)

    @property
    def _has_deadline(self) -> bool:
        return self._deadline < math.inf

    def _get_remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    def _wait_until(self, predicate: Callable[[], bool], seconds: float) -> bool:
        """Wait until `predicate()` is true, `shorten_deadline()` is called or `seconds` elapse."""
        return self.waiting.wait_until(predicate, max(seconds, 0), wakeup_queue=self._wakeup_queue)

    def _wait_until_deadline(self, predicate: Callable[[], bool], deadline: float) -> bool:
        while not self._wait_until(predicate, deadline - time.monotonic()):
            if time.monotonic() >= deadline:
                return False
        return True

    # The remaining methods are called under the lock.

    def _close_queue(self, now: float) -> bool:
        """Close the queue. Return True if `queue.draining` was emitted.

        Only the first drain of a queue that was in use emits the event.
        """
        scheduler, previous = self.scheduler, self.close()
        scheduler.admission.close()
        scheduler.admission.has_deadline |= self._has_deadline
        if previous not in (QueueState.CLOSED, None) or not self.finish_queued:
            has_work = scheduler.dispatching or not scheduler.is_idle()
            scheduler.set_dispatching(self.finish_queued and has_work, now)
        jobs = scheduler.list_live_jobs()
        if previous in (QueueState.CLOSED, None) or (previous is QueueState.CREATED and not jobs):
            return False
        details: dict[str, object] = {
            "outstanding": len(jobs),
            "in_flight": len(scheduler.list_attempts()),
        }
        if jobs:
            details["tasks"] = format_counts(Counter([job.spec.path for job in jobs]))
        if self._has_deadline:
            details["timeout"] = round(max(self._get_remaining_seconds(), 0), 1)
        scheduler.event_emitter.emit_queue_event("queue.draining", details, now)
        return True

    def _enter_deadline_mode(self, now: float) -> None:
        self.scheduler.admission.has_deadline = True
        # Forward before anything else, because SIGKILL may arrive before the deadline.
        self.forwarder.forward_waiting_jobs(now)

    def _get_progress_marker(self, now: float) -> object:
        """Return None if progress is certain, otherwise a value that changes with progress."""
        if self._has_jobs_to_await():
            return None
        scheduler = self.scheduler
        backlogs = scheduler.callbacks.backlog, self.forwarder.calls.backlog
        return scheduler.preset_states.sum_terminal_counts().total(), scheduler.retried, backlogs

    def _is_done(self) -> bool:
        scheduler = self.scheduler
        callbacks = scheduler.callbacks
        pending_callback_count = callbacks.backlog - (self.caller_attempt in callbacks.running)
        if self._has_jobs_to_await() or pending_callback_count or not self._is_forwarding_done():
            return False
        if not self.finish_queued:
            return True
        # Keep waiting for jobs that only lack a slot, since a stuck attempt may still return.
        has_ready_jobs = not scheduler.is_stopped and not all(
            bucket.preset_state.paused for bucket in list_task_buckets(scheduler)
        )
        if self.monitor.has_timer and (has_ready_jobs or scheduler.external_jobs.ready_queue.size):
            return False
        return scheduler.blocked_jobs.count(JobState.UNCOMMITTED) <= self.caller_uncommitted_count

    def _is_forwarding_done(self) -> bool:
        return not (self.forwarder.calls.backlog or self.forwarder.calls.stuck)

    def _is_reporting_done(self) -> bool:
        return not self.scheduler.event_emitter.reports.backlog

    def _has_jobs_to_await(self) -> bool:
        scheduler = self.scheduler
        for attempt in scheduler.list_attempts():
            if attempt is not self.caller_attempt:
                return True
        if not self.monitor.has_timer:
            return False
        if self._awaited_job is None or not self._should_wait_for_job(self._awaited_job):
            delayed_jobs = scheduler.blocked_jobs.delayed
            self._awaited_job = next(filter(self._should_wait_for_job, delayed_jobs), None)
        return self._awaited_job is not None

    def _should_wait_for_job(self, job: JobRecord) -> bool:
        if job.state is not JobState.DELAYED or self.scheduler.is_paused(job):
            return False
        due = job.ready_at if job.attempt is None else job.attempt.retry_at
        if not self._has_deadline:
            is_retry = bool(job.attempts and not (job.denied_start_count or job.deferrals))
            is_releasable = job.spec.store == "always" or self.scheduler.can_release_to_store(job)
            return (is_retry and not is_releasable) or due <= self._delayed_job_cutoff
        return due - self.clock() <= self._get_remaining_seconds()
