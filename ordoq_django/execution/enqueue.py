"""Builds a job from an `enqueue()` call and submits it to the queue."""

import threading
import time
import weakref
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import replace
from datetime import UTC, datetime
from logging import DEBUG
from typing import Any, NamedTuple, Protocol

from .._internals.db import is_in_autocommit
from ..context.propagation import ContextCapturer, has_variables
from ..core.current import current_attempt
from ..core.errors import InvalidJob, OrdoqError, ShuttingDown
from ..core.inline import InlineQueue
from ..core.job import DuplicateName, Job
from ..core.queue import Queue
from ..core.records import JobRecord, TaskSpec
from ..serialization.envelope import fetch_instances_when_due
from ..serialization.originals import capture_keys, detach_deleted_instances
from ..serialization.saved_rows import IMMUTABLE_TYPES
from ..signals import TelemetrySignal
from ..telemetry.dispatcher import EventDispatcher
from ..transaction_guard import TransactionAborted
from . import arguments, connections, transactions
from .connections import this_thread
from .scopes import current_scope


class EnqueueOptions(NamedTuple):
    """The per-call options of `using()`, and the Tasks backend's `prepare` hook."""

    name: str | None = None
    delay: float | datetime = 0.0
    wait: float = 0.0
    prepare: Callable[[JobRecord], object] | None = None  # Called with the job before admission.


_NO_OPTIONS = EnqueueOptions()


class JobSaver(Protocol):
    """Inserts the rows of jobs with `store="always"`."""

    def persist_job(self, job: JobRecord) -> bool:
        """Insert the row of `job`. Return True if this process should also admit the job."""

    def handle_rejection(self, job: JobRecord, error: OrdoqError) -> bool:
        """Return True if `job` stays queued in the database despite the local rejection."""


