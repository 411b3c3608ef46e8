"""Creates events, notifies observers, and queues the events for reporting.

When events are produced faster than they are reported, jobs are held back, so no event is lost. If
a handler is too slow for that backpressure to work, jobs resume and events are dropped: routine
events at the backlog limit, and failure events at twice the limit.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from . import events
from .admission import Admission
from .calls import CallQueue
from .effects import SideEffects
from .ports import JobStore
from .records import Attempt, Event, JobRecord

REPORT_TIMEOUT = 5.0
MAX_REPORTS = 10_000  # The backlog limit, unless ORDOQ_MAX_QUEUED is greater.
BACKLOG_TIMEOUT = 30.0  # Maximum seconds for which a full backlog blocks job dispatch.
MAX_DROP_ERROR_LOGS = 10  # Jobs dropped at shutdown that are logged as individual errors.

NO_DETAILS: Mapping[str, object] = frozendict()
_DROP_EVENTS = frozenset((events.DROPPED, events.RETRY_FAILED, events.CALLBACK_FAILED))


def format_counts(counts: Counter[str]) -> str:
    return ",".join([f"{path}:{count}" for path, count in counts.most_common(20)])


def _notify_observer(handler: Callable[[Event], Callable[[], object] | None], event: Event) -> None:
    """Call `handler`, deferring any exception so that the scheduler's update completes."""
    try:
        deferred_call = handler(event)
    except Exception as error:
        # The dispatcher prints the exception, outside the lock.
        deferred_call = partial(_raise_error, error)
    if deferred_call is not None:
        event.deferred_calls += (deferred_call,)


def _raise_error(error: Exception) -> None:
    raise error


class EventEmitter:
    def __init__(
        self,
        admission: Admission,
        effects: SideEffects,
        dispatch_event: Callable[[Event], object],
        count_running: Callable[[], int],
        on_backlog_change: Callable[[float], None],
    ) -> None:
        self.reports = CallQueue(
            "report", REPORT_TIMEOUT, effects, lambda call, outcome, now: on_backlog_change(now)
        )
        self.reports.is_enabled = True
        self.unreported = 0
        self.store: JobStore | None = None
        self._admission = admission
        self._count_running = count_running
        self._effects = effects
        self._dispatch_event = dispatch_event
        self._on_backlog_change = on_backlog_change
        # Since the queue closed: the number of dropped jobs, and those not yet in a summary.
        self._drop_count = 0
        self._unsummarized_drops: Counter[str] = Counter()

    def emit_queue_event(self, name: str, details: Mapping[str, object], now: float) -> None:
        self._enqueue_report(Event(name, details), now)

    def emit_job_event(
        self,
        name: str,
        job: JobRecord,
        now: float,
        attempt: Attempt | None = None,
        error: BaseException | None = None,
        details: Mapping[str, object] = NO_DETAILS,
        *,
        has_listeners: bool = True,
        is_observed: bool = True,
    ) -> None:
        event = Event(name, details, job, job.context, job.propagated, job.attempts, error)
        if attempt is not None:
            event.wait_seconds, event.run_seconds = attempt.wait_seconds, now - attempt.started_at
        for observer in job.observers if is_observed else ():
            _notify_observer(observer.handle_event, event)
        if self.store and job.persistence is None and (error is not None or name is events.DROPPED):
            _notify_observer(self.store.record_failure, event)
        if has_listeners or event.deferred_calls:
            event.has_listeners = has_listeners
            event.depth, event.in_flight = len(self._admission.waiting), self._count_running()
            if self._admission.closed and name in _DROP_EVENTS:
                self._count_drop(event, job)
            self._enqueue_report(event, now)

    def expire_calls(self, call_queue: CallQueue, now: float) -> None:
        for call in call_queue.expire_calls(now):
            # Otherwise each `queue.degraded` event would cause another in a slow handler.
            if not (isinstance(call.argument, Event) and call.argument.name == events.DEGRADED):
                self.emit_stuck_thread_event(call_queue.name, len(call_queue.stuck), now)

    def emit_stuck_thread_event(self, activity: str, stuck_count: int, now: float) -> None:
        if stuck_count == 1 and not self._admission.finished:
            details = {"reason": f"a thread is stuck in a {activity}", "stuck": 1}
            self.emit_queue_event(events.DEGRADED, details, now)

    # Jobs dropped at shutdown

    def _count_drop(self, event: Event, job: JobRecord) -> None:
        self._drop_count += 1
        event.is_summarized = self._drop_count > MAX_DROP_ERROR_LOGS
        self._unsummarized_drops[job.spec.path] += 1

    def emit_drop_summary(self, jobs: list[JobRecord], reason: str, now: float) -> None:
        """Emit `queue.gave_up`. Call before dropping `jobs`, so the summary is reported first."""
        paths = [job.spec.path for job in jobs]
        if tasks := self._unsummarized_drops + Counter(paths):
            details = {"reason": reason, "jobs": tasks.total(), "tasks": format_counts(tasks)}
            self.emit_queue_event(events.GAVE_UP, details, now)
        self._unsummarized_drops.clear()
        # The jobs' own events will increment these counts.
        self._unsummarized_drops.subtract(paths)

    # The report backlog

    @property
    def _backlog_limit(self) -> int:
        return max(self._admission.max_queued, MAX_REPORTS)

    @property
    def is_full(self) -> bool:
        return len(self.reports.pending) >= self._backlog_limit

    def get_dispatch_hold_deadline(self) -> float:
        """Return the time until which the backlog keeps jobs from starting."""
        if not self.is_full or self.reports.stuck:
            return -math.inf
        return self.reports.pending[0].enqueued_at + BACKLOG_TIMEOUT

    def _enqueue_report(self, event: Event, now: float) -> None:
        if self.is_full and not self._admission.finished:
            self._on_backlog_change(now)
            is_kept = event.name in events.FAILURE_EVENTS or now < self.get_dispatch_hold_deadline()
            if not is_kept or len(self.reports.pending) >= 2 * self._backlog_limit:
                self.unreported += 1
                self._effects.defer_release(event)
                return
        self.reports.add(self._dispatch_event, event, now)

    def take_backlog(self, now: float) -> list[Event]:
        """Remove and return all queued events, for a drain whose grace period has expired."""
        arguments = [call.argument for call in self.reports.pending]
        self.reports.pending.clear()
        self._effects.defer_release(arguments)
        return [argument for argument in arguments if isinstance(argument, Event)]
