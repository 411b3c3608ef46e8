"""Blocking waits for a job to finish, for capacity, for an idle queue, or for a duration."""

import asyncio
import queue
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .current import raise_if_interrupted
from .monitor import Monitor, WakeupQueue
from .pools import SlotDonation
from .records import Attempt, Event, JobRecord, remove_item
from .scheduler import Scheduler

# Blocks on the wakeup queue until the timeout. The last argument is the waiting attempt, if any.
type Block = Callable[[WakeupQueue, float | None, Attempt | None], None]


class Waiting:
    """Implements all waits on the queue. With `donates_slot`, a waiting job releases its slot."""

    def __init__(
        self,
        scheduler: Scheduler,
        monitor: Monitor,
        get_current_attempt: Callable[[], Attempt | None],
        block: Block,
    ) -> None:
        self._create_waiter = partial(_Waiter, scheduler, monitor)
        self._monitor = monitor
        self._get_current_attempt = get_current_attempt
        self._block_thread = block

    def wait_until(
        self,
        predicate: Callable[[], bool] | None,
        timeout: float | None,
        *,
        job: JobRecord | None = None,
        donates_slot: bool = False,
        wakeup_queue: WakeupQueue | None = None,
    ) -> bool:
        """Wait up to `timeout` seconds for `predicate()`, and return whether it became true.

        Inside a job, an interruption ends the wait and raises, unless `wakeup_queue` is given.
        """
        attempt = self._get_current_attempt()
        donation = SlotDonation(attempt, job) if donates_slot and attempt is not None else None
        if attempt is not None and (attempt.interrupt_delivered or wakeup_queue is not None):
            attempt = None
        wakeup_queue = wakeup_queue or queue.SimpleQueue()
        wake = partial(wakeup_queue.put, None)
        waiter = self._create_waiter(
            predicate, wake, job=job, interruptible=attempt, donation=donation
        )
        try:
            self._monitor.run_command(waiter.begin_wait)
            if not waiter.is_satisfied:
                self._block_thread(wakeup_queue, timeout, attempt)
        finally:
            if not waiter.is_satisfied:
                self._monitor.post_command(waiter.end_wait)
        if attempt is not None:
            raise_if_interrupted(attempt)
        return waiter.is_satisfied

    def wait_until_terminal(self, job: JobRecord, timeout: float | None) -> None:
        self.wait_until(lambda: job.is_terminal, timeout, job=job, donates_slot=timeout != 0)

    async def await_terminal(self, job: JobRecord) -> None:
        loop, finished_event = asyncio.get_running_loop(), asyncio.Event()
        attempt = self._get_current_attempt()

        def wake_waiter() -> None:
            with suppress(RuntimeError):  # The loop has closed, so the waiter no longer exists.
                loop.call_soon_threadsafe(finished_event.set)

        donation = None if attempt is None else SlotDonation(attempt, job)
        waiter = self._create_waiter(
            lambda: job.is_terminal, wake_waiter, job=job, donation=donation
        )
        try:
            self._monitor.apply_change(waiter.begin_wait)
            await finished_event.wait()
        finally:
            if not waiter.is_satisfied:
                self._monitor.post_command(waiter.end_wait)


class _Waiter:
    """One wait by a thread or coroutine, which ends on `predicate()` or an interruption.

    All methods run under the lock, as do `predicate` and `wake`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        monitor: Monitor,
        predicate: Callable[[], bool] | None,
        wake: Callable[[], object],
        *,
        job: JobRecord | None = None,
        interruptible: Attempt | None = None,
        donation: SlotDonation | None = None,
    ) -> None:
        """If `job` is given, `predicate` is evaluated only on its events, not on every change."""
        self.is_satisfied = False
        self._scheduler = scheduler
        self._watchers = monitor.watchers
        self._predicate = predicate
        self._wake = wake
        self._job = job
        self._attempt = interruptible
        self._donation = donation

    def begin_wait(self, now: float) -> None:
        self._check_predicate()
        if self.is_satisfied:
            return
        if self._donation is not None:
            self._scheduler.get_pool(self._donation.attempt.job).donate_slot(self._donation, now)
        if self._job is not None:
            self._job.observers += (self,)
        elif self._predicate is not None:
            self._watchers[self._check_predicate] = None
        if self._attempt is not None:
            self._attempt.on_interrupt += (self._wake,)
            if self._attempt.interruption is not None:
                self._wake()

    def handle_event(self, event: Event) -> None:
        self._check_predicate()

    def _check_predicate(self) -> None:
        if self._predicate is not None and self._predicate():
            self.is_satisfied = True
            # Reclaim the donated slot immediately, so that no other job starts in it.
            self.end_wait(0.0)
            self._wake()

    def end_wait(self, now: float) -> None:
        self._watchers.pop(self._check_predicate, None)
        if self._donation is not None:
            self._scheduler.get_pool(self._donation.attempt.job).reclaim_slot(self._donation)
        if self._job is not None:
            self._job.observers = remove_item(self._job.observers, self)
        if self._attempt is not None:
            self._attempt.on_interrupt = remove_item(self._attempt.on_interrupt, self._wake)