class Enqueuer:
    def __init__(
        self,
        queue: Queue,
        dispatcher: EventDispatcher,
        context_capturer: ContextCapturer,
        saver: JobSaver,
        *,
        testing: bool,
        can_delay: bool,
        can_forward: bool,
    ) -> None:
        self._queue = queue
        self._clock = queue.clock
        self._dispatcher = dispatcher
        self._is_logged = dispatcher.is_enabled
        self.context_capturer = context_capturer
        self._saver = saver
        self._testing = testing
        # Without threads no job is stored, so a test would not see the effect of the codec.
        self._reloads_all_delayed_arguments = isinstance(queue, InlineQueue)
        self._can_delay = can_delay
        self._can_forward = can_forward

    def enqueue(
        self,
        spec: TaskSpec,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: EnqueueOptions | None,
    ) -> Job[Any]:
        """Admit a job and return its handle, or report the rejection and raise it."""
        queue, context = self._queue, copy_context()
        job = JobRecord(queue, spec, args, self._clock())
        handle: Job[Any] = Job(job)
        try:
            values = args
            if kwargs:
                job.kwargs, values = kwargs, (*args, *kwargs.values())
            for value in values:
                if type(value) not in IMMUTABLE_TYPES:
                    self._inspect_arguments(job, values)
                    break
            if self.context_capturer.bare_context != context:
                self._capture_context(job, context)
            if options is not None or spec.has_admission_rules or self._testing:
                job.handle = weakref.ref(handle)
                self._apply_options(job, options or _NO_OPTIONS)
                if spec.store == "always" and not self._saver.persist_job(job):
                    return handle
            for connection in this_thread.connections:
                if not is_in_autocommit(connection):
                    transactions.hold_until_commit(queue, job, connection)
            queue.submit_job(job, 0.0 if options is None else options.wait)
        except OrdoqError as error:
            if spec.store == "always" and self._saver.handle_rejection(job, error):
                return handle
            if isinstance(error, DuplicateName) and spec.on_duplicate == "ignore":
                return error.job
            queue.count_rejection(error.code)
            self._dispatcher.dispatch_rejected(spec, options and options.name, error)
            raise
        if TelemetrySignal.in_use or self._is_logged(DEBUG):
            try:
                self._dispatcher.dispatch_enqueued(job, queue.get_gauges())
            except TransactionAborted:
                queue.dispatch(job)  # With `on_commit=False`, the job runs despite the rollback.
                raise
        if queue.needs_dispatch or spec.has_admission_rules:
            queue.dispatch(job)
        return handle

    def can_enqueue_on_loop(self, spec: TaskSpec, options: EnqueueOptions | None) -> bool:
        """Return True if `enqueue()` is safe on an event loop: it would not block, miss a
        transaction or thread-local state, or call a handler that may query the database."""
        if spec.store == "always" or spec.forwarding_target or (options and options.wait):
            return False
        return not (
            self.context_capturer.reads_threads
            or TelemetrySignal.in_use
            or self._is_logged(DEBUG)
            or not self._queue.can_admit_without_checks
            or connections.is_any_in_transaction(
                include_ordoq_threads=current_attempt.get() is not None
            )
        )

    def _inspect_arguments(self, job: JobRecord, values: tuple[object, ...]) -> None:
        may_have_request_body = self._testing or bool(arguments.requests_with_bodies)
        instances = arguments.check_arguments(values, inspect_objects=may_have_request_body)
        if connections.is_in_transaction():  # A deletion that sends signals is always in one.
            job.args, job.kwargs = detach_deleted_instances((job.args, job.kwargs))
        if instances:
            job.captured_keys = capture_keys(instances)
        may_be_stored_later = self._queue.store is not None and job.spec.store == "auto"
        job.has_containers = may_be_stored_later or bool(instances or job.spec.on_failure)

    def _prepare_delayed_arguments(self, job: JobRecord) -> None:
        if not IMMUTABLE_TYPES.issuperset(map(type, (*job.args, *job.kwargs.values()))):
            fetch_instances_when_due(job, is_testing=self._reloads_all_delayed_arguments)

    def _capture_context(self, job: JobRecord, context: Context) -> None:
        if (parent := current_attempt.get()) is not None:
            if parent.job.queue.is_discarded:
                raise ShuttingDown(
                    "Cannot enqueue: the test that started the current job has ended."
                )
            # Otherwise the job's context would keep the parent attempt alive.
            for variable in (current_attempt, current_scope):
                context.run(variable.set, None)
        if has_context_variables := has_variables(context):
            job.context = context
        job.propagated = self.context_capturer.capture(context, has_context_variables)

    def _apply_options(self, job: JobRecord, options: EnqueueOptions) -> None:
        if self._testing:
            # A live server's thread shares the test's connection.
            connections.refresh_connections()
        job.name, delay, forwarding_target = options.name, options.delay, job.spec.forwarding_target
        if options.name is not None:
            if job.spec.on_duplicate != "raise":
                job.name = self.context_capturer.qualify_with_tenant(options.name)
            job.enqueued_by = threading.get_ident()
            if job.spec.on_duplicate == "replace":
                # At most 15 digits, so that every process reads the same value from the database.
                job.replaces_at = round(time.time(), 5)
        elif job.spec.needs_name:
            raise InvalidJob("on_duplicate requires a job name. Add name= to using().")
        if isinstance(delay, datetime):
            delay = (delay - datetime.now(UTC)).total_seconds()
        if delay > 0:
            job.ready_at, job.has_delay = self._clock() + delay, True
            if not self._can_delay:
                job.spec = _require_forwarding(job.spec)
        if forwarding_target is not None:
            forwarding_target.prepare_job(job, delay > 0)
            if not self._can_forward:
                job.spec = replace(job.spec, forwarding_target=None, runs_locally=True)
        if job.has_delay and forwarding_target is None and job.spec.task_reference is None:
            self._prepare_delayed_arguments(job)
        if options.prepare is not None:
            options.prepare(job)


def _require_forwarding(spec: TaskSpec) -> TaskSpec:
    if spec.forwarding_target is None:
        raise InvalidJob(
            "Jobs run in the caller here (see ORDOQ_EAGER), so a job cannot be delayed. "
            "Remove the delay, or give its preset a 'backend' or a 'fallback'."
        )
    return replace(spec, runs_locally=False)
