"""Serializes changes to the scheduler under one lock, and protects them from signals.

Python can raise `KeyboardInterrupt`, or another signal handler's exception, between any two
bytecodes of the main thread, which would leave a change incomplete. So while the queue has threads,
the main thread never takes the lock. It appends to `command_queue`, which is atomic, and the next
thread to take the lock runs the queued commands.
"""

import math
import queue
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from .errors import InvalidJob
from .ports import Executor, SignalGuard
from .records import JobRecord
from .scheduler import Scheduler

# A thread blocks in `get()`. Unlike `Event`, `SimpleQueue` is safe in finalizers and signal
# handlers.
type WakeupQueue = queue.SimpleQueue[object]


class RollbackReference(weakref.ref):  # type: ignore[type-arg]
    """A weak reference that rolls back `job`, via `command_queue`, when its referent is freed."""

    __slots__ = ("job", "wakeup_queue")
    wakeup_queue: object
    job: JobRecord


class _Request[T]:
    """A command whose result the main thread waits for."""

    def __init__(self, action: Callable[[float], T]) -> None:
        self._action = action
        self._replies: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def __call__(self, now: float) -> None:
        try:
            self._replies.put((self._action(now), None))
        except Exception as error:
            self._replies.put((None, error.with_traceback(None)))

    def wait_for_result(self) -> T:
        value, error = self._replies.get()
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]


