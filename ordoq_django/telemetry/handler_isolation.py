"""Keeps a slow or stuck log handler or signal receiver from blocking the others."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import partial
from weakref import WeakKeyDictionary

from ..core.policy import LAST_REPORT_TIMEOUT

# This is below every report timeout, so the thread that replaces a stuck thread does not block in
# the same handler.
_STUCK_THRESHOLD = LAST_REPORT_TIMEOUT / 2
_MAX_DEFERRED_CALLS = 1000
# The seconds that each handler may use at the end of a shutdown: a base plus an amount per call.
_SHUTDOWN_BUDGET = 1.5
_SHUTDOWN_BUDGET_PER_CALL = 0.0002  # Several times the duration of a write to a log file.


class HandlerBudget:
    """Tracks and limits the calls of one log handler, or of a group of signal receivers."""

    def __init__(self, on_drop: Callable[[], object]) -> None:
        self.call_count = 0
        self._on_drop = on_drop
        self._start_times: dict[int, float] = {}  # The calls in progress, by thread id.
        self._deferred_calls: deque[Callable[[], object]] = deque(maxlen=_MAX_DEFERRED_CALLS)
        # These two totals cover only the shutdown.
        self._shutdown_call_count = 0
        self._shutdown_seconds = 0.0

    @property
    def is_stuck(self) -> bool:
        if not self._start_times:
            return False
        now = time.monotonic()
        return now - min(self._start_times.copy().values(), default=now) >= _STUCK_THRESHOLD

    @property
    def mean_call_seconds(self) -> float:
        mean_seconds = self._shutdown_seconds / max(self._shutdown_call_count, 1)
        return math.inf if self.is_stuck else mean_seconds

    def try_call(
        self, func: Callable[[], object], is_shutting_down: bool, is_exempt: bool = False
    ) -> bool:
        """Return True if `func` was called now. If an earlier call is stuck, defer `func` to that
        call's thread. If the shutdown budget is exhausted, drop `func`."""
        if self.is_stuck:
            if len(self._deferred_calls) == _MAX_DEFERRED_CALLS:
                self._on_drop()  # The deque is about to discard its oldest call.
            self._deferred_calls.append(partial(copy_context().run, func))
            return False
        if is_shutting_down:
            self._shutdown_call_count += 1
        budget_seconds = _SHUTDOWN_BUDGET + self._shutdown_call_count * _SHUTDOWN_BUDGET_PER_CALL
        if self._shutdown_seconds > budget_seconds and not is_exempt:
            self._on_drop()
            return False
        thread_id = threading.get_ident()
        self._start_times[thread_id] = started_at = time.monotonic()
        try:
            self._call_and_count(func)
            while self._deferred_calls:
                self._call_and_count(self._deferred_calls.popleft())
        finally:
            self._start_times.pop(thread_id, None)
            if is_shutting_down:
                self._shutdown_seconds += time.monotonic() - started_at
        return True

    def _call_and_count(self, func: Callable[[], object]) -> None:
        try:
            func()
        finally:
            self.call_count += 1


def iter_handlers(logger: logging.Logger) -> Iterator[logging.Handler]:
    current: logging.Logger | None = logger
    while current is not None:
        yield from current.handlers
        current = current.parent if current.propagate else None


class IsolatedHandlers(logging.Handler):
    """Dispatches to all handlers of a logger. A record that none can process goes to stderr."""

    def __init__(self, logger: logging.Logger, on_drop: Callable[[], object]) -> None:
        super().__init__()
        self._on_drop = on_drop
        self.is_shutting_down = False
        self.only_streams = False
        self.budgets: WeakKeyDictionary[logging.Handler, HandlerBudget] = WeakKeyDictionary()
        self._logger = logger

    # Override `handle()`, because `emit()` runs under the handler's lock.
    def handle(self, record: logging.LogRecord) -> bool:
        handlers = list(iter_handlers(self._logger))
        eligible = [handler for handler in handlers if record.levelno >= handler.level]
        needs_output = bool(eligible) or not handlers
        if len(eligible) > 1:  # Stream handlers run first, in case another handler blocks.
            eligible.sort(key=lambda handler: not isinstance(handler, logging.StreamHandler))
        if self.only_streams:
            eligible = [
                handler for handler in eligible if isinstance(handler, logging.StreamHandler)
            ]
        budgets = [
            self.budgets.get(handler)
            or self.budgets.setdefault(handler, HandlerBudget(self._on_drop))
            for handler in eligible
        ]
        fastest_budget = None
        if self.is_shutting_down:
            fastest_budget = min(budgets, key=lambda budget: budget.mean_call_seconds, default=None)
        is_handled = False
        for handler, budget in zip(eligible, budgets, strict=True):
            handle = partial(handler.handle, record)
            is_handled |= budget.try_call(handle, self.is_shutting_down, budget is fastest_budget)
        last_resort = logging.lastResort
        if needs_output and not is_handled and last_resort and record.levelno >= last_resort.level:
            last_resort.handle(record)
        return True
