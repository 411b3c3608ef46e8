"""Tests the mail backend against a real SMTP server."""

import http.server
import logging
import re
import threading
from datetime import UTC, datetime
from email.message import MIMEPart

import hypothesis
import pytest
from anymail.exceptions import AnymailAPIError, AnymailInvalidAddress
from anymail.message import AnymailMessage
from anymail.signals import pre_send
from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.core.mail.backends.smtp import EmailBackend as SmtpBackend
from django.db import transaction
from django.utils.log import AdminEmailHandler
from hypothesis import strategies as st

import ordoq_django as ordoq
from ordoq_django.contrib.mail import EmailBackend, _can_defer_rendering
from ordoq_django.contrib.smtp import render_envelopes
from ordoq_django.lifecycle import current
from ordoq_django.monitoring.process_status import describe_configured_presets
from ordoq_django.testing import hold_jobs
from tests.support import TEST_TIMEOUT, call_function, wait_until
from tests.support.mail_server import SmtpServer
from tests.support.task_backends import ENGINE, stored

BACKEND = "ordoq_django.contrib.mail.EmailBackend"

# Django emits this warning for the EMAIL_BACKEND setting.
pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")


@pytest.fixture(params=["EMAIL_BACKEND", "MAILERS"])
def smtp(request, settings):
    server = SmtpServer()
    port = server.port
    if request.param == "MAILERS":
        options = {"host": "127.0.0.1", "port": port}
        settings.MAILERS = {"default": {"BACKEND": BACKEND, "OPTIONS": options}}
    else:
        settings.EMAIL_BACKEND, settings.EMAIL_HOST, settings.EMAIL_PORT = (
            BACKEND,
            "127.0.0.1",
            port,
        )
    settings.ORDOQ_PRESETS = {"email": {"backoff": 0.01, "retry": 8}}
    settings.ADMINS = ["ops@example.com"]
    yield server
    server.stop()


def send_mail(subject, to=("to@example.com",)):
    return mail.send_mail(subject, "Body", "from@example.com", to)


def test_refused_connection_is_retried(smtp, log):
    assert send_mail("Hello") == 1
    assert (
        "ConnectionRefusedError" in wait_until(lambda: log.filter_records("task.retrying"))[0].error
    )
    assert smtp.start().wait_for_subjects() == ["Hello"]


def test_mass_mail_retry_resends_only_failed_message(smtp):
    smtp.start().subjects_to_reject_once.add("2")
    assert (
        mail.send_mass_mail([(subject, "Body", None, ["to@example.com"]) for subject in "123"]) == 3
    )
    assert (smtp.wait_for_subjects(), ordoq.stats().retried) == (["1", "2", "3"], 1)


def test_message_modified_after_send_is_delivered_as_enqueued(smtp):
    smtp.start()
    ordoq.pause()
    message = mail.EmailMessage("First", "Body", to=["a@example.com"])
    message.send()
    message.subject, message.to[0] = "Second", "b@example.com"
    message.send()
    ordoq.resume()
    assert smtp.wait_for_subjects() == ["First", "Second"]
    assert {received["To"] for received in smtp.received} == {"a@example.com", "b@example.com"}


def test_invalid_header_or_address_raises_and_earlier_mail_is_sent(smtp):
    with pytest.raises(ValueError, match="Header"):
        send_mail("Two\nlines")
    valid_message = mail.EmailMessage("Good", to=["a@example.com"])
    invalid_message = mail.EmailMessage(
        "Bad", to=["a@example.com"], bcc=["b@example.com, c@example.com"]
    )
    with pytest.raises(ValueError, match="Invalid address"):
        get_default_mailer().send_messages([valid_message, invalid_message])
    assert smtp.start().wait_for_subjects() == ["Good"]


def get_default_mailer():
    return mail.mailers.default


def test_mail_rejected_by_queue_is_sent_directly(smtp, settings):
    settings.ORDOQ_MAX_QUEUED = 1
    smtp.start()
    call_function.using(delay=3600).enqueue(str)
    send_mail("Full")
    ordoq.close_gate("down")
    send_mail("Gated")
    assert [received["Subject"] for received in smtp.received] == ["Full", "Gated"]


def test_mail_burst_reuses_connection_and_closes_it(smtp):
    smtp.start()
    ordoq.pause()
    mail.send_mass_mail([(str(number), "Body", None, ["to@example.com"]) for number in range(100)])
    ordoq.resume()
    assert len(smtp.wait_for_subjects()) == 100
    assert smtp.max_open_connections == 1 and smtp.connections < 10
    wait_until(lambda: smtp.quit_count == smtp.connections)


