"""Dispatches events as log records and signals, and isolates jobs from handler failures."""

import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from logging import DEBUG, ERROR, INFO, NOTSET, WARNING
from typing import Any

from .. import signals
from .._internals.django import has_receivers
from ..context.propagation import inherit_context
from ..core import events
from ..core.errors import JobTimedOut, OrdoqError
from ..core.job import DuplicateName
from ..core.policy import get_priority_name
from ..core.records import NO_CONTEXT, Event, JobRecord, TaskSpec
from ..core.text import truncate_text
from ..signals import TelemetrySignal
from ..transaction_guard import raise_if_transaction_aborts
from . import sentry
from .handler_isolation import HandlerBudget
from .logs import EventLogger
from .tracebacks import MAX_TEXT, attach_timeout_traceback, describe_error

_LEVELS = {
    events.PROMOTED: DEBUG,
    events.TIMEOUT_TRIGGERED: DEBUG,
    events.COMPLETED: INFO,
    events.CANCELLED: INFO,
    events.HANDED_OFF: INFO,
    events.RESUMED: INFO,
    events.DEFERRED: INFO,
    events.RETRYING: WARNING,
    events.HAND_OFF_FAILED: WARNING,
    events.FAILED: ERROR,
    events.EXHAUSTED: ERROR,
    events.RETRY_FAILED: ERROR,
    events.DROPPED: ERROR,
    events.CALLBACK_FAILED: ERROR,
    events.TRANSACTION_LEFT_OPEN: ERROR,
    events.DEGRADED: ERROR,
    events.GAVE_UP: ERROR,
    "queue.started": INFO,
    "queue.draining": INFO,
    "queue.drained": INFO,
    "gate.opened": INFO,
    "gate.closed": WARNING,
    "queue.eager": WARNING,
    "queue.timeout_clamped": WARNING,
    "queue.preset_undefined": WARNING,
    "queue.rate_unshared": WARNING,
    "store.unrecorded": ERROR,
    "schedule.failed": ERROR,
    "channel.unavailable": WARNING,
    "task.unstorable": WARNING,
    "store.unavailable": WARNING,
    "store.unknown_task": WARNING,
    "store.cannot_load": WARNING,
}
_RESULT_TAGS = {
    events.COMPLETED: "ok",
    events.CANCELLED: "cancelled",
    events.DROPPED: "dropped",
    events.HANDED_OFF: "handed_off",
}
_RECEIVER_OPERATION = "a log handler or a signal receiver"

# The task that the current event concerns, while log handlers and signal receivers run.
current_event_task: ContextVar[TaskSpec | None] = ContextVar("ordoq.event_task", default=None)


def call_suppressing_errors[T](func: Callable[..., T], /, *args: Any) -> T | None:
    """Return `func(*args)`, or None if it raises. The traceback goes to stderr, because logging may
    be what failed."""
    try:
        return func(*args)
    except BaseException as error:
        # On the main thread, this means Ctrl-C or SIGTERM.
        is_signal = not isinstance(error, Exception)
        if is_signal and threading.current_thread() is threading.main_thread():
            raise
        with suppress(Exception):
            traceback.print_exc(file=sys.stderr)
        return None


def _call_in_event_context(
    spec: TaskSpec | None, captured_context: Context, func: Callable[..., object], *args: Any
) -> None:
    """Call `func` with the enqueuer's context variables, such as its request id."""

    def call_with_context() -> None:
        inherit_context(captured_context)
        current_event_task.set(spec)
        call_suppressing_errors(func, *args)

    Context().run(call_with_context)


def _call_in_caller_context(spec: TaskSpec, func: Callable[[], object]) -> None:
    """Call `func` in a copy of the current context, which is already the enqueuer's."""
    context = copy_context()
    context.run(current_event_task.set, spec)
    with raise_if_transaction_aborts(_RECEIVER_OPERATION):
        context.run(call_suppressing_errors, func)


