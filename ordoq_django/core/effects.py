"""The side effects of a change to the scheduler, which `Monitor` performs when it unlocks."""

import math
from collections import deque


class SideEffects:
    def __init__(self) -> None:
        self.needs_wakeup = False  # A thread other than the lock holder may now have work.
        self.wake_at = math.inf  # The earliest time at which the timer has work.
        self.recheck_times: deque[float] = deque()
        # Releasing user objects runs their finalizers, which must not happen under the lock.
        self.deferred_references: object = None

    def wake_timer(self, timestamp: float) -> None:
        if timestamp < self.wake_at:
            self.wake_at, self.needs_wakeup = timestamp, True

    def schedule_recheck(self, timestamp: float) -> None:
        """Wake the timer at `timestamp`, unless a recheck is scheduled within 50 ms before it."""
        if not self.recheck_times or self.recheck_times[-1] < timestamp - 0.05:
            self.recheck_times.append(timestamp)
            self.wake_timer(timestamp)

    def reset_timer(self, due_at: float, now: float) -> None:
        """Set `wake_at` to `due_at`, or to an earlier recheck that is later than `now`."""
        while self.recheck_times and self.recheck_times[0] <= now:
            self.recheck_times.popleft()
        self.wake_at = min(due_at, self.recheck_times[0]) if self.recheck_times else due_at

    def defer_release(self, reference: object) -> None:
        self.deferred_references = self.deferred_references, reference
