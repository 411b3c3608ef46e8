"""A span for each attempt, continuing the enqueuer's trace.

ORDOQ_CONTEXT = ["ordoq_django.contrib.opentelemetry.spans"]
"""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace

from ..context.carriers import ContextFactory
from ..core.current import current_attempt
from ..core.errors import JobInterrupted
from ..core.retries import Retry
from ..serialization.class_paths import get_import_path

_tracer = trace.get_tracer("ordoq_django")


def spans() -> ContextFactory:
    return _trace_attempt  # The trace context is propagated like any other context variable.


@contextmanager
def _trace_attempt() -> Iterator[None]:
    attempt = current_attempt.get()
    if attempt is None or attempt.job.spec.is_callback:
        yield
        return
    job = attempt.job
    with _tracer.start_as_current_span(
        f"process {job.spec.path}",
        kind=trace.SpanKind.CONSUMER,
        attributes={
            "messaging.system": "ordoq",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": job.spec.path,
            "messaging.message.id": job.id,
            "ordoq.task": job.spec.path,
            "ordoq.preset": job.spec.preset,
            "ordoq.attempt": attempt.number,
        },
        # Either option would export the error message, which can contain the job's arguments.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        error_type = None
        try:
            yield
        except Retry:
            raise
        except BaseException as error:
            error_type = _get_error_type(type(error))
            raise
        finally:
            if attempt.interruption is not None:
                error_type = _get_error_type(JobInterrupted)  # Even if the task returned normally.
            if error_type is not None:
                span.set_attribute("error.type", error_type)
                span.set_status(trace.StatusCode.ERROR)


def _get_error_type(error_class: type[BaseException]) -> str:
    """Return the qualified name, in the form that OpenTelemetry's SDK gives `exception.type`."""
    return get_import_path(error_class).removeprefix("builtins.")
