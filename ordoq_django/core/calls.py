"""A FIFO queue of blocking calls that are not jobs: event reports and forwards.

A call is never interrupted, because completing late is better than losing it. After its timeout it
counts as stuck, and the next call starts on another thread.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .effects import SideEffects
from .policy import MAX_WAITING_ATTEMPTS
from .records import Outcome


@dataclass(slots=True, eq=False)
class Call:
    func: Callable[[Any], object]
    argument: Any
    enqueued_at: float
    # Set when the call starts:
    thread: int = 0
    started_at: float = 0.0
    deadline: float = 0.0


class CallQueue:
    """A `WorkSource` with one slot. Every method runs under the lock."""

    def __init__(
        self,
        name: str,
        timeout: float,
        effects: SideEffects,
        on_finish: Callable[[Call, Outcome, float], None],
    ) -> None:
        self.name = name
        self.is_enabled = False
        self.pending: deque[Call] = deque()
        self.running: dict[Call, None] = {}
        self.stuck: dict[Call, None] = {}
        self._timeout = timeout
        self._waiting_count = 0  # Calls that wait for the queue, and so occupy no slot.
        self._effects = effects
        self._on_finish = on_finish

    @property
    def backlog(self) -> int:
        return len(self.pending) + len(self.running)

    @property
    def _slot_count(self) -> int:
        return 1 + min(self._waiting_count, MAX_WAITING_ATTEMPTS)

    def add(self, func: Callable[[Any], object], argument: object, now: float) -> None:
        self.pending.append(Call(func, argument, now))
        self._effects.needs_wakeup = True
        if not self.is_enabled:
            self.is_enabled = True
            self._effects.wake_timer(now)  # The timer starts the thread.

    def has_ready_work(self) -> bool:
        return bool(self.pending) and len(self.running) < self._slot_count

    def count_required_threads(self, max_stuck: int) -> int:
        return self._slot_count + min(len(self.stuck), max_stuck)

    def start_next(self, now: float, thread: int) -> Call | None:
        if not self.has_ready_work():
            return None
        call = self.pending.popleft()
        call.thread, call.started_at, call.deadline = thread, now, now + self._timeout
        self.running[call] = None
        self._effects.wake_timer(call.deadline)
        return call

    def finish(self, call: Call, outcome: Outcome, now: float) -> None:
        self.running.pop(call, None)
        self.stuck.pop(call, None)
        self._effects.needs_wakeup = True
        self._on_finish(call, outcome, now)

    def expire_calls(self, now: float) -> list[Call]:
        """Mark the overdue calls as stuck, and return them."""
        overdue = [call for call in self.running if call.deadline <= now]
        for call in overdue:
            self.stuck[call] = self.running.pop(call)
            self._effects.wake_timer(now)  # The timer starts a replacement thread.
        return overdue

    def shorten_timeout(self, timeout: float, now: float) -> None:
        self._timeout = timeout
        for call in self.running:
            call.deadline = min(call.deadline, now + timeout)

    def set_waiting(self, thread: int, is_waiting: bool, now: float) -> None:
        """Release or take back the slot of the call that `thread` runs, if there is one."""
        if any(call.thread == thread for call in (*self.running, *self.stuck)):
            self._waiting_count += 1 if is_waiting else -1
            self._effects.wake_timer(now)
