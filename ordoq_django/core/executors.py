"""Executors that run work on worker threads or on the calling thread.

Every executor repeats one pipeline: start work under the lock, run it outside the lock, and apply
its outcome under the lock.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, cast

from . import threads
from .errors import Terminated
from .monitor import Monitor, WakeupQueue
from .policy import IDLE_TIMEOUT
from .ports import Runner, WorkSource
from .records import Attempt, Failure, JobRecord, JobState, Outcome
from .scheduler import Scheduler

_SIGNALS = (KeyboardInterrupt, Terminated)


class _Worker:
    def __init__(self) -> None:
        self.wakeup_queue: WakeupQueue = queue.SimpleQueue()
        self.ident = threading.get_ident()
        self.work: Any = None
        self.outcome: Any = None
        self.is_surplus = self.has_idle_timeout_expired = self.is_idle = self.should_exit = False


class ThreadExecutor[W]:
    """Keeps one thread per slot of `source`, plus one per work item that is stuck or waiting."""

    def __init__(
        self,
        name: str,
        source: WorkSource[W],
        run: Callable[[W], Outcome],
        scheduler: Scheduler,
        monitor: Monitor,
        runner: Runner,
    ) -> None:
        self.source = source
        # One per idle thread. A thread removes its entry before it takes the lock.
        self.idle_workers: list[WakeupQueue] = []
        # Guarded by the lock:
        self._is_waking = False
        self._is_stopped = True
        self._thread_count = 0  # Includes threads that are about to start.
        self._name = name
        self._waits_for_apps = cast(object, source) is scheduler.tasks
        self._run = run
        self._scheduler = scheduler
        self._effects = scheduler.effects
        self._monitor = monitor
        self._runner = runner

    # Called under the lock

    def count_missing_threads(self) -> int:
        """Return the number of threads to start. A negative number is a surplus."""
        if self._is_stopped or not self.source.is_enabled:
            return -self._thread_count
        required_count = self.source.count_required_threads(self._scheduler.limits.max_stuck)
        return required_count - self._thread_count

    def wake_worker(self) -> None:
        # Wake one worker, which wakes the next if more jobs are ready. Waking one per job would
        # cause lock contention over work that a single thread finishes sooner.
        if self.idle_workers and not self._is_waking and self.source.has_ready_work():
            for wakeup_queue in self.idle_workers[-1:]:
                self._is_waking = True
                wakeup_queue.put(None)

    def stop_threads(self) -> None:
        self._is_stopped = True
        for wakeup_queue in self.idle_workers.copy():
            wakeup_queue.put(None)

    def _reserve_threads(self, _: None, now: float) -> int:
        self._is_stopped = False
        missing_count = max(self.count_missing_threads(), 0)
        self._thread_count += missing_count
        return missing_count

    def _cancel_reservation(self, thread_count: int, now: float) -> None:
        self._thread_count -= thread_count

    def _finish_and_start_work(self, worker: _Worker, now: float) -> W | None:
        """Finish `worker.work` and start the next work item in one lock acquisition."""
        source, effects = self.source, self._effects
        if (previous_work := worker.work) is not None:
            source.finish(previous_work, worker.outcome, now)
        else:
            self._is_waking, effects.needs_wakeup = False, True
        work = source.start_next(now, worker.ident)
        if work is not None:
            if not self._is_waking and self.idle_workers:
                effects.needs_wakeup = True
        # Join `idle_workers` only when no references remain to be released. Releasing them can run
        # a slow `__del__`, during which this thread could not respond to a wakeup.
        elif previous_work is None and effects.deferred_references is None:
            worker.is_surplus = self.count_missing_threads() < 0
            may_exit = worker.has_idle_timeout_expired or self._is_stopped
            worker.should_exit = worker.is_surplus and may_exit
            if worker.should_exit:
                self._thread_count -= 1
            else:
                self.idle_workers.append(worker.wakeup_queue)
                worker.is_idle = True
        return work

    # Called outside the lock

    def start_threads(self) -> Iterator[threading.Thread]:
        missing_count = self._monitor.run_locked(self._reserve_threads, None)
        try:
            while missing_count:
                thread = threads.start_thread(self._name, self._run_worker)
                missing_count -= 1
                yield thread
        finally:
            if missing_count:
                self._monitor.run_locked(self._cancel_reservation, missing_count)

    def _run_worker(self) -> None:
        worker, run = _Worker(), self._run
        run_locked, finish_and_start_work = self._monitor.run_locked, self._finish_and_start_work
        if self._waits_for_apps:
            self._runner.wait_until_ready()
        with self._runner.enter_thread_scope():
            while True:
                worker.work = work = run_locked(finish_and_start_work, worker)
                # Release the outcome outside the lock, because that can run user finalizers.
                worker.outcome = None
                if work is not None:
                    worker.outcome = run(work)
                elif worker.should_exit:
                    return
                elif worker.is_idle:
                    self._wait_for_wakeup(worker)

    def _wait_for_wakeup(self, worker: _Worker) -> None:
        needs_connection_reset = self._runner.needs_connection_reset()
        needs_timeout = worker.is_surplus or (
            needs_connection_reset and not worker.has_idle_timeout_expired
        )
        try:
            worker.wakeup_queue.get(timeout=IDLE_TIMEOUT if needs_timeout else None)
            worker.has_idle_timeout_expired = False
        except queue.Empty:
            worker.has_idle_timeout_expired = True
        self.idle_workers.remove(worker.wakeup_queue)
        worker.is_idle = False
        if worker.has_idle_timeout_expired and needs_connection_reset:
            self._runner.reset_connections()


class InlineExecutor:
    """Runs work on the calling thread, for a queue without worker threads."""

    def __init__(self, scheduler: Scheduler, monitor: Monitor, runner: Runner) -> None:
        self._scheduler = scheduler
        self._monitor = monitor
        self._runner = runner

    def run_next[W](self, source: WorkSource[W]) -> W | None:
        """Run the next work item of `source`, if one can start, and return it."""
        # `has_ready_work()` would reorder a heap without the lock.
        return self._run_work(source, source.start_next) if source.backlog else None

    def run_now(self, job: JobRecord) -> Attempt | None:
        """Run one attempt of `job`, even without a free slot, unless it is blocked or paused."""
        scheduler, pool = self._scheduler, self._scheduler.get_pool(job)

        def start_attempt(now: float, thread: int) -> Attempt | None:
            is_blocked = job.is_being_forwarded or scheduler.is_paused(job)
            can_start = job.state is JobState.QUEUED and not is_blocked
            return pool.start_next(now, thread, job) if can_start else None

        return self._run_work(pool, start_attempt)

    def _run_work[W](
        self, source: WorkSource[W], start: Callable[[float, int], W | None]
    ) -> W | None:
        thread = threading.get_ident()
        # A return value could be lost if a signal arrives before it is assigned.
        started: list[W] = []

        def start_work(now: float) -> None:
            started.extend(filter(None, [start(now, thread)]))

        def finish_work(outcome: Outcome, is_signal: bool, now: float) -> None:
            for work in started:
                if work in source.running or work in source.stuck:
                    source.finish(work, outcome, now)
                if is_signal and isinstance(work, Attempt) and not work.job.spec.is_callback:
                    self._scheduler.cancel(work.job, "the process was interrupted", now)

        try:
            self._monitor.apply_change(start_work)
            if not started:
                return None
            outcome = self._runner.run_inline(started[0])
            # Ctrl-C and SIGTERM are meant for the calling thread's code, not for the job.
            if isinstance(outcome, Failure) and isinstance(outcome.error, _SIGNALS):
                raise outcome.error
            self._monitor.apply_change(partial(finish_work, outcome, False))
        except _SIGNALS as signal:
            with suppress(*_SIGNALS):
                self._monitor.apply_change(partial(finish_work, Failure(signal, None), True))
            raise
        return started[0]
