"""Scenarios of `tests.integration` that need a new process."""

import asyncio

from asgiref.sync import async_to_sync
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.signals import request_started
from django.db import transaction
from django.forms import Form
from django.utils.functional import SimpleLazyObject
lazy from django.test import RequestFactory

import ordoq_django as ordoq
from tests.project import tasks


def insert_invalid_row_eagerly():
    with transaction.atomic():
        tasks.insert.using(on_commit=False).enqueue(None)


def enqueue_two_tasks():
    tasks.record.enqueue("a")
    tasks.timed.enqueue("b")


def enqueue_form_with_upload():
    request_started.send(None, environ={"REQUEST_METHOD": "POST"})
    try:
        tasks.record.enqueue(Form({}, {"file": SimpleUploadedFile("a", b"a")}))
    except ordoq.InvalidJob:
        tasks.append_log_line("ran rejection")


def enqueue_user_of_upload_request(is_loaded):
    def attach_lazy_user(request):
        request.user = SimpleLazyObject(lambda: request.POST["name"])
        return request

    data = {"name": "ada", "file": SimpleUploadedFile("a", b"a")}
    request = attach_lazy_user(RequestFactory().post("/", data))
    request_started.send(None, environ=request.environ)
    if is_loaded:
        str(request.user)
    tasks.record.enqueue(request.user)


def check_aenqueue_thread_switches():
    async def enqueue_and_detect_switch():
        switches = []
        asyncio.get_running_loop().call_soon(switches.append, 1)
        return await tasks.timed.aenqueue("label"), bool(switches)

    assert [async_to_sync(enqueue_and_detect_switch)()[1] for _ in range(5)][-1] is False
    with transaction.atomic():
        job, has_switched = async_to_sync(enqueue_and_detect_switch)()
        assert (job.state, has_switched) == ("uncommitted", True)
