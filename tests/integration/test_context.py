import asyncio
import contextvars
import functools
import sys
import threading
from contextlib import contextmanager

import pytest
from asgiref.local import Local
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django import forms
from django.core.cache import caches
from django.core.files import File
from django.core.files.uploadedfile import SimpleUploadedFile
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation
from django.utils.datastructures import MultiValueDict
from django.utils.functional import SimpleLazyObject

import ordoq_django as ordoq
from tests.support import TEST_TIMEOUT, call_function, do_nothing, raise_error

variable = contextvars.ContextVar("variable", default="unset")
tenant = threading.local()


def read_context():
    return translation.gettext("Monday"), timezone.get_current_timezone_name(), variable.get()


async def read_context_async():
    return read_context()


@pytest.fixture(autouse=True)
def single_worker(settings):
    settings.ORDOQ_WORKERS = 1


@pytest.mark.parametrize("func", [read_context, read_context_async])
def test_job_inherits_enqueuer_context_and_next_job_gets_defaults(func):
    def enqueue_in_request():
        variable.set("request value")
        with translation.override("fr"), timezone.override("Asia/Tokyo"):
            return call_function.enqueue(func)

    ordoq.pause()  # The pause makes the job start after the request has ended.
    request_job, next_job = (
        contextvars.Context().run(enqueue_in_request),
        call_function.enqueue(func),
    )
    ordoq.resume()
    assert request_job.result(TEST_TIMEOUT) == ("lundi", "Asia/Tokyo", "request value")
    assert next_job.result(TEST_TIMEOUT) == ("Monday", "UTC", "unset")


@pytest.mark.parametrize("is_eager", [False, True])
def test_context_changes_in_attempt_do_not_leak(settings, is_eager):
    settings.ORDOQ_EAGER = is_eager
    observed_values = []

    def modify_context_and_fail():
        observed_values.append(read_context())
        translation.activate("de")
        timezone.activate("Europe/Berlin")
        variable.set("job value")
        raise_error()

    with translation.override("fr"), timezone.override("Asia/Tokyo"):
        for _ in range(2):
            call_function.using(retry=1).enqueue(modify_context_and_fail)
        assert ordoq.wait_idle(TEST_TIMEOUT)
        assert {*observed_values, read_context()} == {("lundi", "Asia/Tokyo", "unset")}


def test_cache_client_and_asgiref_locals_are_not_inherited():
    local = Local()
    local.value = "request value"
    request_cache = caches["default"]
    job_cache, has_value = call_function.enqueue(
        lambda: (caches["default"], hasattr(local, "value"))
    ).result(TEST_TIMEOUT)
    assert (job_cache is request_cache, has_value) == (False, False)


def test_cache_used_by_job_is_closed():
    close_calls = []
    call_function.enqueue(
        lambda: setattr(caches["default"], "close", lambda: close_calls.append(1))
    ).result(TEST_TIMEOUT)
    assert close_calls == [1]


@pytest.mark.parametrize("uses_thread_sensitive_context", [False, True])
def test_job_does_not_use_request_executor(uses_thread_sensitive_context):
    def get_sync_thread_id():  # A library that a task calls can start such a private event loop.
        return asyncio.run(sync_to_async(threading.get_ident)())

    async def get_thread_ids():
        async with ThreadSensitiveContext():
            sync_thread_id = await sync_to_async(threading.get_ident)()
            return sync_thread_id, await (await call_function.aenqueue(get_sync_thread_id))

    request_thread_id, job_thread_id = (
        asyncio.run(get_thread_ids())
        if uses_thread_sensitive_context
        else async_to_sync(get_thread_ids)()
    )
    assert request_thread_id != job_thread_id


def capture_tenant():
    name = getattr(tenant, "name", None)

    @contextmanager
    def enter_tenant():
        tenant.name = name
        try:
            yield
        finally:
            del tenant.name

    return enter_tenant


