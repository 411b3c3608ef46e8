"""The task that a durable backend's worker runs for a forwarded job.

Stored jobs refer to `run_job` by its dotted path, so it must never be moved or renamed.
"""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, cast

from django.tasks import Task

from .._internals.django import create_unvalidated_class
from ..config.options import get_callable_options, parse_stored_options
from ..core.errors import InvalidJob
from ..core.job import Job
from ..core.records import EXTERNAL, JobRecord, JobState
from ..execution import definition
from ..forwarding.payload import read_payload
from ..forwarding.target import TaskForwardingTarget
from ..lifecycle import current
from ..serialization.envelope import apply_envelope
from ..serialization.validation import NotLoadableError


def create_forwarding_target(alias: str) -> TaskForwardingTarget:
    return TaskForwardingTarget(alias, run_job.func)


def _create_unvalidated_task(func: Callable[..., Any]) -> Task[..., Any]:
    """Wrap `func` without `@task`, which would validate it against the default backend."""
    return cast("Task[..., Any]", create_unvalidated_class(Task)(func=func))


@_create_unvalidated_task
def run_job(stored: object) -> dict[str, str]:
    """Run one attempt with Ordoq's timeout and safeguards. A retry is enqueued as a new job."""
    envelope, alias = read_payload(stored)
    task = definition.find_task(envelope.task)
    runtime = current.get_runtime()
    stored_options = parse_stored_options(envelope.options, runtime.config.limits.max_timeout)
    spec = runtime.resolve_spec(
        task.func,
        task.path,
        get_callable_options(task.options) | stored_options,
        kind=EXTERNAL,
        forwarding_target=create_forwarding_target(alias),
    )
    queue = runtime.queue
    record = JobRecord(queue, spec, (), queue.clock())
    try:
        apply_envelope(record, envelope, runtime.enqueuer.context_capturer)
    except NotLoadableError as error:
        raise InvalidJob(f"This release cannot load the job of {task.path}: {error}.") from None
    record.context = copy_context()  # The job inherits what the engine's worker has set.
    record.propagated = record.propagated._replace(
        encoded_arguments=envelope.arguments, encoded_states=envelope.context["states"]
    )
    job: Job[Any] = Job(record)
    queue.run_external_job(record)
    if job.state is not JobState.HANDED_OFF:
        job.result()
    return {"id": job.id, "state": str(job.state)}
