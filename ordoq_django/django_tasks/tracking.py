"""Synchronizes a `@task`'s result with its job, and sends Django's task signals."""

import socket
import traceback
from collections.abc import Callable, Coroutine
from functools import partial
from logging import DEBUG, INFO
from types import CoroutineType
from typing import Any

from asgiref.sync import sync_to_async
from django.tasks import TaskContext, TaskResultStatus, signals
from django.tasks.base import TaskError
from django.utils.json import normalize_json

from .._internals.django import get_builtin_receiver, get_tasks_logger, has_only_receiver
from ..core import events
from ..core.current import current_attempt, raise_if_interrupted
from ..core.errors import JobCancelled, JobTimedOut
from ..core.records import Attempt, Event, JobRecord
from ..serialization.class_paths import get_import_path
from ..telemetry.logs import has_active_handler
from .backport import get_backport_signals
from .results import ResultCache, TaskRecord, estimate_size

_MAX_ERRORS = 100
_MAX_TRACEBACK_LENGTH = 20_000
_HOST = socket.gethostname()[:40]
_SUCCESSFUL, _FAILED = TaskResultStatus.SUCCESSFUL, TaskResultStatus.FAILED


class TaskSignal:
    """One of Django's three task signals, and the corresponding signal of the backport."""

    def __init__(self, name: str, level: int) -> None:
        self._name = name
        self._level = level
        self._signal = getattr(signals, name)
        self._builtin_receiver = get_builtin_receiver(signals, name)

    def _get_backport_signal(self) -> Any:
        """Return the backport's signal if it has a receiver besides the built-in one.

        The built-in receiver alone would only duplicate Django's log records.
        """
        module = get_backport_signals()
        backport_signal = getattr(module, self._name, None)
        has_listeners = backport_signal and not has_only_receiver(
            backport_signal, get_builtin_receiver(module, self._name)
        )
        return backport_signal if has_listeners else None

    def has_listeners(self) -> bool:
        """Return True if sending the signal would have any effect.

        Sending needs a `TaskResult`, which costs more than the job. Django's receiver only logs.
        """
        return (
            has_active_handler(get_tasks_logger(signals), self._level)
            or not has_only_receiver(self._signal, self._builtin_receiver)
            or self._get_backport_signal() is not None
        )

    def send(self, sender: type, task_result: object) -> None:
        for signal in filter(None, (self._signal, self._get_backport_signal())):
            signal.send_robust(sender, task_result=task_result)


task_enqueued = TaskSignal("task_enqueued", DEBUG)
_task_started = TaskSignal("task_started", INFO)
_task_finished = TaskSignal("task_finished", INFO)


def run_attempt(*args: Any, **kwargs: Any) -> Any:
    """Run the current attempt through its `Tracker`. Every `@task` job has this function."""
    attempt = current_attempt.get()
    assert attempt is not None
    observers = attempt.job.observers
    # If the attempt is not interrupted, the job had not ended, so `observers` is intact.
    if attempt.interruption is not None:
        raise_if_interrupted(attempt)
    tracker = observers[0]
    assert isinstance(tracker, Tracker)
    return tracker.run_task(attempt, args, kwargs)


def _build_task_error(error: BaseException, text: str) -> TaskError:
    return TaskError(
        exception_class_path=get_import_path(type(error)), traceback=text[-_MAX_TRACEBACK_LENGTH:]
    )


