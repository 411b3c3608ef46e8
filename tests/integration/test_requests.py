"""Tests the backpressure middleware, and the propagation of request ids and traces to jobs."""

import json

import pytest
import structlog
from asgiref.sync import async_to_sync
from django.http import HttpResponse
from django.urls import path
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import ordoq_django as ordoq
from tests.support import TEST_TIMEOUT, call_function, do_nothing, raise_error
from tests.support.task_backends import ENGINE, ORDOQ, stored

task_logs = structlog.testing.LogCapture()


def write_task_log():
    processors = [structlog.contextvars.merge_contextvars, task_logs]
    structlog.wrap_logger(None, processors=processors).info("working")


def enqueue_from_sync_view(request):
    call_function.enqueue(write_task_log)
    return HttpResponse(structlog.contextvars.get_contextvars().get("request_id"))


async def enqueue_from_async_view(request):
    await call_function.aenqueue(write_task_log)
    return HttpResponse(structlog.contextvars.get_contextvars().get("request_id"))


urlpatterns = [
    path("sync", enqueue_from_sync_view),
    path("async", enqueue_from_async_view),
    path("bug", lambda _: raise_error()),
]


@pytest.fixture(params=["sync", "async"])
def get_response(request, settings, client, async_client):
    settings.ROOT_URLCONF = __name__
    send = client.get if request.param == "sync" else async_to_sync(async_client.get)
    return lambda name=request.param, **options: send(f"/{name}", **options)


def fill_queue():
    call_function.using(delay=3600).enqueue(do_nothing)


@pytest.mark.parametrize("cause_rejection", [fill_queue, ordoq.close_gate, ordoq.drain])
def test_rejection_returns_503_and_logs_only_warning(
    settings, get_response, cause_rejection, caplog
):
    settings.MIDDLEWARE = ["ordoq_django.contrib.middleware.BackpressureMiddleware"]
    settings.ORDOQ_MAX_QUEUED = 1
    cause_rejection()
    response = get_response()
    assert (response.status_code, response["Retry-After"]) == (503, "5")
    assert [record.levelname for record in caplog.records if record.name == "django.request"] == [
        "WARNING"
    ]
    with pytest.raises(ValueError, match="boom"):
        get_response("bug")


def test_request_id_is_propagated_to_task_logs_and_events(settings, get_response, log):
    settings.MIDDLEWARE = ["django_structlog.middlewares.RequestMiddleware"]
    request_id = get_response().text
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert (
        task_logs.entries.pop()["request_id"]
        == log.get_single_record("task.completed").request_id
        == request_id
    )


@ordoq.ordoq_task
def return_none():
    pass


@pytest.fixture(scope="session")
def exporter():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


@pytest.fixture
def get_spans(settings, exporter):
    settings.ORDOQ_CONTEXT = ["ordoq_django.contrib.opentelemetry.spans"]
    exporter.clear()

    def get_finished_job_spans(task=call_function):
        assert ordoq.wait_idle(TEST_TIMEOUT)
        return [
            span for span in exporter.get_finished_spans() if span.name == f"process {task.path}"
        ]

    return get_finished_job_spans


def test_job_span_is_child_of_request_span(get_spans, get_response):
    with trace.get_tracer(__name__).start_as_current_span("request") as request:
        get_response()
    (span,) = get_spans()
    assert (span.context.trace_id, span.parent) == (request.context.trace_id, request.context)
    assert span.status.is_ok


def test_each_attempt_has_span_without_sensitive_attributes(get_spans):
    job = call_function.using(retry=1, name="secret").enqueue(raise_error)
    tags = {"ordoq.task": call_function.path, "ordoq.preset": "default", "error.type": "ValueError"}
    tags |= {
        "messaging.system": "ordoq",
        "messaging.message.id": job.id,
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": call_function.path,
    }
    assert [dict(span.attributes) for span in get_spans()] == [
        tags | {"ordoq.attempt": attempt} for attempt in (1, 2)
    ]
    assert not any(
        span.events or span.status.description or span.status.is_ok for span in get_spans()
    )


def test_forwarded_job_has_span_in_engine_worker(get_spans, settings):
    settings.TASKS = {"default": ORDOQ, "db": ENGINE}
    settings.ORDOQ_PRESETS = {"durable": {"backend": "db"}}
    job = return_none.using(preset="durable").enqueue()
    assert ordoq.wait_idle(TEST_TIMEOUT)
    (result,) = stored
    result.task.call(*result.args)
    (span,) = get_spans(return_none)
    assert span.attributes["messaging.message.id"] == job.id


def test_span_has_qualified_error_type(get_spans):
    call_function.enqueue(json.loads, "{")
    (span,) = get_spans()
    assert span.attributes["error.type"] == "json.decoder.JSONDecodeError"
