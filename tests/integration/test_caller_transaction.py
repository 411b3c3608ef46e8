"""Ordoq never rolls back its caller's transaction without raising."""

import contextlib
import logging
import random

import pytest
from django.core import mail
from django.db import DatabaseError, Error, connection, transaction
from django.tasks import signals as task_signals
from django.tasks import task

import ordoq_django as ordoq
from ordoq_django import ordoq_task, signals
from ordoq_django.models import StoredJob
from tests.project.models import Row
from tests.support import TEST_TIMEOUT, call_function, wait_until
from tests.support.task_backends import ORDOQ

slow = pytest.mark.slow


@ordoq_task(store="always")
def accept_value(value=None):
    pass


@task
def accept_through_tasks_api():
    pass


def make_message(attachment_size, body="Body"):
    message = mail.EmailMessage("Report", body, to=["ada@example.com"])
    content = random.Random(attachment_size).randbytes(attachment_size)
    message.attach("report.bin", content, "application/octet-stream")
    return message


def fetch_labels():
    return list(Row.objects.values_list("label", flat=True))


@slow
@pytest.mark.parametrize(
    ("attachment_size", "mail_count", "body_text", "expected_row_count"),
    [(9_500_000, 1, "Grüße", 1), (200_000, 70, "Hello", 70), (13_000_000, 1, "Hello", 0)],
    ids=["large attachment", "large batch", "over max_allowed_packet"],
)
def test_large_mail_on_mariadb_is_delivered_and_transaction_commits(
    enable_store, mariadb, smtp_server, attachment_size, mail_count, body_text, expected_row_count
):
    enable_store(mariadb.create_database())
    message = make_message(attachment_size, body=body_text)
    with transaction.atomic():
        Row.objects.create(label="order")
        assert mail.mailers.default.send_messages([message] * mail_count) == mail_count
    assert fetch_labels() == ["order"]
    assert StoredJob.objects.count() == expected_row_count
    assert smtp_server.wait_for_subjects() == ["Report"] * mail_count
    body, attachment = smtp_server.received[-1].get_payload()
    assert body.get_payload(decode=True).decode().strip() == body_text
    assert attachment.get_payload(decode=True) == message.attachments[0].content


@slow
@pytest.mark.parametrize("character", ["x", "'", '"', "é"])
def test_job_over_max_allowed_packet_is_rejected_and_transaction_commits(
    enable_store, mariadb, character
):
    enable_store(mariadb.create_database())
    size = {"x": 17_000_000, "'": 9_000_000, '"': 4_500_000, "é": 2_500_000}[character]
    with transaction.atomic():
        Row.objects.create(label="order")
        with pytest.raises(ordoq.InvalidJob, match="max_allowed_packet"):
            accept_value.enqueue(character * size)
    assert fetch_labels() == ["order"]


STORE_OPERATIONS = {
    "mail": lambda job_id: make_message(10).send(),
    "silent mail": lambda job_id: mail.send_mail(
        "Hi", "", None, ["a@example.com"], fail_silently=True
    ),
    "lookup": ordoq.lookup,
    "cancel": ordoq.cancel,
    "lock": lambda job_id: ordoq.lock("name"),
    "get_result": lambda job_id: accept_through_tasks_api.get_result(job_id),
}


@slow
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")  # `fail_silently` emits it.
@pytest.mark.parametrize("operation", STORE_OPERATIONS)
def test_connection_lost_during_store_query_raises(
    enable_store, postgres, smtp_server, settings, operation
):
    enable_store(postgres.create_database())
    settings.TASKS = {"default": ORDOQ}
    accept_value.enqueue().result(TEST_TIMEOUT)

    def terminate_session(execute, sql, *args):
        if "ordoq_job" in sql:
            backend_pid = connection.connection.info.backend_pid
            postgres.query("SELECT pg_terminate_backend(%s, 10000)", backend_pid)
        return execute(sql, *args)

    with pytest.raises(Error), transaction.atomic():
        Row.objects.create(label="order")
        with connection.execute_wrapper(terminate_session), contextlib.suppress(ordoq.OrdoqError):
            STORE_OPERATIONS[operation]("1-abcdef-1-0123456789abcdef")
    assert (fetch_labels(), smtp_server.wait_for_subjects()) == ([], [])


