"""Queues without threads, which run jobs on the calling thread."""

import math
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from .current import get_remaining_seconds
from .errors import InvalidJob
from .job import Job, get_handle
from .monitor import WakeupQueue
from .policy import Limits
from .ports import EventDispatcher, Runner, SignalGuard
from .queue import Queue, is_in_event_loop
from .records import Attempt, JobRecord, JobState

# Maximum depth of jobs run inside jobs. Deeper jobs run after the outermost job returns.
MAX_NESTING = 16


class InlineQueue(Queue):
    """Base class of the eager-mode queue and the test queues."""

    def stop_threads(self) -> list[threading.Thread]:
        return []

    def wait_idle(self, timeout: float | None) -> bool:
        idle = super().wait_idle(0)
        return idle or (bool(self._scheduler.tasks.running) and super().wait_idle(timeout))

    def _prepare_to_wait(self, job: JobRecord) -> None:
        super()._prepare_to_wait(job)
        if job.state in (JobState.QUEUED, JobState.DELAYED, JobState.LOCKED):
            raise InvalidJob(
                f"Job {job.id} is {job.state}, and no thread will run it while you wait. In a "
                "test, run it first with the run() or run_all() of hold_jobs()."
            )


class _NestingState(threading.local):
    depth = 0


class EagerQueue(InlineQueue):
    """Runs each job as soon as it is runnable, and its retries without backoff."""

    def __init__(
        self, limits: Limits, runner: Runner, dispatcher: EventDispatcher, signal_guard: SignalGuard
    ) -> None:
        super().__init__(limits, runner, dispatcher, signal_guard)
        self._nesting = _NestingState()
        self._has_deferred_jobs = False

    def should_propagate_error(self, error: BaseException) -> bool:
        return False

    def dispatch(self, job: JobRecord | None = None) -> None:
        nesting = self._nesting
        is_busy = nesting.depth >= MAX_NESTING or self._monitor.is_held_by_current_thread
        if is_busy or is_in_event_loop() or not self._runner.is_ready():
            self._has_deferred_jobs = True
            return
        nesting.depth += 1
        try:
            if job is not None:
                self._run_to_completion(job)
                # A job that waits for a duplicate to finish has to be run later.
                self._has_deferred_jobs |= job.needs_unique_key and not job.is_terminal
            if job is None or (self._has_deferred_jobs and nesting.depth == 1):
                self._has_deferred_jobs = False
                while job := self._monitor.run_command(self._get_next_job):
                    self._run_to_completion(job)
        finally:
            nesting.depth -= 1

    def run_deferred_jobs(self) -> None:
        if self._has_deferred_jobs:
            self.dispatch()

    def _get_next_job(self, now: float) -> JobRecord | None:
        scheduler = self._scheduler
        return None if scheduler.is_stopped else scheduler.tasks.ready_queue.peek()

    def _run_to_completion(self, job: JobRecord) -> None:
        def skip_backoff(now: float) -> None:
            if job.state is JobState.DELAYED:
                self._scheduler.reschedule_earlier(job, now, now)

        with self._guard_transactions():
            while not job.is_terminal and self._inline_executor.run_now(job):
                self._monitor.run_command(skip_backoff)
                if job.state is JobState.FAILED and self.should_propagate_error(job.result_value):
                    raise job.result_value

    def _guard_transactions(self) -> AbstractContextManager[object]:
        return self._runner.guard_transactions()

    def _block_thread(
        self, wakeup_queue: WakeupQueue, timeout: float | None, attempt: Attempt | None
    ) -> None:
        if attempt is not None:
            # No timer thread enforces the attempt's deadline, so limit the wait to it.
            remaining_seconds = get_remaining_seconds(attempt) + 0.001
            timeout = remaining_seconds if timeout is None else min(timeout, remaining_seconds)
        super()._block_thread(wakeup_queue, timeout, attempt)


class TestingQueue(EagerQueue):
    def should_propagate_error(self, error: BaseException) -> bool:
        """Return True for a failed assertion or `pytest.fail()`, which must fail the test."""
        return isinstance(error, AssertionError) or type(error).__name__ == "Failed"

    def _guard_transactions(self) -> AbstractContextManager[object]:
        # A test may deliberately fail a job inside the `TestCase` transaction.
        return nullcontext()


class HeldJob(NamedTuple):
    job: Job[Any]
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ManualQueue(InlineQueue):
    """Runs jobs only on request, with a clock that only `advance_to()` moves."""

    def __init__(
        self, limits: Limits, runner: Runner, dispatcher: EventDispatcher, signal_guard: SignalGuard
    ) -> None:
        self._now = 0.0
        super().__init__(limits, runner, dispatcher, signal_guard, lambda: self._now)

    def dispatch(self, job: JobRecord | None = None) -> None:
        pass

    def list_held_jobs(self) -> Sequence[HeldJob]:
        def collect_jobs(now: float) -> list[HeldJob]:
            jobs = self._scheduler.list_live_jobs()
            return [HeldJob(get_handle(job), job.spec.path, job.args, job.kwargs) for job in jobs]

        return self._monitor.run_command(collect_jobs)

    def get_next_due_time(self) -> float:
        return self._monitor.run_command(lambda now: self._scheduler.get_next_due_time())

    def advance_to(self, timestamp: float) -> None:
        self._now = max(self._now, timestamp)
        self._monitor.run_command(self._scheduler.advance_time)

    def run_next(self) -> Job[Any] | None:
        """Run one attempt of the next job, and return that job."""
        attempt = self._inline_executor.run_next(self._scheduler.tasks)
        self._run_pending_calls()
        return None if attempt is None else get_handle(attempt.job)

    def _prepare_to_wait(self, job: JobRecord) -> None:
        # When one job waits for another, run jobs here as a second worker thread would.
        while self._scheduler.tasks.running and not job.is_terminal:
            if not (self._inline_executor.run_now(job) or self.run_next()):
                break
        super()._prepare_to_wait(job)

    def _block_thread(
        self, wakeup_queue: WakeupQueue, timeout: float | None, attempt: Attempt | None
    ) -> None:
        if attempt is None:
            super()._block_thread(wakeup_queue, timeout, attempt)
        else:
            wake_at = math.inf if timeout is None else self._now + timeout
            self.advance_to(min(wake_at, attempt.deadline))