def test_per_connection_message_limit_causes_no_retry(smtp):
    smtp.start().max_mails_per_connection = 3
    mail.send_mass_mail([(str(number), "Body", None, ["to@example.com"]) for number in range(10)])
    assert (len(smtp.wait_for_subjects()), ordoq.stats().retried) == (10, 0)


@pytest.mark.parametrize("is_eager", [False, True])
def test_server_hanging_at_quit_receives_no_duplicate(smtp, settings, is_eager):
    settings.ORDOQ_EAGER = is_eager
    smtp.start().hangs_at_quit = True
    send_mail("First")
    wait_until(lambda: smtp.quit_count)
    send_mail("Second")
    assert (smtp.wait_for_subjects(), ordoq.stats().retried) == (["First", "Second"], 0)


def test_slow_data_reply_is_awaited_beyond_job_timeout(smtp, settings):
    settings.ORDOQ_TIMEOUT_RANGE = (0, 1)
    smtp.start().data_reply_delay = 1.5
    send_mail("Hello")
    assert (smtp.wait_for_subjects(), ordoq.stats().retried) == (["Hello"], 0)


def test_possibly_delivered_smtp_mail_is_not_resent(smtp, log):
    smtp.start().disconnects_after_data = True
    send_mail("Hello")
    assert (
        smtp.wait_for_subjects() == ["Hello"]
        and "without confirming" in log.get_single_record("task.failed").error
    )


@pytest.mark.parametrize("subject", ["Plain", "Rendered at the call =?"])
def test_retry_reuses_message_id(smtp, subject):
    smtp.start().subjects_to_reject_once.add(subject)
    send_mail(subject)
    smtp.wait_for_subjects()
    assert smtp.refused[0]["Message-ID"] == smtp.received[0]["Message-ID"] is not None


def test_smtp_5xx_reply_fails_without_retry(smtp, log):
    smtp.start().replies["to@example.com"] = ["550 No such user"]
    send_mail("Hello")
    assert (smtp.wait_for_subjects(), ordoq.stats().retried) == ([], 0)
    assert "550" in log.get_single_record("task.failed").error


def test_retry_sends_only_to_temporarily_rejected_recipients(smtp, log):
    smtp.start().replies = {"busy@a.org": ["450 Later"] * 3, "unknown@a.org": ["550 No"] * 9}
    send_mail("Hello", ["busy@a.org", "valid@a.org", "unknown@a.org"])
    assert smtp.wait_for_subjects() == ["Hello"] * 2
    assert [envelope.rcpt_tos for envelope in smtp.envelopes] == [["valid@a.org"], ["busy@a.org"]]
    assert smtp.envelopes[0].content == smtp.envelopes[1].content
    assert "unknown@a.org" in log.get_single_record("task.failed").error


def test_gate_closing_during_send_loses_no_recipient(smtp):
    smtp.start().replies, smtp.data_reply_delay = {"busy@a.org": ["450 Later"]}, 0.3
    send_mail("Hello", ["busy@a.org", "valid@a.org"])
    wait_until(lambda: smtp.received)
    ordoq.close_gate("down")
    wait_until(lambda: not ordoq.stats().in_flight)
    ordoq.open_gate()
    assert smtp.wait_for_subjects() == ["Hello"] * 2


def test_mail_rejected_by_queue_is_sent_only_on_commit(smtp, use_database):
    use_database(None)
    smtp.start()
    ordoq.close_gate("down")
    for subject in ("Rolled back", "Committed"):
        with transaction.atomic():
            assert send_mail(subject) == 1
            transaction.set_rollback(subject == "Rolled back")
    assert smtp.wait_for_subjects() == ["Committed"]


@pytest.mark.parametrize("response", [b"", b"HTTP/1.0 200 OK\r\n\r\n<html>"])
def test_possibly_delivered_api_mail_is_not_resent(settings, monkeypatch, response):
    monkeypatch.setenv("no_proxy", "*")

    class ApiHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request_bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.wfile.write(response)

    request_bodies = []
    with http.server.HTTPServer(("127.0.0.1", 0), ApiHandler) as api_server:
        url = f"http://127.0.0.1:{api_server.server_port}/"
        settings.ANYMAIL = {"MAILGUN_API_KEY": "key", "MAILGUN_API_URL": url}
        use_backend(settings, "anymail.backends.mailgun.EmailBackend")
        threading.Thread(target=api_server.serve_forever).start()
        try:
            with hold_jobs() as jobs, pytest.raises(ordoq.Fail, match="may have accepted"):
                send_mail("Hello")
                jobs.run_all()
        finally:
            api_server.shutdown()
    assert len(request_bodies) == 1