def test_failed_insert_inside_savepoint_sends_mail_on_commit(
    enable_store, database_settings, smtp_server
):
    enable_store(database_settings)
    accept_value.enqueue().result(TEST_TIMEOUT)

    def reject_insert(execute, sql, *args):
        is_job_insert = sql.startswith("INSERT INTO ordoq_job")
        return execute(sql.replace("ordoq_job", "missing") if is_job_insert else sql, *args)

    with connection.execute_wrapper(reject_insert), transaction.atomic():
        Row.objects.create(label="order")
        make_message(10).send()
        assert smtp_server.wait_for_subjects() == []
    assert (fetch_labels(), smtp_server.wait_for_subjects()) == (["order"], ["Report"])


def violate_constraint(*args, **kwargs):
    if connection.in_atomic_block:  # This is False on the thread that dispatches other events.
        Row.objects.create(label=None)


@pytest.mark.parametrize(
    ("signal", "operation"),
    [
        (signals.job_enqueue, lambda: call_function.enqueue(str)),
        (signals.job_control, ordoq.resume),
        (task_signals.task_enqueued, lambda: accept_through_tasks_api.enqueue()),
    ],
    ids=["job_enqueue", "job_control", "task_enqueued"],
)
def test_receiver_that_aborts_transaction_raises(database, settings, signal, operation):
    settings.TASKS = {"default": ORDOQ}
    signal.connect(violate_constraint)
    try:
        with pytest.raises(DatabaseError, match="aborted the transaction"), transaction.atomic():
            operation()
    finally:
        signal.disconnect(violate_constraint)


def test_log_handler_that_aborts_transaction_raises(database, log):
    log.emit = violate_constraint
    logging.getLogger("ordoq").setLevel(logging.DEBUG)
    with pytest.raises(DatabaseError, match="aborted the transaction"), transaction.atomic():
        call_function.enqueue(str)


def test_receiver_error_with_intact_transaction_is_suppressed(database):
    receiver = transaction.atomic(violate_constraint)
    signals.job_enqueue.connect(receiver)
    try:
        with transaction.atomic():
            job = call_function.enqueue(str, 1)
    finally:
        signals.job_enqueue.disconnect(receiver)
    assert job.result(TEST_TIMEOUT) == "1"


def test_eager_job_that_aborts_transaction_raises(project):
    project.configure(ORDOQ_EAGER=True)
    project.migrate()
    result = project.run_scenario("integration_scripts.insert_invalid_row_eagerly", status=1)
    assert "aborted the transaction" in result.stderr


@pytest.fixture
def manual_transaction(enable_store, database_settings):
    enable_store(database_settings)
    transaction.set_autocommit(False)
    yield
    transaction.rollback()
    transaction.set_autocommit(True)


@pytest.mark.parametrize("commits", [True, False])
def test_always_stored_job_shares_manual_transaction(manual_transaction, commits):
    job = accept_value.using(on_commit=False).enqueue()
    transaction.commit() if commits else transaction.rollback()
    assert list(StoredJob.objects.values_list("pk", "owner")) == ([(job.id, "")] if commits else [])
    assert job.state == "handed_off"


def test_always_stored_job_awaiting_manual_commit_is_rejected_without_row(
    manual_transaction,
):
    with pytest.raises(ordoq.InvalidJob, match="Autocommit is off"):
        accept_value.enqueue()
    assert not StoredJob.objects.exists()


def test_stored_job_is_cancelled_in_manual_transaction(manual_transaction):
    job = accept_value.using(on_commit=False, name="name").enqueue()
    transaction.commit()
    assert ordoq.cancel(job.id)
    transaction.commit()
    assert StoredJob.objects.get().state == "cancelled"


@pytest.mark.parametrize("block", [contextlib.nullcontext, transaction.atomic])
def test_mail_in_manual_transaction_is_sent_once(manual_transaction, smtp_server, block):
    with block():
        make_message(10).send()
    transaction.commit()
    wait_until(lambda: smtp_server.received)
    assert (smtp_server.wait_for_subjects(), StoredJob.objects.count()) == (["Report"], 0)
