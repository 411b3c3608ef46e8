"""Tests Anymail's SES backend on a local HTTP server, the Date header and the deploy check."""

import contextlib
import http.server
import json
import threading
from email.utils import parsedate_to_datetime

import pytest
from django.core import checks, mail
from django.utils import timezone

from ordoq_django import Fail
from ordoq_django.testing import hold_jobs

BACKEND = "ordoq_django.contrib.mail.EmailBackend"


class SesHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.request_count += 1
        if self.server.request_count > 1:
            self.send_json(200, {"MessageId": "1"})
        elif self.server.first_response is not None:  # None closes the connection.
            status, code = self.server.first_response
            self.send_json(status, {"__type": code, "message": "Refused"})

    def send_json(self, status, data):
        body = json.dumps(data).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def ses_server(settings):
    with http.server.HTTPServer(("127.0.0.1", 0), SesHandler) as server:
        server.request_count = 0
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        client_params = {
            "endpoint_url": f"http://127.0.0.1:{server.server_port}",
            "region_name": "eu-west-1",
            "aws_access_key_id": "test",
            "aws_secret_access_key": "test",
            "config": {"retries": {"total_max_attempts": 1}, "proxies": {}},
        }
        options = {"backend": "anymail.backends.amazon_ses.EmailBackend"}
        settings.ANYMAIL = {"AMAZON_SES_CLIENT_PARAMS": client_params}
        settings.MAILERS = {"default": {"BACKEND": BACKEND, "OPTIONS": options}}
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("response", "expected_state", "expected_request_count"),
    [
        ((400, "MessageRejected"), "failed", 1),
        ((404, "NotFoundException"), "failed", 1),
        (None, "failed", 1),
        ((400, "LimitExceededException"), "succeeded", 2),
        ((429, "TooManyRequestsException"), "succeeded", 2),
        ((503, "ServiceUnavailable"), "succeeded", 2),
    ],
)
def test_ses_error_is_retried_only_if_temporary_and_not_delivered(
    ses_server, response, expected_state, expected_request_count
):
    ses_server.first_response = response
    with hold_jobs() as jobs:
        mail.send_mail("Hello", "Body", "shop@example.com", ["ada@example.com"])
        job = jobs.waiting[0].job
        with contextlib.suppress(Fail):
            jobs.run_all()
    assert (job.state, ses_server.request_count) == (expected_state, expected_request_count)


@pytest.mark.parametrize(("uses_local_time", "offset"), [(True, "+0900"), (False, "+0000")])
@pytest.mark.parametrize("headers", [{}, {"X-Rendered-At-The-Call": "1"}])
def test_date_header_offset_follows_email_use_localtime(
    smtp_server, settings, uses_local_time, offset, headers
):
    settings.EMAIL_USE_LOCALTIME = uses_local_time
    with timezone.override("Asia/Tokyo"):
        mail.EmailMessage("Hello", to=["ada@example.com"], headers=headers).send()
    assert smtp_server.wait_for_subjects() == ["Hello"]
    date = smtp_server.received[0]["Date"]
    assert date.endswith(offset)
    assert abs(parsedate_to_datetime(date) - timezone.now()).total_seconds() < 60


CONSOLE = "django.core.mail.backends.console.EmailBackend"


@pytest.mark.parametrize(
    ("options", "setting", "expected_ids"),
    [
        ({"backend": CONSOLE}, None, ["mail.E001"]),
        ({}, CONSOLE, ["mail.E001"]),
        ({"backend": "django.core.mail.backends.smtp.EmailBackend"}, CONSOLE, []),
        ({}, None, []),
    ],
)
def test_deploy_check_inspects_wrapped_backend(settings, options, setting, expected_ids):
    settings.MAILERS = {"default": {"BACKEND": BACKEND, "OPTIONS": options}}
    if setting:
        settings.ORDOQ_EMAIL_BACKEND = setting
    messages = checks.run_checks(tags=["mail"], include_deployment_checks=True)
    assert [message.id for message in messages] == expected_ids
    assert checks.run_checks(tags=["mail"]) == []
