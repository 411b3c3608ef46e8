"""Forwards a job to the `TASKS` alias that is set in its preset."""

from collections.abc import Callable
from contextvars import copy_context
from datetime import timedelta
from typing import Any

from django.tasks import Task, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.utils import timezone

from ..config.options import UnsetRetryOn, dump_stored_options
from ..context.propagation import PropagatedContext
from ..core.errors import InvalidJob, SerializationError
from ..core.policy import Priority
from ..core.records import JobRecord
from ..execution.definition import find_import_error
from ..serialization import codec
from ..serialization.class_paths import ExceptionTypeMatcher
from ..serialization.context import dump_propagated
from ..serialization.envelope import JobInputs, build_envelope
from . import celery
from .arguments import normalize_arguments
from .payload import write_payload


def build_backend_task(
    backend: BaseTaskBackend,
    func: Callable[..., Any],
    preset: str,
    priority: int,
    delay: float,
    takes_context: bool = False,
) -> Task[..., Any]:
    """Return an instance of `backend.task_class`, whose constructor validates the task."""
    run_after = timezone.now() + timedelta(seconds=delay) if delay > 0 else None
    priority, run_after = celery.translate_options(backend, priority, run_after)
    return backend.task_class(
        func=func,
        backend=backend.alias,
        # Django treats an empty `QUEUES` as allowing any queue name.
        queue_name=preset if not backend.queues or preset in backend.queues else "default",
        priority=priority if backend.supports_priority else 0,
        run_after=run_after,
        takes_context=takes_context,
    )


def _convert_to_django_priority(priority: int) -> int:
    """Map `priority` to Django's scale, preserving order. `Priority.NORMAL` maps to 0."""
    if priority <= Priority.NORMAL:
        return (Priority.NORMAL - priority) * 25
    return Priority.NORMAL - priority


class TaskForwardingTarget:
    def __init__(self, alias: str, run_job: Callable[..., object]) -> None:
        self.alias = alias
        self._run_job = run_job

    def prepare_job(self, job: JobRecord, delayed: bool) -> None:
        spec = job.spec
        if spec.unserializable_reason is not None and (
            spec.has_callbacks or spec.retry_on or find_import_error(spec.path, spec.func)
        ):
            raise InvalidJob(
                f"{spec.path} may be forwarded to a durable backend, but "
                f"{spec.unserializable_reason}. Give the task a unique module-level name, and set "
                "callable options in its decorator."
            )
        if (delayed or spec.backoff) and not task_backends[self.alias].supports_defer:
            raise InvalidJob(
                f"TASKS[{self.alias!r}] does not support run_after, so {spec.path} cannot have "
                "a delay or a backoff. Remove the option, or use another backend."
            )
        normalize_arguments(job)
        try:
            with codec.is_validating_only.set(True):
                dump_propagated(job.propagated)
        except SerializationError as error:
            raise InvalidJob(
                f"{spec.path} may be forwarded to a durable backend, but its context cannot be "
                f"serialized: {error}. Use strings, numbers, saved model instances and ZoneInfo."
            ) from None

    def send(self, job: JobRecord, propagated: PropagatedContext, delay: float) -> str:
        # `propagated` holds the arguments, and the job's context variables are not forwarded.
        envelope = build_envelope(job, JobInputs((), {}, copy_context(), propagated))
        spec, names = job.spec, ("preset", "priority", "timeout", "backoff", "retry_on")
        # This format has every option as it was resolved at `enqueue()`.
        options = {name: getattr(spec, name) for name in names} | {"retry": spec.retries}
        if isinstance(spec.retry_on, UnsetRetryOn):
            options["retry_on"] = ExceptionTypeMatcher(spec.retry_on.names)
        envelope = envelope._replace(id=job.id, options=dump_stored_options(options))
        priority = _convert_to_django_priority(job.priority)
        task = build_backend_task(
            task_backends[self.alias], self._run_job, spec.preset, priority, delay
        )
        return str(task.enqueue(write_payload(envelope, self.alias)).id)