class Monitor:
    def __init__(
        self,
        scheduler: Scheduler,
        clock: Callable[[], float],
        signal_guard: SignalGuard,
        run_pending_calls: Callable[[], object],
    ) -> None:
        # Holds new jobs, rollback references, and callables that take the current time.
        self.command_queue = deque[JobRecord | RollbackReference | Callable[[float], object]]()
        self.wakeup_pending = False  # A thread has been woken to process `command_queue`.
        self.timer_wakeup_queue: WakeupQueue = queue.SimpleQueue()
        # Guarded by the lock:
        self.has_timer = False
        self.timer_due = math.inf
        # Called once, the next time that `command_queue` is processed.
        self.on_arrival: Callable[[], object] | None = None
        self.executors: Sequence[Executor] = ()
        self.idle_workers: list[WakeupQueue] = []  # Those of the executor for sync tasks.
        self.watchers: dict[Callable[[], None], None] = {}  # Called after each change.
        self._scheduler = scheduler
        self._effects = scheduler.effects
        self._clock = clock
        self._signal_guard = signal_guard
        self._run_pending_calls = run_pending_calls
        # Reentrant, because a signal handler can run before `_holder` is set.
        self._lock = threading.RLock()
        self._holder: int | None = None  # The id of the thread that holds `_lock`.
        self._main_thread = threading.main_thread().ident

    # Callable from any thread

    def run_command[*Ts, T](self, action: Callable[[*Ts, float], T], *args: *Ts) -> T:
        """Run `action(*args, now)` under the lock and return its result."""
        try:
            return self.apply_change(lambda now: action(*args, now))
        finally:
            if not self.has_timer:
                self._run_pending_calls()

    def apply_change[T](self, action: Callable[[float], T]) -> T:
        """Like `run_command()`, but leave pending reports, forwards and callbacks queued."""
        if threading.get_ident() != self._main_thread:
            return self.run_locked(self._apply_action, action)
        if not self.has_timer or sys.is_finalizing():
            return self._signal_guard(lambda: self.run_locked(self._apply_action, action))
        request = _Request(action)
        self.command_queue.append(request)
        self.timer_wakeup_queue.put(None)
        if not self.has_timer:  # The timer has just exited, possibly without seeing `request`.
            self.apply_change(_do_nothing)
        return request.wait_for_result()

    def post_command[*Ts](self, action: Callable[[*Ts, float], object], *args: *Ts) -> None:
        """Like `run_command()`, but do not wait for the result. Safe in a finalizer."""
        try:
            self.command_queue.append(lambda now: action(*args, now))
            if not (self.wakeup_pending and self.has_timer):
                self.request_wakeup()
        except BaseException:  # A signal may have left `wakeup_pending` set with no thread woken.
            self.timer_wakeup_queue.put(None)
            raise

    def request_wakeup(self) -> None:
        """Ensure that some thread processes `command_queue`."""
        self.wakeup_pending = True
        if not self.has_timer:
            if not self.is_held_by_current_thread:
                self.run_command(_do_nothing)
        else:
            # Prefer an idle worker to the timer, because a worker can also run a new job.
            (self.idle_workers[-1:] or [self.timer_wakeup_queue])[0].put(None)
            if not self.has_timer:
                # The threads have just exited, possibly without processing the command.
                self.request_wakeup()

    @property
    def is_held_by_current_thread(self) -> bool:
        """True in a finalizer or signal handler that has interrupted a locked section."""
        return self._holder == threading.get_ident()

    def reset_after_fork(self) -> None:
        """Reset the monitor in a forked child.

        A parent thread may have held the lock, and the pending calls belong to the parent.
        """
        self._lock, self._holder, self.has_timer = threading.RLock(), None, False
        self._run_pending_calls = lambda: None

    def create_rollback_reference(self, job: JobRecord, referent: object) -> RollbackReference:
        """Track `referent` with C callbacks only, so no signal exception is lost in a callback."""
        # Weakref callbacks run newest first, so the timer wakes after the rollback is queued.
        wakeup_queue = weakref.ref(referent, self.timer_wakeup_queue.put)
        reference = RollbackReference(referent, self.command_queue.append)
        reference.job, reference.wakeup_queue = job, wakeup_queue
        return reference

    # Only for threads that signals cannot interrupt

    def run_locked[A, T](self, action: Callable[[A, float], T], argument: A) -> T:
        """Run `action` under the lock. It must set `needs_wakeup` if it creates work for others."""
        effects = self._effects
        if self._holder is not None or not self._lock.acquire(False):
            self._wait_for_lock()
        try:
            self._holder = threading.get_ident()
            if self.wakeup_pending or self.command_queue:
                self._process_commands()
            return action(argument, self._clock())
        finally:
            try:
                if effects.needs_wakeup or self.watchers:
                    self._notify_threads()
            finally:
                # This local is released on return, so finalizers run outside the lock.
                _references = effects.deferred_references
                self._holder = effects.deferred_references = None
                self._lock.release()

    def _apply_action[T](self, action: Callable[[float], T], now: float) -> T:
        self._effects.needs_wakeup = True
        return action(now)

    def _notify_threads(self) -> None:
        effects = self._effects
        for watcher in list(self.watchers):
            watcher()
        if effects.needs_wakeup:
            effects.needs_wakeup = False
            for executor in self.executors:
                if executor.source.is_enabled:
                    executor.wake_worker()
        if effects.wake_at < self.timer_due:
            self.timer_due = effects.wake_at
            self.timer_wakeup_queue.put(None)

    def _process_commands(self) -> None:
        scheduler = self._scheduler
        pop_command, schedule_job = self.command_queue.popleft, scheduler.schedule_job
        # Clear the flag first, so that any later command requests another wakeup.
        self.wakeup_pending = False
        # Count before reading the clock, or a newer job's `ready_at` would be later than `now`.
        count = len(self.command_queue)
        now, self._effects.needs_wakeup = self._clock(), True
        if self.on_arrival is not None:
            self.on_arrival()
            self.on_arrival = None
        for _ in range(count):
            command = pop_command()
            if type(command) is JobRecord:
                schedule_job(command, now)
                continue
            self._effects.defer_release(command)
            if type(command) is RollbackReference:
                scheduler.roll_back_job(command.job, command, now)
            else:
                command(now)  # type: ignore[operator, call-arg]

    def _wait_for_lock(self) -> None:
        if self.is_held_by_current_thread:
            raise InvalidJob(
                "Ordoq was called from a signal handler or a finalizer that interrupted Ordoq "
                "itself. Set a flag there, and make the call outside the handler or finalizer."
            )
        self._lock.acquire()


def _do_nothing(now: float) -> None:
    pass