def test_carrier_applies_to_each_attempt_and_callback(settings):
    settings.ORDOQ_CONTEXT = [f"{__name__}.capture_tenant"]
    observed_values = []

    def record_tenant(*_):
        observed_values.append(tenant.name)
        assert len(observed_values) > 1

    for tenant.name in ("a", None):
        call_function.using(retry=1, callback=record_tenant).enqueue(record_tenant)
        assert ordoq.wait_idle(TEST_TIMEOUT)
    assert observed_values == ["a", "a", "a", None, None]


def test_job_uses_force_script_name_as_script_prefix(settings):
    settings.FORCE_SCRIPT_NAME = "/shop"
    assert call_function.enqueue(get_script_prefix).result(TEST_TIMEOUT) == "/shop/"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda file: file,
        lambda file: [1, file],
        lambda file: {"files": MultiValueDict({"a": [file]})},
    ],
)
def test_uploaded_file_argument_is_rejected(wrap):
    value = wrap(SimpleUploadedFile("a.txt", b"a"))
    for enqueue in (
        lambda: call_function.enqueue(do_nothing, value),
        lambda: call_function.enqueue(func=value),
    ):
        with pytest.raises(ordoq.InvalidJob, match=r"closes it with the response\. Save it first"):
            enqueue()


def test_other_arguments_are_passed_by_reference_without_evaluation():
    circular = []
    circular.append(circular)
    for value in (circular, SimpleLazyObject(raise_error)):
        assert call_function.enqueue(id, value).result(TEST_TIMEOUT) == id(value)


class TestAsyncTasks:
    def test_timeout_raises_cancelled_error(self):
        cancelled = threading.Event()

        async def sleep_past_timeout():
            ordoq.touch(0.05)
            try:
                await asyncio.sleep(TEST_TIMEOUT * 2)
            except asyncio.CancelledError:
                cancelled.set()

        with pytest.raises(ordoq.JobTimedOut):
            call_function.enqueue(sleep_past_timeout).result(TEST_TIMEOUT)
        assert cancelled.wait(TEST_TIMEOUT)

    def test_task_blocking_event_loop_does_not_stall_others(self, blocker):
        async def block_loop():
            blocker()

        job = call_function.enqueue(block_loop)
        blocker.wait()
        job.cancel()
        assert call_function.enqueue(asyncio.sleep, 0, "done").result(TEST_TIMEOUT) == "done"

    def test_coroutine_from_sync_decorator_is_awaited(self):
        @ordoq.ordoq_task
        @functools.wraps(read_context_async)
        def return_coroutine():
            return read_context_async()

        assert return_coroutine.enqueue().result(TEST_TIMEOUT) == ("Monday", "UTC", "unset")

    def test_pending_subtasks_are_cancelled_and_loop_is_reused(self):
        async def start_subtask():
            return asyncio.create_task(asyncio.sleep(TEST_TIMEOUT * 2))

        first, second = (
            call_function.enqueue(start_subtask).result(TEST_TIMEOUT) for _ in range(2)
        )
        assert first.cancelled()
        assert first.get_loop() is second.get_loop()

    def test_system_exit_in_subtask_does_not_stop_loop(self):
        async def raise_system_exit():
            sys.exit(1)

        async def await_subtask():
            await asyncio.create_task(raise_system_exit())

        with pytest.raises(RuntimeError, match="SystemExit"):
            call_function.enqueue(await_subtask).result(TEST_TIMEOUT)
        assert call_function.enqueue(asyncio.sleep, 0, "done").result(TEST_TIMEOUT) == "done"


class Wrapper:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class UploadForm(forms.Form):
    file = forms.FileField()


