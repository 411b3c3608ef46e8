"""The thread-safe interface to the scheduler, shared by threaded and inline queues."""

import asyncio
import math
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from . import history, shutdown_policy, status
from .current import current_attempt
from .drain import Drain
from .errors import InvalidJob, JobNotFound, OrdoqError, Overloaded
from .event_emitter import REPORT_TIMEOUT
from .executors import InlineExecutor
from .forwarder import Forwarder
from .ids import Ids
from .job import DuplicateName, JobSnapshot
from .monitor import Monitor, RollbackReference, WakeupQueue
from .policy import Limits
from .ports import EventDispatcher, JobStore, Runner, SignalGuard, WorkSource
from .records import (
    Attempt,
    JobRecord,
    Progress,
    StartDenied,
    remove_item,
)
from .scheduler import Scheduler
from .status import QueueState
from .store_adapter import SchedulerStoreAdapter
from .waiting import Waiting

_CANCEL_REASON = "cancelled on request"
# Jobs between GIL yields. Their objects stay below the garbage collector's threshold.
_YIELD_INTERVAL = 900


def is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Queue(ABC):
    # True if a new job requires a `dispatch()` call. Read it after `submit_job()`.
    needs_dispatch = True

    def __init__(
        self,
        limits: Limits,
        runner: Runner,
        dispatcher: EventDispatcher,
        signal_guard: SignalGuard,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.state = QueueState.CREATED
        self.is_discarded = False  # True once the test that owned the queue has finished.
        self.ids = Ids()
        self.store: JobStore | None = None
        self.clock = clock
        self._runner = runner
        self._dispatcher = dispatcher
        self._signal_guard = signal_guard
        self._scheduler = Scheduler(
            limits, clock, dispatcher.dispatch_event, self._is_follow_up, runner.capture_stack
        )
        self._forwarder = Forwarder(self._scheduler)
        self._reports = self._scheduler.event_emitter.reports
        self._monitor = Monitor(self._scheduler, clock, signal_guard, self._run_pending_calls)
        self._waiting = Waiting(
            self._scheduler, self._monitor, self._get_current_attempt, self._block_thread
        )
        self._inline_executor = InlineExecutor(self._scheduler, self._monitor, runner)
        self._admission = self._scheduler.admission
        self.outbound: Mapping[int, JobRecord] = self._admission.outbound
        self._rejections: Counter[str] = Counter()  # Keyed by error code.
        self._thread_start_error: str | None = None

    # Methods that differ between threaded and inline queues

    @abstractmethod
    def dispatch(self, job: JobRecord | None = None) -> None:
        """Notify the queue that `job`, or any job if None, may have become runnable."""

    @abstractmethod
    def stop_threads(self) -> list[threading.Thread]:
        """If the queue is idle or finished, tell its threads to exit and return them."""

    def run_deferred_jobs(self) -> None:  # noqa: B027
        """Run the jobs that could not be run at the time they were enqueued."""

    def _block_thread(
        self, wakeup_queue: WakeupQueue, timeout: float | None, attempt: Attempt | None
    ) -> None:
        with (
            suppress(queue.Empty),
            nullcontext() if attempt is None else self._runner.mark_waiting(),
        ):
            wakeup_queue.get(timeout=timeout and min(timeout, threading.TIMEOUT_MAX))

    def _run_pending_calls(self) -> None:
        """Run reports, forwards and callbacks on the calling thread, for lack of other threads."""
        reports = self._reports
        run_next: Callable[[WorkSource[Any]], object] = self._inline_executor.run_next
        while (
            # Defer signals during a report, which would otherwise be lost.
            (reports.has_ready_work() and self._signal_guard(partial(run_next, reports)))
            or run_next(self._forwarder.calls)
            or run_next(self._scheduler.callbacks)
        ):
            pass

    def _get_current_attempt(self) -> Attempt | None:
        attempt = current_attempt.get()
        return attempt if attempt is not None and attempt.job.queue is self else None

    def _is_follow_up(self) -> bool:
        """Return True if the caller runs inside an active job or callback of this queue."""
        attempt = self._get_current_attempt()
        return attempt is not None and attempt in self._scheduler.get_pool(attempt.job).running

    # Admission

    def submit_job(self, job: JobRecord, wait: float) -> None:
        """Admit `job` or raise, without taking the lock."""
        monitor, admission = self._monitor, self._admission
        try:
            job.sequence_number = job.queue_sequence = number = next(admission.sequence_numbers)
            admission.waiting[number] = job
            if (
                len(admission.waiting) > admission.fast_admission_limit
                or job.name
                or job.spec.has_admission_rules
            ):
                self._check_admission(job, wait)
            monitor.command_queue.append(job)
            if not monitor.wakeup_pending:
                monitor.request_wakeup()
            elif not number % _YIELD_INTERVAL:
                self._yield_to_workers()
        except BaseException:  # A rejection, or a signal between any two of the steps above.
            monitor.post_command(self._scheduler.withdraw_job, job)
            # A signal may have left `wakeup_pending` set with no thread woken.
            monitor.request_wakeup()
            raise

    def _yield_to_workers(self) -> None:
        """Release the GIL so that workers can start.

        An enqueuer holds the GIL for 5 ms, long enough for thousands of jobs. They would all wait,
        and survive long enough for the garbage collector to traverse them repeatedly.
        """
        is_backlogged = len(self._monitor.command_queue) >= _YIELD_INTERVAL // 2
        if is_backlogged and not self._scheduler.count_running():
            time.sleep(0)

    def _check_admission(self, job: JobRecord, wait: float) -> None:
        admission = self._admission
        try:
            return admission.check_job(job)
        except (Overloaded, DuplicateName) as rejection:
            # A rollback that frees capacity or the name may still be in `command_queue`.
            holder = admission.names.get(job.name or "")
            if isinstance(rejection, DuplicateName) and holder and not holder.pending_commits:
                raise
        self.flush_commands()
        deadline = time.monotonic() + wait
        while True:
            try:
                job.ready_at = max(job.ready_at, self.clock())
                admission.waiting[job.sequence_number] = job
                return admission.check_job(job)
            except Overloaded as overloaded:
                remaining_seconds = deadline - time.monotonic()
                if advice := self._explain_rejection(job, wait, remaining_seconds):
                    raise Overloaded(f"{overloaded} {advice}") from None
            self.dispatch()
            self._waiting.wait_until(
                partial(self._has_capacity, job, self._get_current_attempt(), self._is_follow_up()),
                remaining_seconds,
                donates_slot=True,
            )

    def _explain_rejection(
        self, job: JobRecord, wait: float, remaining_seconds: float
    ) -> str | None:
        max_queued = self._scheduler.limits.max_queued
        # Test this first, because listing a transaction's jobs takes time linear in their number.
        is_full = len(self._admission.waiting) >= max_queued
        if is_full and len({*self._runner.list_uncommitted_jobs()} - {job}) >= max_queued:
            return (
                "All of them wait for your own transaction, so no capacity can be freed. Commit in "
                "smaller batches, or raise ORDOQ_MAX_QUEUED."
            )
        if not wait:
            return "Wait for capacity with using(wait=seconds), or raise ORDOQ_MAX_QUEUED."
        if is_in_event_loop():  # Blocking the event loop would stall every request.
            return "In async code only aenqueue() can wait for capacity. Use it instead."
        if remaining_seconds <= 0:
            return (
                f"No capacity became available within {wait:g}s. Enqueue more slowly, or raise "
                "ORDOQ_MAX_QUEUED."
            )
        return None

    def _has_capacity(self, job: JobRecord, attempt: Attempt | None, is_follow_up: bool) -> bool:
        scheduler = self._scheduler
        return scheduler.admission.should_retry_admission(job.spec, is_follow_up) and (
            attempt is None or scheduler.get_pool(attempt.job).can_resume_attempt(attempt)
        )

    def count_rejection(self, code: str) -> None:
        self._monitor.post_command(lambda now: self._rejections.update([code]))

    def hold_until_commit(self, job: JobRecord, referent: object) -> object:
        """Add a hold to `job`, before `submit_job()`, and return the hold.

        If `referent` is freed before the hold is released, the job is rolled back.
        """
        hold = self._monitor.create_rollback_reference(job, referent)
        job.pending_commits += (hold,)
        return hold

    def release_hold(self, job: JobRecord, hold: object) -> None:
        self._monitor.post_command(self._scheduler.release_hold, job, hold)
        if isinstance(hold, RollbackReference):
            hold.wakeup_queue = None  # Freeing the referent no longer needs to wake the timer.
        if self.needs_dispatch or job.spec.has_admission_rules:
            self.dispatch(job)

    def roll_back_job(self, job: JobRecord, hold: object) -> None:
        self._monitor.post_command(self._scheduler.roll_back_job, job, hold)

    def flush_commands(self) -> None:
        """Block until all previously posted commands have run."""
        self._monitor.run_command(lambda now: None)

    def run_external_job(self, job: JobRecord) -> None:
        """Run one attempt of another backend's job, and wait for the job and its callback."""
        # An immediate backend calls this during a forward, and a retry needs another forward.
        set_waiting = partial(self._forwarder.calls.set_waiting, threading.get_ident())
        self._monitor.run_command(set_waiting, True)
        try:
            self.submit_job(job, 0.0)
            self.dispatch(job)
            if not self._monitor.has_timer:
                self._inline_executor.run_now(job)
            self._waiting.wait_until_terminal(job, None)
            if callback := job.callback:
                self._waiting.wait_until_terminal(callback, None)
        finally:
            self._monitor.post_command(set_waiting, False)

    def attach_store(self, store: JobStore) -> SchedulerStoreAdapter:
        """Attach `store` to the queue. Call this before the first job is submitted."""
        self.store = store
        return SchedulerStoreAdapter(self, self._scheduler, self._monitor, self._dispatcher, store)

    def emit_queue_event(self, name: str, **details: object) -> None:
        self._monitor.post_command(self._scheduler.event_emitter.emit_queue_event, name, details)

    # Called by a running attempt

    def touch_attempt(
        self, attempt: Attempt, timeout: float | None, progress: Progress | None
    ) -> None:
        self._monitor.run_command(self._scheduler.touch_attempt, attempt, timeout, progress)

    def expire_attempts(self) -> None:
        self._monitor.run_command(self._scheduler.expire_attempts)

    def request_start(self, attempt: Attempt) -> StartDenied | None:
        if self.store is None:
            return None
        return self.run_with_timeout_suspended(
            attempt, partial(self.store.request_start, attempt.job)
        )

    def suspend_timeout(self, attempt: Attempt, max_seconds: float | None = None) -> float:
        """Extend the deadline by `max_seconds`. Return the argument for `resume_timeout()`."""
        seconds = max_seconds or self._scheduler.limits.max_timeout
        self._monitor.post_command(self._scheduler.move_deadline, attempt, seconds)
        return self.clock() + seconds

    def resume_timeout(self, attempt: Attempt, suspended_until: float) -> None:
        unused_seconds = max(suspended_until - self.clock(), 0)
        self._monitor.apply_change(partial(self._scheduler.move_deadline, attempt, -unused_seconds))

    def run_with_timeout_suspended[T](self, attempt: Attempt, func: Callable[[], T]) -> T:
        """Call `func` and extend `attempt.deadline` by its duration, at most `REPORT_TIMEOUT`."""
        suspended_until = self.suspend_timeout(attempt, REPORT_TIMEOUT)
        try:
            return func()
        finally:
            self.resume_timeout(attempt, suspended_until)

    def sleep(self, seconds: float | None) -> None:
        self._waiting.wait_until(None, seconds)

    @contextmanager
    def watch_interruption(
        self, attempt: Attempt, callback: Callable[[], object]
    ) -> Iterator[None]:
        def add_callback(now: float) -> None:
            attempt.on_interrupt += (callback,)
            if attempt.interruption is not None and not attempt.interrupt_delivered:
                callback()

        def remove_callback(now: float) -> None:
            attempt.on_interrupt = remove_item(attempt.on_interrupt, callback)

        self._monitor.apply_change(add_callback)
        try:
            yield
        finally:
            self._monitor.apply_change(remove_callback)

    def emit_event(self, name: str, attempt: Attempt, details: Mapping[str, object]) -> None:
        """Emit a job event that originates in the runner."""
        emit_job_event = partial(
            self._scheduler.event_emitter.emit_job_event, details=details, is_observed=False
        )
        self._monitor.run_command(lambda now: emit_job_event(name, attempt.job, now, attempt))

    # Waiting

    def wait_for_job(self, job: JobRecord, timeout: float | None) -> bool:
        if not job.is_terminal:
            self._prepare_to_wait(job)
            self._waiting.wait_until_terminal(job, timeout)
        return job.is_terminal

    async def await_terminal(self, job: JobRecord) -> None:
        if not job.is_terminal:
            await self._runner.call_in_sync_thread(lambda: self._prepare_to_wait(job))
            await self._waiting.await_terminal(job)

    def _prepare_to_wait(self, job: JobRecord) -> None:
        attempt = current_attempt.get()
        if attempt is not None and attempt.job is job:
            raise InvalidJob("A job cannot wait for its own result.")
        self._raise_if_wait_deadlocks([job] if job in self._runner.list_uncommitted_jobs() else [])
        self.dispatch(job)

    def _raise_if_wait_deadlocks(self, uncommitted_jobs: Sequence[JobRecord]) -> None:
        if not self._runner.is_ready():
            raise InvalidJob(
                "No job runs before every app is ready, so waiting for one during start-up would "
                "deadlock. Enqueue it without waiting, or call the function directly."
            )
        if uncommitted_jobs:
            raise InvalidJob(
                f"Job {uncommitted_jobs[0].id} cannot start before this transaction commits, so "
                "waiting for it here would deadlock. Wait after the atomic() block, or enqueue it "
                "with on_commit=False."
            )

    def wait_idle(self, timeout: float | None) -> bool:
        if self._is_follow_up():
            raise InvalidJob("wait_idle() in a job or a callback would wait for itself.")
        self._raise_if_wait_deadlocks(self._runner.list_uncommitted_jobs())
        self.dispatch()
        return self._waiting.wait_until(self._scheduler.is_idle, timeout)

    def wait_until_idle(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for pending reports. Return True if the queue is idle."""
        reports = self._reports
        if reports.backlog and not (reports.stuck or any(self.get_gauges())):
            self._waiting.wait_until(
                lambda: not reports.backlog, timeout, wakeup_queue=queue.SimpleQueue()
            )
        return self.is_idle

    def wait_for_stuck_attempts(self, timeout: float) -> bool:
        """Wait for interrupted attempts to clean up. Return True if all of them returned."""
        return self._waiting.wait_until(lambda: not status.count_stuck(self._scheduler), timeout)

    def run_backlog(self) -> bool:
        """Wait while jobs are running or can start. Return False if a thread remains stuck."""
        pools = self._scheduler.task_pools

        def is_backlog_done() -> bool:
            return not any(pool.running or pool.find_next_job() for pool in pools)

        while (
            not self._waiting.wait_until(is_backlog_done, 1.0) and self._scheduler.count_running()
        ):
            pass
        return self.wait_for_stuck_attempts(0)

    # Lifecycle

    def start(self) -> bool:
        """Start the queue. Return False if it was already started."""

        def mark_running(now: float) -> bool:
            if self.state is not QueueState.CREATED:
                return False
            self.state = QueueState.RUNNING
            self._scheduler.set_dispatching(True, now)
            return True

        if self.state is not QueueState.CREATED or not self._monitor.run_command(mark_running):
            return False
        self._emit_started_event()
        self.dispatch()
        return True

    def _emit_started_event(self) -> None:  # noqa: B027
        pass

    def reconfigure(self, limits: Limits) -> None:
        self._monitor.run_command(self._scheduler.reconfigure, limits)
        self.dispatch()

    def drain(
        self,
        timeout: float | None,
        *,
        finish_queued: bool = True,
        persisted_start_window: float = math.inf,
    ) -> Drain:
        """Create a `Drain`, whose `run()` closes the queue."""
        return Drain(
            self._scheduler,
            self._monitor,
            self._dispatcher,
            forwarder=self._forwarder,
            waiting=self._waiting,
            close=self._mark_closed,
            dispatch=self.dispatch,
            stop_threads=self.stop_threads,
            store=None if self.is_discarded else self.store,
            timeout=timeout,
            persisted_start_window=persisted_start_window,
            finish_queued=finish_queued,
            caller_attempt=self._get_current_attempt(),
            caller_uncommitted_count=len(self._runner.list_uncommitted_jobs()),
            clock=self.clock,
        )

    def _mark_closed(self) -> QueueState | None:
        """Close the queue, under the lock. Return its previous state, or None if discarded."""
        previous, self.state = self.state, QueueState.CLOSED
        return None if self.is_discarded else previous

    def discard(self, timeout: float) -> None:
        """Shut the queue down without running or forwarding any more jobs."""
        self.is_discarded = True
        self._monitor.run_command(
            shutdown_policy.cancel_all_jobs, self._scheduler, "its test has finished"
        )
        if self._monitor.has_timer:
            self.wait_for_stuck_attempts(timeout)
        self.drain(timeout, finish_queued=False).run()
        if self.store is not None:
            self.store.flush(timeout / 4)

    def reset_after_fork(self) -> None:
        """Reset the queue in a forked child, where its threads do not exist."""
        self._monitor.reset_after_fork()

    # Control

    def _run_control_command[T](self, operation: str, action: Callable[[float], T]) -> T:
        try:
            result = self._monitor.run_command(action)
        except OrdoqError as error:
            self._dispatcher.dispatch_control_event(operation, error.code)
            raise
        self._dispatcher.dispatch_control_event(operation, "ok")
        self.dispatch()
        return result

    def cancel(self, target: JobRecord | str) -> bool:
        def cancel_job(now: float) -> bool:
            job = target if isinstance(target, JobRecord) else self._find_job(target)
            for duplicate in job.blocked_duplicates if job and job.name == target else ():
                self._scheduler.cancel(duplicate, _CANCEL_REASON, now)
            return job is not None and self._scheduler.cancel(job, _CANCEL_REASON, now)

        if self._run_control_command("cancel", cancel_job):
            return True
        if isinstance(target, JobRecord) and target.is_released_to_store and self.store:
            return self.store.cancel(target.id)
        return False

    def _find_job(self, id_or_name: str) -> JobRecord | None:
        """Return the active job, or None if `id_or_name` is the id of a finished job."""
        if persisted_job := self.store and self.store.find(id_or_name):
            return persisted_job
        sequence_number = self.ids.parse_sequence_number(id_or_name)
        if sequence_number is None:
            return self._get_job_by_name(id_or_name)
        return self._scheduler.find_job(sequence_number)

    def _get_job_by_name(self, name: str) -> JobRecord:
        job = self._admission.names.get(name)
        if job is None or job.state is None:  # `state` is None until the job has been scheduled.
            raise JobNotFound(f"This process has no active job with id or name {name[:200]!r}.")
        return job

    def set_lock(self, name: str, locked: bool) -> None:
        self._run_control_command(
            "lock" if locked else "unlock",
            lambda now: self._scheduler.set_lock(self._get_job_by_name(name), locked, now),
        )

    def set_paused(self, preset: str | None, paused: bool) -> None:
        operation = "pause" if paused else "resume"
        self._run_control_command(operation, partial(self._scheduler.set_paused, preset, paused))

    def set_gate(self, source: str, reason: str | None) -> None:
        """Close the gate for `source`, or withdraw that source's closure if `reason` is None."""
        operation = "open_gate" if reason is None else "close_gate"
        self._run_control_command(operation, partial(self._scheduler.set_gate, source, reason))

    # Inspection. Properties and methods that return a single value take no lock.

    @property
    def can_admit_without_checks(self) -> bool:
        has_capacity = len(self._admission.waiting) < self._admission.fast_admission_limit
        return has_capacity and not self.needs_dispatch

    @property
    def is_paused(self) -> bool:
        return self._scheduler.paused

    @property
    def is_finished(self) -> bool:
        return self._admission.finished

    @property
    def is_idle(self) -> bool:
        return self._scheduler.is_idle()

    @property
    def has_stuck_reports(self) -> bool:
        return bool(self._reports.stuck or self._reports.running)

    @property
    def has_received_jobs(self) -> bool:
        scheduler = self._scheduler
        return bool(scheduler.admission.waiting or scheduler.count_running() or scheduler.history)

    def get_gauges(self) -> tuple[int, int]:
        """Return the numbers of waiting and running jobs."""
        return len(self._admission.waiting), self._scheduler.count_running()

    def get_gate_reason(self, source: str) -> str | None:
        return self._admission.gate.get(source)

    def has_name(self, name: str) -> bool:
        return name in self._admission.names

    def list_live_jobs(self) -> list[JobRecord]:
        return self._monitor.run_command(lambda now: self._scheduler.list_live_jobs())

    def get_stats(self) -> status.Stats:
        return self._monitor.run_command(self._build_stats)

    def _build_stats(self, now: float) -> status.Stats:
        rejected = self._rejections.total()
        stats = status.build_stats(self._scheduler, self.state, rejected, self._thread_start_error)
        return replace(stats, unreported=stats.unreported + self._dispatcher.dropped_call_count)

    def get_status(self) -> status.Status:
        def build_status(now: float) -> status.Status:
            stats, rejections = self._build_stats(now), dict(self._rejections)
            return status.build_status(
                self._scheduler, stats, rejections, self._thread_start_error, now
            )

        return self._monitor.run_command(build_status)

    def lookup(self, job_id: str) -> JobSnapshot:
        def build_snapshot(sequence_number: int, now: float) -> Any:
            if (job := self._scheduler.find_job(sequence_number)) and job.state is not None:
                error = None if job.error is None else type(job.error).__name__
                return JobSnapshot(job_id, job.state, job.attempts, job.progress, error)
            entry = history.find_entry(self._scheduler.history, sequence_number)
            return entry and JobSnapshot(
                job_id, entry.state, entry.attempts, entry.progress, entry.error
            )

        # A persisted job's id may not contain its local sequence number.
        persisted_job = self.store and self.store.find(job_id)
        sequence_number = getattr(
            persisted_job, "sequence_number", None
        ) or self.ids.parse_sequence_number(job_id)
        snapshot: JobSnapshot | None = (
            self._monitor.run_command(build_snapshot, sequence_number) if sequence_number else None
        )
        if snapshot is None:
            raise JobNotFound(
                f"Job {job_id[:80]!r} is neither active nor among its process's last "
                f"{history.MAX_LENGTH} finished jobs."
            )
        return snapshot
