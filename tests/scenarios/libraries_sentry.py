"""Scenarios for tests/e2e/libraries/test_sentry.py. This module is also a URLconf."""

import asyncio
import gc
import json
from types import SimpleNamespace

import sentry_sdk
from django.conf import settings
from django.http import HttpResponse
from django.tasks import task
from django.urls import path
from sentry_sdk.transport import Transport
lazy from django.core.wsgi import get_wsgi_application
lazy from django.test import RequestFactory

import ordoq_django as ordoq
from tests.project import tasks


class ExecutionLogTransport(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            tasks.append_log_line(json.dumps(event, default=str))


def initialize_sentry(**options):
    sentry_sdk.init("https://key@localhost/1", transport=ExecutionLogTransport, **options)


@ordoq.ordoq_task
def modify_scope(user_id, should_fail=True):
    sentry_sdk.set_user({"id": user_id})
    sentry_sdk.set_tag(f"set-by-{user_id}", "yes")
    if should_fail:
        raise ValueError(user_id)


@ordoq.ordoq_task
async def sleep_one_minute():
    await asyncio.sleep(60)


@task
def raise_value_error():
    raise ValueError


@ordoq.ordoq_task
def fail_after_request():
    tasks.wait_for_file("go")
    gc.collect()
    raise ValueError


def enqueue_and_log_out(request):
    request.user = SimpleNamespace(pk=7, is_authenticated=True)
    fail_after_request.enqueue()
    request.user = None  # logout() also replaces `request.user`.
    return HttpResponse()


urlpatterns = [path("", enqueue_and_log_out)]


def run_jobs_in_isolation_scope():
    initialize_sentry()
    with sentry_sdk.isolation_scope():
        sentry_sdk.set_tag("request", "7")
        modify_scope.enqueue("eve", should_fail=False)
        modify_scope.using(retry=2).enqueue("ada")
        modify_scope.enqueue("bob")
        sentry_sdk.set_tag("later", "yes")
        ordoq.wait_idle()
        sentry_sdk.capture_message("Captured in the request scope.")


def time_out_sync_and_async_jobs():
    initialize_sentry()
    tasks.record.using(timeout=0.3).enqueue("a", after="go")
    sleep_one_minute.using(timeout=0.3).enqueue()
    ordoq.wait_idle()


def fail_django_task_and_drop_job():
    initialize_sentry()
    raise_value_error.enqueue()
    ordoq.wait_idle()
    modify_scope.using(delay=3600).enqueue("later")


def fail_job_after_request_ends():
    if sentry_sdk.VERSION.startswith("2."):
        initialize_sentry(send_default_pii=True)
    else:
        initialize_sentry(data_collection={"user_info": True})
    settings.ROOT_URLCONF = __name__
    environ = RequestFactory().get("/").environ
    get_wsgi_application()(environ, lambda *_: None).close()
    (settings.PROJECT_DIRECTORY / "go").touch()
    ordoq.wait_idle()