@pytest.mark.parametrize(
    "wrap_upload",
    [
        lambda request: request,
        lambda request: UploadForm(request.POST, request.FILES),
        lambda request: Wrapper([Wrapper(request.FILES["file"])]),
        lambda request: File(request.FILES["file"]),
        lambda request: request.FILES["file"].chunks(),
        lambda request: functools.partial(len, request.FILES["file"]),
        lambda request: (lambda upload: lambda: upload)(request.FILES["file"]),
    ],
)
def test_object_containing_uploaded_file_is_rejected(rf, wrap_upload):
    request = rf.post("/", {"file": SimpleUploadedFile("a.txt", b"a")})
    with pytest.raises(ordoq.InvalidJob, match="Save it first"):
        call_function.enqueue(id, wrap_upload(request))


def test_request_body_is_read_at_enqueue(rf):
    request = rf.post("/", b"payload", content_type="application/json")
    job = call_function.using(delay=0.05).enqueue(
        lambda wrapper: wrapper.value.body, Wrapper(request)
    )
    request.environ["wsgi.input"].read()  # A server drains the input before the next request.
    assert job.result(TEST_TIMEOUT) == b"payload"


def test_form_with_upload_during_request_is_rejected(project):
    project.run_scenario("integration_scripts.enqueue_form_with_upload")
    assert project.completed_labels == ["rejection"]


thread_local, asgiref_local, critical_local = threading.local(), Local(), Local(True)


@pytest.mark.parametrize("name", ["thread_local", "asgiref_local", "critical_local"])
@pytest.mark.parametrize("is_eager", [False, True])
def test_configured_local_is_propagated_without_leaking(settings, log, name, is_eager):
    settings.ORDOQ_CONTEXT, settings.ORDOQ_EAGER = [f"{__name__}.{name}"], is_eager
    local, logged_users = globals()[name], []
    log.addFilter(lambda record: record.event != "task.failed" or logged_users.append(local.user))

    def read_and_modify_local():
        observed_values = getattr(local, "user", None), hasattr(local, "job_attribute")
        local.user = local.job_attribute = "job value"
        return observed_values

    async def read_and_modify_local_async():
        return read_and_modify_local()

    local.user = "ada"
    jobs = [
        call_function.enqueue(func)
        for func in (
            read_and_modify_local,
            read_and_modify_local_async,
            read_and_modify_local_async,
        )
    ]
    call_function.enqueue(raise_error)
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert (local.user, hasattr(local, "job_attribute"), logged_users) == ("ada", False, ["ada"])
    del local.user
    jobs.append(call_function.enqueue(read_and_modify_local))
    assert [job.result(TEST_TIMEOUT) for job in jobs] == [("ada", False)] * 3 + [(None, False)]


def test_event_is_logged_when_carrier_raises(settings, log):
    settings.ORDOQ_CONTEXT = [lambda: raise_error]
    call_function.enqueue(do_nothing)
    assert log.get_single_record("task.failed").error == "ValueError: boom"


def test_request_urlconf_and_script_prefix_are_propagated():
    def enqueue_in_request():
        set_script_prefix("/blue/")
        set_urlconf("blue.urls")
        return call_function.enqueue(lambda: (get_script_prefix(), get_urlconf()))

    assert contextvars.Context().run(enqueue_in_request).result(TEST_TIMEOUT) == (
        "/blue/",
        "blue.urls",
    )


def test_to_thread_inherits_current_language_time_zone_and_locals(settings):
    settings.ORDOQ_CONTEXT = [f"{__name__}.asgiref_local"]

    async def read_context_in_thread():
        with timezone.override("Asia/Tokyo"):
            return await asyncio.to_thread(lambda: (*read_context()[:2], asgiref_local.user))

    def enqueue_in_request():
        asgiref_local.user = "ada"
        translation.activate("fr")
        return call_function.enqueue(read_context_in_thread)

    assert contextvars.Context().run(enqueue_in_request).result(TEST_TIMEOUT) == (
        "lundi",
        "Asia/Tokyo",
        "ada",
    )


@pytest.mark.parametrize("is_loaded", [False, True])
def test_lazy_user_of_upload_request_is_accepted(project, is_loaded):
    project.run_scenario("integration_scripts.enqueue_user_of_upload_request", is_loaded)
    assert project.completed_labels == ["ada"]
