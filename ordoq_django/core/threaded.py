"""The queue that runs jobs on worker threads, with one timer thread for all deadlines."""

import queue
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from . import events, threads
from .coroutines import LoopExecutor
from .executors import ThreadExecutor
from .policy import Limits
from .ports import EventDispatcher, Executor, Runner, SignalGuard
from .queue import Queue, is_in_event_loop
from .records import TASK, JobRecord

_THREAD_START_RETRY_DELAY = 1.0
# Maximum seconds that `enqueue()` waits for its job to be forwarded.
FORWARD_WAIT_TIMEOUT = 1.0


class ThreadedQueue(Queue):
    def __init__(
        self, limits: Limits, runner: Runner, dispatcher: EventDispatcher, signal_guard: SignalGuard
    ) -> None:
        super().__init__(limits, runner, dispatcher, signal_guard)
        scheduler, monitor = self._scheduler, self._monitor
        create_executor = partial(
            ThreadExecutor[Any], scheduler=scheduler, monitor=monitor, runner=runner
        )
        task_executor = create_executor("ordoq-worker", scheduler.tasks, runner.run)
        monitor.idle_workers = task_executor.idle_workers
        # Start the report thread first, so that a failure to start the others can be reported.
        self._executors: list[Executor] = [
            create_executor("ordoq-reports", self._reports, runner.run_call),
            create_executor("ordoq-hand-offs", self._forwarder.calls, runner.run_call),
            create_executor("ordoq-callbacks", scheduler.callbacks, runner.run),
            create_executor("ordoq-guest", scheduler.external_jobs, runner.run),
            LoopExecutor(scheduler, monitor, runner, self.clock),
            task_executor,
        ]
        monitor.executors = self._executors
        # Lock order: acquire this lock before the queue's lock, never after.
        self._thread_lock = threading.RLock()
        # Guarded by `_thread_lock`:
        self._is_starting_threads = False
        self._threads: list[threading.Thread] = []
        self._timer: threading.Thread | None = None

    def _emit_started_event(self) -> None:
        workers = self._scheduler.limits.workers
        self._dispatcher.dispatch_queue_event("queue.started", workers=workers)

    # Starting and stopping threads

    def dispatch(self, job: JobRecord | None = None) -> None:
        if self.needs_dispatch:
            self._signal_guard(self._start_missing_threads)
        if job is not None and job.spec.forwarding_target is not None and job.spec.kind == TASK:
            self._wait_for_forward(job)

    def _wait_for_forward(self, job: JobRecord) -> None:
        """Wait up to `FORWARD_WAIT_TIMEOUT`, so that `enqueue()` returns with `job` forwarded."""
        if job.sequence_number not in self.outbound or self._monitor.is_held_by_current_thread:
            return
        # On SQLite, a database backend's insert would block on the caller's own transaction.
        if self._forwarder.calls.stuck or is_in_event_loop() or self._runner.is_in_transaction():
            return

        def wait_for_result() -> None:
            self._waiting.wait_until(
                lambda: not job.is_being_forwarded,
                FORWARD_WAIT_TIMEOUT,
                job=job,
            )

        attempt = self._get_current_attempt()
        if attempt is None:
            wait_for_result()
        else:
            self.run_with_timeout_suspended(attempt, wait_for_result)

    def _start_missing_threads(self) -> None:
        """Start the threads that are missing. The caller must defer signals."""
        scheduler = self._scheduler
        if self.is_finished and self._timer is None:
            return
        if not (scheduler.dispatching or scheduler.external_jobs.is_enabled or self._timer):
            return
        if self._monitor.is_held_by_current_thread:
            # A finalizer or a signal handler has enqueued a job.
            self._monitor.timer_wakeup_queue.put(None)
            return
        with self._thread_lock:
            if self._is_starting_threads:
                # A finalizer or a signal handler has re-entered this method.
                return
            self._is_starting_threads = True
            previous_error, self._thread_start_error = self._thread_start_error, None
            try:
                self._start_threads()
            except RuntimeError as error:  # The process has reached its thread limit.
                self._thread_start_error = f"a thread could not be started: {error}"
            finally:
                self._is_starting_threads = False
            start_error = self._thread_start_error
        if start_error and not previous_error:
            self._monitor.timer_wakeup_queue.put(None)  # The timer retries the thread start.
            # Dispatch directly, since the report thread may be the missing one. The timer must not
            # block, so it queues the event instead.
            if threading.current_thread() is self._timer:
                details = {"reason": start_error}
                self._monitor.run_command(
                    scheduler.event_emitter.emit_queue_event, events.DEGRADED, details
                )
            else:
                self._dispatcher.dispatch_queue_event(events.DEGRADED, reason=start_error)

    def _start_threads(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if self._timer is None:
            self._timer = threads.start_thread("ordoq-timer", self._run_timer)
            self._threads.append(self._timer)
        self._monitor.run_locked(self._mark_threads_started, None)
        for executor in self._executors:
            self._threads.extend(executor.start_threads())

    def _mark_threads_started(self, _: None, now: float) -> None:
        self._monitor.has_timer = self._scheduler.effects.needs_wakeup = True
        self.needs_dispatch = False

    def stop_threads(self) -> list[threading.Thread]:
        def stop_with_thread_lock() -> list[threading.Thread]:
            with self._thread_lock:
                threads = self._monitor.run_locked(self._signal_threads_to_exit, None)
                return (
                    threads + self._runner.stop_sync_threads() if self._timer is None else threads
                )

        return self._signal_guard(stop_with_thread_lock)

    def _signal_threads_to_exit(self, _: None, now: float) -> list[threading.Thread]:
        # Set `needs_dispatch` before checking `is_idle`, so that an enqueuer whose job the check
        # misses sees the flag and calls `dispatch()`.
        needed_dispatch, self.needs_dispatch = self.needs_dispatch, True
        if not (self.is_idle or self.is_finished):
            self.needs_dispatch = needed_dispatch
            return []
        self._timer = None
        self._monitor.has_timer = False
        self._monitor.timer_wakeup_queue.put(None)
        for executor in self._executors:
            executor.stop_threads()
        stuck = {work.thread for executor in self._executors for work in executor.source.stuck}
        return [thread for thread in self._threads if thread.ident not in stuck]

    # The timer thread

    def _run_timer(self) -> None:
        monitor = self._monitor
        with self._thread_lock:  # Wait until the starting thread has assigned `_timer`.
            pass
        while (
            due := monitor.run_locked(self._process_timers, self._dispatcher.is_debug_enabled())
        ) is not None:
            if self._thread_start_error or any(
                executor.count_missing_threads() > 0 for executor in self._executors
            ):
                self._start_missing_threads()
            wait_seconds = max(due - self.clock(), 0.0)
            if self._thread_start_error:
                wait_seconds = min(wait_seconds, _THREAD_START_RETRY_DELAY)
            with suppress(queue.Empty):
                timeout = None if wait_seconds > threading.TIMEOUT_MAX else wait_seconds
                monitor.timer_wakeup_queue.get(timeout=timeout)
        if self._timer is not None:
            # This thread may have consumed a wakeup meant for the new timer.
            monitor.timer_wakeup_queue.put(None)

    def _process_timers(self, is_debug_enabled: bool, now: float) -> float | None:
        """Run due timers. Return the next wakeup time, or None if this thread must exit."""
        if self._timer is not threading.current_thread():
            return None
        # Do not advance before `wake_at`. That would discard a finished job's deadline, and each
        # new job on an idle queue would then have to wake this thread.
        effects = self._scheduler.effects
        if now >= effects.wake_at:
            self._scheduler.advance_time(now, emits_promotion_events=is_debug_enabled)
            effects.needs_wakeup = True
        self._scheduler.delegate_reference_release(now)
        self._monitor.timer_due = effects.wake_at
        return self._monitor.timer_due