class EventDispatcher:
    def __init__(self) -> None:
        self.dropped_call_count = 0
        self._logger = EventLogger(self._count_dropped_call)
        self._receivers = HandlerBudget(self._count_dropped_call)
        self._deferred_calls = HandlerBudget(self._count_dropped_call)
        self.is_enabled = self._logger.is_enabled
        self.recent_failures: deque[dict[str, object]] = deque(maxlen=20)

    def _count_dropped_call(self) -> None:
        self.dropped_call_count += 1

    def is_debug_enabled(self) -> bool:
        return self.is_enabled(DEBUG)

    def is_info_enabled(self) -> bool:
        return self.is_enabled(INFO)

    @property
    def progress(self) -> int:
        budgets = *self._logger.handlers.budgets.values(), self._receivers, self._deferred_calls
        return sum(budget.call_count for budget in budgets)

    def begin_shutdown(self) -> None:
        self._logger.handlers.is_shutting_down = True

    # Events that are dispatched on the caller's thread

    def dispatch_queue_event(self, name: str, **details: object) -> None:
        with raise_if_transaction_aborts(_RECEIVER_OPERATION):
            self.dispatch_event(Event(name, details))

    def dispatch_control_event(self, operation: str, result: str) -> None:
        if has_receivers(signals.job_control):
            metadata = {"operation": operation, "result": result}
            with raise_if_transaction_aborts(_RECEIVER_OPERATION):
                Context().run(_send_signal, signals.job_control, {"count": 1}, metadata)

    def dispatch_enqueued(self, job: JobRecord, gauges: tuple[int, int]) -> None:
        def deliver_event() -> None:
            if TelemetrySignal.in_use:
                _send_signal(
                    signals.job_enqueue, {"count": 1}, _build_tags(job.spec, result="accepted")
                )
                _send_gauges(*gauges)
            if self.is_enabled(DEBUG):
                priority = get_priority_name(job.spec.priority)
                self._logger.log(
                    DEBUG, "task.enqueued", _build_job_fields(job) | {"priority": priority}
                )

        _call_in_caller_context(job.spec, deliver_event)

    def dispatch_rejected(self, spec: TaskSpec, name: str | None, error: OrdoqError) -> None:
        def deliver_event() -> None:
            _send_signal(signals.job_enqueue, {"count": 1}, _build_tags(spec, result=error.code))
            level = DEBUG if isinstance(error, DuplicateName) else WARNING
            if self.is_enabled(level):
                fields = {"task": spec.path, "preset": spec.preset}
                fields |= {} if name is None else {"job_name": name}
                fields |= {"code": error.code, "error": truncate_text(str(error), MAX_TEXT)}
                self._logger.log(level, "task.rejected", fields)

        _call_in_caller_context(spec, deliver_event)

    # Events that are dispatched from the backlog

    def dispatch_event(self, event: Event) -> None:
        spec = None if event.job is None else event.job.spec
        _call_in_event_context(spec, event.context or NO_CONTEXT, self._deliver_event, event)

    def _deliver_event(self, event: Event) -> None:
        level = _get_log_level(event) if event.has_listeners and event.name in _LEVELS else NOTSET
        calls = [(self._deferred_calls, deferred_call) for deferred_call in event.deferred_calls]
        if event.has_listeners and event.job is not None and TelemetrySignal.in_use:
            calls.append((self._receivers, partial(_send_job_signals, event, event.job.spec)))
        if event.name in events.FAILURE_EVENTS and event.job is not None:
            call_suppressing_errors(self._record_failure, event)
        is_logged = level != NOTSET and self.is_enabled(level)
        if not (is_logged or calls or level == ERROR):
            return
        error = None if event.error is None else attach_timeout_traceback(event.error)
        # Each step suppresses its errors, so that the event is logged even if another step fails.
        with ExitStack() as stack:
            if event.propagated is not None:
                call_suppressing_errors(stack.enter_context, event.propagated.enter_states())
            if level == ERROR and sentry.is_in_use():
                call_suppressing_errors(
                    stack.enter_context,
                    sentry.capture_error_event(event.name, _build_log_fields(event), error),
                )
            if is_logged:
                call_suppressing_errors(
                    self._logger.log, level, event.name, _build_log_fields(event), error
                )
            for budget, call in calls:
                call_suppressing_errors(
                    budget.try_call, call, self._logger.handlers.is_shutting_down
                )

    def flush_to_streams(self, backlog: Sequence[Event]) -> None:
        self._logger.handlers.only_streams = True
        try:
            for event in backlog:
                if event.has_listeners and event.name in _LEVELS:
                    log = partial(self._logger.log, _get_log_level(event), event.name)
                    context = event.context or NO_CONTEXT
                    _call_in_event_context(
                        None, context, log, _build_log_fields(event), event.error
                    )
        finally:
            self._logger.handlers.only_streams = False

    def _record_failure(self, event: Event) -> None:
        assert event.job is not None
        description = (
            str(event.details["reason"]) if event.error is None else describe_error(event.error)
        )
        self.recent_failures.append(
            _build_job_fields(event.job)
            | {"event": event.name, "error": truncate_text(description, 300), "at": time.time()}
        )


