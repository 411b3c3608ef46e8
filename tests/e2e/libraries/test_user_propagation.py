"""The current user, request id and replica pinning propagate without any Ordoq setting."""

import json

import pytest

from tests.support.task_backends import ENGINE

SETTINGS = {
    "INSTALLED_APPS": [
        *("django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"),
        *("auditlog", "simple_history", "ordoq_django", "tests.project"),
        "tests.e2e.libraries.user_tracking",
    ],
    "MIDDLEWARE": [
        "log_request_id.middleware.RequestIDMiddleware",
        "multidb.middleware.PinningRouterMiddleware",
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "crum.CurrentRequestUserMiddleware",
        "django_currentuser.middleware.ThreadLocalUserMiddleware",
        "simple_history.middleware.HistoryRequestMiddleware",
        "auditlog.middleware.AuditlogMiddleware",
    ],
    "ROOT_URLCONF": "tests.e2e.libraries.user_tracking.urls",
    "LOG_REQUEST_ID_HEADER": "HTTP_X_REQUEST_ID",
    "ORDOQ_WORKERS": 1,
}


@pytest.mark.parametrize("preset", [{}, {"backend": "default"}], ids=["local", "forwarded"])
def test_job_inherits_request_context_and_none_from_previous_job(project, packages, preset):
    # The metadata of django-currentuser does not yet allow the latest Django.
    project.add_to_path(packages("--no-deps", "django-currentuser"))
    project.configure(**SETTINGS, TASKS={"default": ENGINE}, ORDOQ_PRESETS={"durable": preset})
    project.migrate()
    project.run_scenario("libraries_user_propagation.enqueue_from_requests_and_script")

    def build_expected_context(user, request_id, is_pinned):
        users = dict.fromkeys(("crum", "currentuser", "history", "auditlog"), user)
        return users | {"request_id": request_id, "pinned": is_pinned}

    assert dict(map(json.loads, project.execution_log)) == {
        "ada": build_expected_context("ada", "first", True),
        "anonymous": build_expected_context(None, "second", False),
        "no request": build_expected_context(None, None, False),
    }
    failures = [line for line in project.log.splitlines() if line.startswith("task.failed")]
    request_ids = ("first", "second", "none")
    assert failures == [f"task.failed for {request_id}" for request_id in request_ids]
