"""Execution of async attempts on one event loop, which dequeues the jobs itself."""

import math
import threading
from collections.abc import Callable, Iterable
from functools import partial

from . import events
from .monitor import Monitor
from .ports import LOOP_BLOCKED_THRESHOLD, EventLoop, Runner
from .records import Attempt, Outcome
from .scheduler import Scheduler
from .status import has_too_many_stuck_coroutines

# Seconds that the driver spends starting attempts before it yields to the running ones.
_TIME_SLICE = 0.002


class LoopExecutor:
    """Starts an attempt only when the loop can run it, so none times out behind a blocking one."""

    def __init__(
        self, scheduler: Scheduler, monitor: Monitor, runner: Runner, clock: Callable[[], float]
    ) -> None:
        self.source = scheduler.async_tasks
        self.source.on_abandon = self._interrupt_attempt
        # Guarded by the lock:
        self._is_stopped = True
        self._driver: _Driver | None = None
        self._loops: dict[int, EventLoop] = {}  # Loops that may have attempts, by thread id.
        self._scheduler = scheduler
        self._monitor = monitor
        self._runner = runner
        self._clock = clock

    # Called under the lock

    def count_missing_threads(self) -> int:
        if self._is_stopped or not self.source.is_enabled:
            return 0
        if self._driver is None:
            return 1
        blocked_count = sum(loop.is_blocked for loop in self._loops.values())
        return int(
            self._driver.loop.is_blocked and blocked_count <= self._scheduler.limits.max_stuck
        )

    def _enable(self, _: None, now: float) -> bool:
        """Allow threads to start, and return True if a new loop is needed."""
        self._is_stopped = False
        return self.count_missing_threads() > 0

    def wake_worker(self) -> None:
        if (driver := self._driver) is None:
            return
        now = self._clock()
        is_probe_due = now >= driver.probed_at + LOOP_BLOCKED_THRESHOLD
        is_due = is_probe_due or not driver.wakeup_pending
        if is_due and self._can_start_attempt() and self.source.has_ready_work():
            if not driver.wakeup_pending:
                driver.wakeup_pending = True
                driver.loop.call_soon(driver.start_attempts)
            if is_probe_due:
                # Probe the loop, so that the next job does not wait for a blocking job's timeout.
                driver.probed_at = now
                self._probe_loop(driver.loop, now)

    def stop_threads(self) -> None:
        self._is_stopped, self._driver = True, None

    def _can_start_attempt(self) -> bool:
        """Return False if too many coroutines have ignored their cancellation."""
        return not self.source.stuck or not has_too_many_stuck_coroutines(self._scheduler)

    def _interrupt_attempt(self, attempt: Attempt, now: float) -> None:
        self._loops[attempt.thread].interrupt(attempt)
        self._probe_loop(self._loops[attempt.thread], now)

    def _probe_loop(self, loop: EventLoop, now: float) -> None:
        loop.send_probe()
        self._scheduler.effects.schedule_recheck(now + LOOP_BLOCKED_THRESHOLD * 1.1)

    def _attach_loop(self, loop: EventLoop, now: float) -> None:
        attempts = (*self.source.running, *self.source.stuck)
        if self._driver is not None:
            blocking_job = _describe_blocking_job(self._driver.loop, attempts)
            details = {
                "reason": f"{blocking_job} has blocked the event loop, so a new loop was started"
            }
            self._scheduler.event_emitter.emit_queue_event(events.DEGRADED, details, now)
        active_threads = {attempt.thread for attempt in attempts}
        self._loops = {key: old for key, old in self._loops.items() if key in active_threads}
        self._loops[loop.thread] = loop
        self._driver = _Driver(
            loop, partial(self._monitor.run_locked, self._finish_and_start_attempt), self._clock
        )
        self._scheduler.effects.needs_wakeup = True

    def _finish_and_start_attempt(self, driver: _Driver, now: float) -> Attempt | None:
        """Finish `driver.finished_attempts` and start the next attempt in one lock acquisition."""
        pool = self.source
        for attempt, outcome in driver.finished_attempts:
            pool.finish(attempt, outcome, now)
        if not driver.is_starting:
            self._scheduler.effects.needs_wakeup = True
            return None
        can_start = driver is self._driver and (not pool.stuck or self._can_start_attempt())
        if can_start and (started_attempt := pool.start_next(now, driver.loop.thread)):
            return started_attempt
        driver.wakeup_pending = False
        return None

    # Called outside the lock

    def start_threads(self) -> Iterable[threading.Thread]:
        if self._monitor.run_locked(self._enable, None):
            self._monitor.run_locked(self._attach_loop, self._runner.get_event_loop())
        return ()  # The loop's thread is shared between queues, so no queue joins it.


def _describe_blocking_job(loop: EventLoop, attempts: tuple[Attempt, ...]) -> str:
    for attempt in attempts:
        if attempt.thread == loop.thread and getattr(attempt.coroutine, "cr_running", False):
            return f"the job {attempt.job.id} of {attempt.job.spec.path}"
    # The blocker is an asyncio task that a job created, or the blocking job has just resumed.
    return "an async job"


class _Driver:
    """The part of `LoopExecutor` that runs on one event loop's thread."""

    def __init__(
        self,
        loop: EventLoop,
        finish_and_start_attempt: Callable[[_Driver], Attempt | None],
        clock: Callable[[], float],
    ) -> None:
        self.loop = loop
        self.wakeup_pending, self.probed_at = False, -math.inf  # Guarded by the lock.
        self.is_starting = False
        self.finished_attempts: list[tuple[Attempt, Outcome]] = []
        self._finish_and_start_attempt = finish_and_start_attempt
        self._clock = clock

    def start_attempts(self) -> None:
        self.is_starting, deadline = True, self._clock() + _TIME_SLICE
        while attempt := self._finish_and_start_attempt(self):
            # Clear outside the lock, because releasing outcomes can run user finalizers.
            self.finished_attempts.clear()
            self.loop.start(attempt, self._record_outcome)
            if self._clock() >= deadline:
                self.loop.call_soon(self.start_attempts)
                self._report_outcomes()
                return
        self.is_starting = False
        self.finished_attempts.clear()

    def _record_outcome(self, attempt: Attempt, outcome: Outcome) -> None:
        self.finished_attempts.append((attempt, outcome))
        if not self.is_starting:
            # Report the outcome immediately, because the next step of another job may block the
            # loop.
            self._report_outcomes()

    def _report_outcomes(self) -> None:
        self.is_starting = False
        if self.finished_attempts:
            self._finish_and_start_attempt(self)
            self.finished_attempts.clear()
