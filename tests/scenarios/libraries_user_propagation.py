"""The scenario for tests/e2e/libraries/test_user_propagation.py."""

import contextlib
import logging

from django.conf import settings
from django.contrib.auth.models import User
from django.test import Client
from log_request_id.filters import RequestIDFilter

import ordoq_django as ordoq
from tests.e2e.libraries.user_tracking.urls import log_and_overwrite_context
from tests.support.task_backends import stored


def enqueue_from_requests_and_script():
    (handler,) = logging.getLogger("ordoq").handlers
    handler.addFilter(RequestIDFilter())
    handler.setFormatter(logging.Formatter("%(event)s for %(request_id)s"))
    for username in ("ada", "leaked"):
        User.objects.create(username=username)
    client = Client()
    client.get("/log-in/ada")
    client.post("/enqueue/ada", headers={"X-Request-Id": "first"})
    Client().get("/enqueue/anonymous", headers={"X-Request-Id": "second"})
    log_and_overwrite_context.enqueue("no request")
    (settings.PROJECT_DIRECTORY / "go").touch()
    ordoq.wait_idle()
    for result in stored:
        with contextlib.suppress(ValueError):
            result.task.call(*result.args)