def _get_log_level(event: Event) -> int:
    is_warning = event.is_summarized or event.details.get("outstanding")
    return WARNING if is_warning else _LEVELS[event.name]


def _build_log_fields(event: Event) -> dict[str, Any]:
    job = event.job
    fields = {} if job is None else _build_job_fields(job)
    if job is not None and not job.spec.is_callback:
        fields["retry_times"] = max(event.attempts - job.deferrals - 1, 0)
        if event.run_seconds is not None:
            fields["elapsed_ms"] = round(event.run_seconds * 1000)
    if job is not None and event.error is not None:
        fields["error"] = describe_error(event.error)
        if not job.spec.is_callback:
            fields["retry_max"] = job.spec.retries
    for name, value in event.details.items():
        fields[name] = truncate_text(value, MAX_TEXT) if isinstance(value, str) else value
    return fields


def _build_job_fields(job: JobRecord) -> dict[str, Any]:
    fields = {"id": job.id, "task": job.spec.path, "preset": job.spec.preset}
    if job.name is not None:
        fields["job_name"] = job.name  # `LogRecord.name` is the logger's name.
    return fields


def _build_tags(spec: TaskSpec, **extra_tags: object) -> dict[str, object]:
    return {"preset": spec.preset, "task": spec.path, **extra_tags}


def _send_signal(signal: TelemetrySignal, measurements: object, metadata: object) -> None:
    if has_receivers(signal):
        call_suppressing_errors(
            lambda: signal.send_robust(None, measurements=measurements, metadata=metadata)
        )


def _send_gauges(depth: int, in_flight: int) -> None:
    _send_signal(signals.queue_depth, {"value": depth}, {})
    _send_signal(signals.queue_in_flight, {"value": in_flight}, {})


def _send_job_signals(event: Event, spec: TaskSpec) -> None:
    name, is_terminal = event.name, event.name in events.TERMINAL_EVENTS
    if not (is_terminal or name in (events.STARTED, events.RETRYING, events.DEFERRED)):
        return
    attempt = _build_tags(spec, attempt=event.attempts)
    failure = "timeout" if isinstance(event.error, JobTimedOut) else "error"
    if name is events.STARTED:
        _send_signal(signals.job_execute_start, {"wait": event.wait_seconds}, attempt)
    elif event.run_seconds is not None:
        is_success = name in (events.COMPLETED, events.DEFERRED)
        signal = signals.job_execute_stop if is_success else signals.job_execute_exception
        _send_signal(signal, {"wait": event.wait_seconds, "duration": event.run_seconds}, attempt)
    if name is events.RETRYING:
        _send_signal(signals.job_retry, {"count": 1}, _build_tags(spec, reason=failure))
    elif name is events.DEFERRED:
        _send_signal(signals.job_retry, {"count": 1}, _build_tags(spec, reason="deferred"))
    elif is_terminal:
        tags = _build_tags(spec, result=_RESULT_TAGS.get(name, failure))
        _send_signal(signals.job_terminal, {"count": 1}, tags)
    _send_gauges(event.depth, event.in_flight)
