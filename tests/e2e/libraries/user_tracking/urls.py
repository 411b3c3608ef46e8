"""A job that logs the context of each library, then overwrites it to expose any leak."""

import json
from types import SimpleNamespace

import crum
import log_request_id
from auditlog.models import LogEntry
from django.contrib.auth import login
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.urls import path
from django_currentuser import middleware as currentuser
from multidb import pinning
from simple_history.models import HistoricalRecords

import ordoq_django as ordoq
from tests.project.tasks import append_log_line, wait_for_file

from .models import Note


def get_username(user):
    return getattr(user, "username", None) or None


@ordoq.ordoq_task(preset="durable")
def log_and_overwrite_context(label):
    wait_for_file("go")  # The file is created after the requests have ended.
    note = Note.objects.create(text=label)
    context = {
        "crum": get_username(crum.get_current_user()),
        "currentuser": get_username(currentuser.get_current_user()),
        "history": get_username(note.history.get().history_user),
        "auditlog": get_username(LogEntry.objects.get_for_object(note).get().actor),
        "request_id": getattr(log_request_id.local, "request_id", None),
        "pinned": pinning.this_thread_is_pinned(),
    }
    append_log_line(json.dumps([label, context]))
    leaked_user = User.objects.get(username="leaked")
    crum.set_current_user(leaked_user)
    currentuser._set_current_user(leaked_user)
    HistoricalRecords.context.request = SimpleNamespace(user=leaked_user)
    log_request_id.local.request_id = "leaked"
    pinning.pin_this_thread()
    raise ValueError


def log_in_user(request, username):
    login(request, User.objects.get(username=username))
    return HttpResponse()


def enqueue_job(request, label):
    log_and_overwrite_context.enqueue(label)
    return HttpResponse()


urlpatterns = [path("log-in/<username>", log_in_user), path("enqueue/<label>", enqueue_job)]
