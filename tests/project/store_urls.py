"""The URLconf of the store tests, and the tasks that tests/chaos.py enqueues through it."""

import asyncio
import os
import time
from contextlib import nullcontext

from asgiref.sync import sync_to_async
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

import ordoq_django as ordoq
from tests.project import urls
from tests.project.tasks import append_log_line


@ordoq.ordoq_task
def log_attempt(label, sleep_seconds=0.0, failure_count=0):
    append_log_line(f"started {label} {time.time()}")
    time.sleep(sleep_seconds)
    if ordoq.current_job().attempts <= failure_count:
        raise ValueError(label)
    append_log_line(f"ran {label}")


@ordoq.ordoq_task
async def log_attempt_async(label, sleep_seconds=0.0, failure_count=0):
    append_log_line(f"started {label} {time.time()}")
    await asyncio.sleep(sleep_seconds)
    if ordoq.current_job().attempts <= failure_count:
        raise ValueError(label)
    await sync_to_async(append_log_line)(f"ran {label}")


def enqueue_job(request, label):
    query = {name: float(value) for name, value in request.GET.items()}
    task = (log_attempt_async if query["async"] else log_attempt).using(
        store="always" if query["always"] else "auto",
        retry=int(query["retry"]),
        backoff=0.5,
        delay=query["delay"],
    )
    with transaction.atomic() if query["atomic"] else nullcontext():
        job = task.enqueue(label, query["sleep_seconds"], query["fails"])
    append_log_line(f"accepted {label} {job.id} {os.getpgrp()} {time.time()}")
    return HttpResponse()


urlpatterns = [*urls.urlpatterns, path("accept/<label>", enqueue_job)]