def test_backend_with_custom_options_sends_directly(smtp):
    smtp.start()
    custom_backend = EmailBackend(alias="custom", host="127.0.0.1", port=smtp.port)
    ordoq.pause()
    with custom_backend:
        for subject in "12":
            custom_backend.send_messages([mail.EmailMessage(subject, to=["to@example.com"])])
    assert (len(smtp.received), smtp.connections) == (2, 1)


def test_status_shows_default_email_preset(smtp, settings):
    settings.ORDOQ_PRESETS = {}
    actual = describe_configured_presets(current.get_config())["email"]
    expected = {"priority": "high", "timeout": 15, "retry": 24, "concurrency": 1}
    assert expected.items() <= actual.items()


def test_default_email_preset_has_high_priority_and_retries_for_one_hour(smtp, settings):
    settings.ORDOQ_PRESETS = {}
    with hold_jobs() as jobs:
        send_mail("Hello")
        job = jobs.waiting[0].job
        assert job.priority is ordoq.Priority.HIGH
        with pytest.raises(ConnectionRefusedError):
            jobs.run_all()
        assert current.get_runtime().queue.clock() > 3600


def test_admin_mail_about_failed_mail_job_does_not_loop(smtp, settings, log):
    settings.ORDOQ_PRESETS = {"email": {"retry": 0}}
    ordoq.stats()  # Start the queue first, or the handler would mail `queue.started`.
    logging.getLogger("ordoq").addHandler(handler := AdminEmailHandler())
    try:
        mail.mail_admins("Error", "Body")
        assert ordoq.wait_idle(TEST_TIMEOUT)
    finally:
        logging.getLogger("ordoq").removeHandler(handler)
    assert len(log.filter_records("task.enqueued")) == len(log.filter_records("task.failed")) == 1


def test_rollback_cancels_mail_except_error_reports(smtp, use_database):
    use_database(None)
    with transaction.atomic():
        send_mail("Welcome")
        mail.mail_admins("Error", "Body")
        transaction.set_rollback(True)
    assert smtp.start().wait_for_subjects() == ["[Django] Error"]


def test_mail_after_drain_is_sent_directly(smtp):
    smtp.start()
    ordoq.drain()
    send_mail("After drain")
    assert smtp.wait_for_subjects() == ["After drain"]


def test_mail_is_forwarded_to_durable_backend_without_connection_settings(smtp, settings):
    smtp.start()
    settings.TASKS = {"db": ENGINE}
    settings.ORDOQ_PRESETS = {"email": {"backend": "db"}}
    message = mail.EmailMultiAlternatives("Rich", "Text", to=["to@example.com"])
    message.attach_alternative("<p>Text</p>", "text/html")
    message.attach("a.bin", b"\xff\x00", "application/octet-stream")
    message.send()
    result = wait_until(lambda: stored and stored.pop())
    assert "127.0.0.1" not in str(result.args)
    result.task.call(*result.args)
    parts = [part.get_payload(decode=True) for part in smtp.received[0].walk()]
    assert parts[-1] == b"\xff\x00" and b"<p>Text</p>" in parts[-2]


PNG = b"\x89PNG\r\n\x1a\n\x00\xff"


def build_inline_image():
    part = MIMEPart()
    part.set_content(PNG, maintype="image", subtype="png", disposition="inline", cid="<logo@x>")
    return part


def build_complex_message(message_class=mail.EmailMultiAlternatives):
    headers = {"Date": datetime(2020, 1, 2, tzinfo=UTC), "Message-ID": "<1@x>"}
    body = "bödy".encode()
    message = message_class("Ünï", body, to=["Zoë <z@example.com>"], headers=headers)
    message.attach_alternative("<p>\0</p>", "text/html")
    message.attach("a.pdf", bytearray(b"%PDF\xff"), "application/pdf")
    message.attach("b.bin", memoryview(b"\0\1"), "application/octet-stream")
    message.attach(build_inline_image())
    inner = mail.EmailMessage("Inner", "Text", headers=headers)
    message.attach("c.eml", inner, "message/rfc822")
    return message


def strip_boundaries(data):
    return re.sub(rb"={10,}\d+==", b"", data)


