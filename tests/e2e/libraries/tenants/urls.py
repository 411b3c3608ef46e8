"""Jobs that log the owners of the visible rows, then switch tenant to expose any leak."""

import asyncio
from contextlib import suppress

from asgiref.sync import sync_to_async
from django.http import HttpResponse
from django.urls import path

import ordoq_django as ordoq
from tests.project.tasks import append_log_line

from .models import Secret, activate_tenant


def select_owners():
    return Secret.objects.order_by("owner").values_list("owner", flat=True)


def log_owners(label, owners):
    append_log_line(f"ran {label}={'+'.join(owners)}")


@ordoq.ordoq_task
def read_rows(label, behavior):
    log_owners(label, select_owners())
    activate_tenant("red")
    if behavior == "fails":
        raise ValueError
    if behavior == "hangs":
        ordoq.touch(0.01)
        ordoq.sleep(60)


@ordoq.ordoq_task
async def read_rows_async(label, behavior):
    if behavior == "uses-thread":
        log_owners(label, await asyncio.to_thread(lambda: list(select_owners())))
    else:
        log_owners(label, [owner async for owner in select_owners()])
    await sync_to_async(activate_tenant)("red")
    if behavior == "fails":
        raise ValueError
    if behavior == "hangs":
        ordoq.touch(0.01)
        await asyncio.sleep(60)


@ordoq.ordoq_task(preset="durable")
def read_rows_forwarded(label, behavior):
    with suppress(ValueError):
        read_rows(label, behavior)


def enqueue_in_sync_view(request, task_name, behavior, label):
    globals()[task_name].enqueue(label, behavior)
    return HttpResponse()


async def aenqueue_in_async_view(request, task_name, behavior, label):
    await globals()[task_name].aenqueue(label, behavior)
    return HttpResponse()


async def enqueue_in_async_view(request, task_name, behavior, label):
    globals()[task_name].enqueue(label, behavior)
    return HttpResponse()


urlpatterns = [
    path(f"{view.__name__}/<task_name>/<behavior>/<label>", view)
    for view in (enqueue_in_sync_view, aenqueue_in_async_view, enqueue_in_async_view)
]
