"""The URLconf and the tasks of `test_fleet.py`."""

import http.client
import random
import time

from django.db import transaction
from django.db.models import IntegerField
from django.db.models.functions import Cast
from django.http import HttpResponse
from django.urls import path

from ordoq_django import Retry, ordoq_task
from tests.project import urls
from tests.project.models import Row
from tests.project.tasks import append_log_line, record


@ordoq_task(preset="partner")
def call_partner(port, label):
    client = http.client.HTTPConnection("127.0.0.1", port)
    client.request("GET", f"/{label}")
    response = client.getresponse()
    client.close()
    if response.status == 429:
        raise Retry(after=response.headers["Retry-After"])


def enqueue_partner_calls(request, port, first_label):
    for label in range(first_label, first_label + 10):
        call_partner.enqueue(port, label)
    record.enqueue(first_label)
    return HttpResponse()


@ordoq_task
def reindex_row(pk):
    version = Row.objects.get(pk=pk).label
    time.sleep(random.choice((0, 0.02, 0.3)))  # A later job could finish during this sleep.
    append_log_line(f"indexed {pk} {version}")


def save_row(request, pk):
    with transaction.atomic():
        Row.objects.filter(pk=pk).update(label=Cast("label", IntegerField()) + 1)
        delay = random.choice((0, 0, 0.1))
        reindex_row.using(name=f"row:{pk}", delay=delay, on_duplicate="replace").enqueue(pk)
    return HttpResponse()


urlpatterns = [
    *urls.urlpatterns,
    path("order/<int:port>/<int:first_label>", enqueue_partner_calls),
    path("save/<int:pk>", save_row),
]