def test_forwarded_mail_bytes_equal_django_smtp_backend_output(smtp, settings):
    class SignedMessage(mail.EmailMultiAlternatives):  # Another process cannot import this class.
        def message(self, **options):
            message = super().message(**options)
            message["X-Signature"] = "abc"
            return message

    smtp.start()
    settings.TASKS, settings.ORDOQ_PRESETS = {"db": ENGINE}, {"email": {"backend": "db"}}
    build_complex_message(SignedMessage).send()
    result = wait_until(lambda: stored and stored.pop())
    result.task.call(*result.args)
    SmtpBackend(alias="custom", host="127.0.0.1", port=smtp.port).send_messages(
        [build_complex_message(SignedMessage)]
    )
    actual, expected = (strip_boundaries(envelope.content) for envelope in smtp.envelopes)
    assert actual == expected and b"X-Signature" in actual


def use_backend(settings, path):
    settings.EMAIL_BACKEND, settings.ORDOQ_EMAIL_BACKEND = BACKEND, path


def test_wrapped_backend_receives_equal_message(settings):
    use_backend(settings, "django.core.mail.backends.locmem.EmailBackend")
    ordoq.pause()
    build_complex_message().send()
    assert mail.outbox == []
    ordoq.resume()
    assert ordoq.wait_idle(TEST_TIMEOUT)
    actual, expected = (
        message.message().as_bytes() for message in (mail.outbox[0], build_complex_message())
    )
    assert strip_boundaries(actual) == strip_boundaries(expected)


def test_anymail_backend_receives_options_and_inline_images(settings):
    use_backend(settings, "anymail.backends.test.EmailBackend")
    send_at = datetime(2030, 1, 2, tzinfo=UTC)
    message = AnymailMessage("Hi", "Text", to=["to@example.com"], tags=["a"], send_at=send_at)
    message.merge_data = {"to@example.com": {"n": 1}}
    content_id = message.attach_inline_image(PNG, "logo.png")
    with hold_jobs() as jobs:
        with pytest.raises(AnymailInvalidAddress):
            send_mail("Hello", ["no address"])
        message.send()
        assert len(jobs.run()) == 1
    sent_params = mail.outbox[0].anymail_test_params
    assert (sent_params["tags"], sent_params["send_at"], sent_params["merge_data"]) == (
        ["a"],
        send_at,
        message.merge_data,
    )
    (image,) = sent_params["attachments"]
    assert (image.content, image.cid, image.inline) == (PNG, content_id, True)
    assert "extra_headers" not in sent_params or not sent_params["extra_headers"]


@pytest.mark.parametrize(("status", "expected_attempts"), [(400, 1), (429, 25), (503, 25)])
def test_api_error_is_retried_only_if_temporary(settings, status, expected_attempts):
    def raise_api_error(**_):
        raise AnymailAPIError("No", status_code=status)

    use_backend(settings, "anymail.backends.test.EmailBackend")
    pre_send.connect(raise_api_error)
    try:
        with hold_jobs() as jobs:
            send_mail("Hello")
            job = jobs.waiting[0].job
            with pytest.raises((ordoq.Fail, AnymailAPIError)):
                jobs.run_all()
    finally:
        pre_send.disconnect(raise_api_error)
    assert job.attempts == expected_attempts


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    address=st.from_regex(r"([ aZ0_.-]{0,4}<?)?[aZ0_.+=?-]{1,4}@[aZ0.-]{1,5}>?", fullmatch=True),
    text=st.text(st.characters(), max_size=5),
)
def test_message_with_deferred_rendering_renders_without_error(address, text):
    message = mail.EmailMultiAlternatives(text, text, address, [address], reply_to=[address])
    message.attach_alternative(text, "text/html")
    if _can_defer_rendering(message):
        assert render_envelopes(SmtpBackend(host="unused", alias="custom"), message)


def test_backend_wrapping_itself_raises(settings):
    settings.ORDOQ_EMAIL_BACKEND = BACKEND
    with pytest.raises(ImproperlyConfigured, match="itself"):
        EmailBackend()


def test_error_report_with_closed_gate_is_delivered(smtp):
    smtp.start()
    ordoq.close_gate("the database is down")
    mail.mail_admins("Error", "Body")
    assert smtp.wait_for_subjects() == ["[Django] Error"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fail_silently_mail_is_queued_or_sent_directly(smtp):
    smtp.start()
    for subject in ("Queued", "Rejected"):
        mail.send_mail(subject, "Body", None, ["to@example.com"], fail_silently=True)
        assert subject in smtp.wait_for_subjects()
        ordoq.close_gate("down")
    assert (ordoq.stats().completed, ordoq.stats().rejected) == (1, 1)
