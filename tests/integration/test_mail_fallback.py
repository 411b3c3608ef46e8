"""Mail that is sent in a transaction while the SMTP server is down."""

import pytest
from django.core import mail
from django.db import transaction

import ordoq_django as ordoq
from ordoq_django.models import StoredJob
from tests.support import wait_until

CSV_LINE = '"1042","Ada Lovelace","London","2026-01-01","19.99"\n'


@pytest.fixture
def stopped_smtp_server(smtp_server, settings):
    settings.ORDOQ_PRESETS = {"email": {"backoff": 0.05}}
    smtp_server.stop()
    return smtp_server


@pytest.mark.slow
@pytest.mark.parametrize(("size", "expected_row_count"), [(9_500_000, 1), (14_000_000, 0)])
def test_large_text_attachment_on_mariadb_is_retried(
    enable_store, mariadb, stopped_smtp_server, size, expected_row_count
):
    enable_store(mariadb.create_database())
    message = mail.EmailMessage("Report", "Grüße", to=["ada@example.com"])
    message.attach("report.csv", CSV_LINE * (size // len(CSV_LINE)), "text/csv")
    with transaction.atomic():
        message.send()
    stopped_smtp_server.start()
    wait_until(lambda: stopped_smtp_server.received)
    assert StoredJob.objects.count() == expected_row_count


def test_mail_that_a_closed_gate_rejected_is_retried(enable_store, stopped_smtp_server):
    enable_store()
    ordoq.close_gate()
    with transaction.atomic():
        mail.send_mail("Receipt", "Body", None, ["ada@example.com"])
    stopped_smtp_server.start()
    ordoq.open_gate()
    assert wait_until(lambda: stopped_smtp_server.received)[0]["Subject"] == "Receipt"