class Tracker:
    """Observes a job and updates its `TaskRecord`.

    `handle_event()` runs under the queue's lock, so the attempt does slow work and runs user code
    beforehand.
    """

    __slots__ = (
        "_error",
        "_has_finish_listeners",
        "_held_job",
        "_record",
        "_results",
        "_sender",
        "_value_size",
    )

    def __init__(self, sender: type, record: TaskRecord, results: ResultCache) -> None:
        self._sender = sender
        self._record = record
        self._results = results
        self._error: TaskError | None = None
        self._has_finish_listeners = True
        self._value_size = 0
        self._held_job: JobRecord | None = None

    def observe_job(self, job: JobRecord) -> None:
        job.observers = (self,)

    def observe_and_hold_job(self, job: JobRecord) -> None:
        self.observe_job(job)
        job.pending_commits, self._held_job = (*job.pending_commits, self), job

    def release_job(self) -> None:
        job, self._held_job = self._held_job, None
        if job is not None:
            job.queue.release_hold(job, self)

    # Called during the attempt

    def run_task(self, attempt: Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _task_started.has_listeners():
            if attempt.job.spec.on_loop:
                return self._send_started_and_call(attempt, args, kwargs)
            self._send_started_signal(attempt)
        return self._call_function(attempt, args, kwargs)

    async def _send_started_and_call(
        self, attempt: Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # A receiver may run queries or block the event loop.
        await sync_to_async(self._send_started_signal)(attempt)
        return self._call_function(attempt, args, kwargs)

    def _call_function(
        self, attempt: Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        record = self._record
        if record.task.takes_context:
            args = (TaskContext(task_result=record.build_result()), *args)
        try:
            value = record.task.func(*args, **kwargs)
            if type(value) is CoroutineType:
                return self._await_result(attempt, value)
            return self._record_return_value(value)
        except BaseException as error:
            self._record_exception(attempt, error)
            raise

    def _send_started_signal(self, attempt: Attempt) -> None:
        send = partial(_task_started.send, self._sender, self._record.build_result())
        attempt.job.queue.run_with_timeout_suspended(attempt, send)

    async def _await_result(self, attempt: Attempt, coroutine: Coroutine[Any, Any, Any]) -> Any:
        try:
            return self._record_return_value(await coroutine)
        except BaseException as error:
            self._record_exception(attempt, error)
            raise

    def _record_return_value(self, value: object) -> object:
        self._has_finish_listeners = _task_finished.has_listeners()
        if value is not None:
            value = normalize_json(value)
            self._value_size = estimate_size(value)
        return value

    def _record_exception(self, attempt: Attempt, error: BaseException) -> None:
        if attempt.interruption is None:
            self._error = _build_task_error(error, "".join(traceback.format_exception(error)))

    # Called under the queue's lock

    def get_metadata(self) -> dict[str, object]:
        record, task = self._record, self._record.task
        times = {
            "run_after": task.run_after,
            "enqueued_at": record.enqueued_at,
            "started_at": record.started_at,
            "last_attempted_at": record.last_attempted_at,
        }
        timestamps = {name: time and time.timestamp() for name, time in times.items()}
        return {"priority": task.priority, "queue_name": task.queue_name, **timestamps}

    def handle_event(self, event: Event) -> Callable[[], object] | None:
        record = self._record
        assert event.job is not None
        if not record.id:  # The event occurred before `enqueue()` returned.
            record.id = event.job.id
        if event.name is events.STARTED:
            self._results.records[record.id] = record
            record.last_attempted_at = now = record.get_current_time()
            record.started_at = record.started_at or now
            record.worker_ids.append(f"{_HOST}:{event.job.queue.ids.origin}")
            record.is_running = True
        elif event.name is events.START_DENIED:
            record.is_running = False
            del record.worker_ids[-1:]
        elif event.name is events.DEFERRED:
            record.is_running, self._error = False, None
        elif event.name is events.RETRYING:
            record.is_running = False
            if event.error is not None:
                self._add_error(event.error)
        elif event.name in events.TERMINAL_EVENTS:
            return self._finish_record(event, event.job)
        return None

    def _add_error(self, error: BaseException) -> None:
        task_error, self._error = self._error, None
        if task_error is None or isinstance(error, (JobTimedOut, JobCancelled)):
            # `str(error)` could run user code.
            string_args = [text for text in error.args if type(text) is str]
            task_error = _build_task_error(
                error, f"{type(error).__name__}: {' '.join(string_args)}\n"
            )
        self._record.errors = [*self._record.errors[1 - _MAX_ERRORS :], task_error]

    def _finish_record(self, event: Event, job: JobRecord) -> Callable[[], object] | None:
        record, name, error = self._record, event.name, event.error
        record.finished_at = record.get_current_time()
        if name is events.COMPLETED:
            record.return_value = job.result_value
            record.json_size += self._value_size
            record.outcome = _SUCCESSFUL
        elif name is events.HANDED_OFF:
            record.moved_to = (str(event.details["backend"]), str(job.result_value))
        else:
            if error is None:
                error = JobCancelled(
                    f"The task was {events.TERMINAL_EVENTS[name]}: {job.result_value}."
                )
            # Otherwise the error has already been recorded.
            if not (name is events.RETRY_FAILED and event.run_seconds is None):
                self._add_error(error)
            record.outcome = _FAILED
        self._results.add_finished(record)

        # Django logs every failed `task_finished` as an error, and a rollback is not an error.
        if record.moved_to or (name is events.CANCELLED and not event.attempts):
            return None
        return (
            partial(self._send_finished_signal, error)
            if error is not None or self._has_finish_listeners
            else None
        )

    # Called on the report thread, outside the lock

    def _send_finished_signal(self, error: BaseException | None) -> None:
        result = self._record.build_result()
        if error is None:
            _task_finished.send(self._sender, result)
            return
        original_traceback = error.__traceback__
        try:
            raise error  # Django's receiver reads `sys.exc_info()`.
        except BaseException:
            error.__traceback__ = original_traceback
            _task_finished.send(self._sender, result)
