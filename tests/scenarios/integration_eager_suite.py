"""A project's test module, which must pass under each test runner without configuration."""

from django.core import mail
from django.db import IntegrityError, transaction
from django.db.models.signals import post_delete
from django.test import TestCase, TransactionTestCase

import ordoq_django as ordoq
from tests.project.models import Row


@ordoq.ordoq_task
def mail_row_count():
    mail.send_mail(f"{Row.objects.count()} rows", "", "a@example.com", ["b@example.com"])


class EagerModeMixin:
    def test_job_reads_test_rows_and_writes_to_outbox(self):
        Row.objects.create()
        mail_row_count.enqueue()
        self.assertEqual(mail.outbox[0].subject, "1 rows")

    def test_job_runs_after_outermost_atomic_block_succeeds(self):
        with transaction.atomic():
            with transaction.atomic():
                mail_row_count.enqueue()
            Row.objects.create()
            self.assertEqual(mail.outbox, [])
        self.assertEqual(mail.outbox[0].subject, "1 rows")

    def test_job_runs_after_atomic_block_without_savepoint(self):
        def enqueue_mail(**kwargs):
            mail_row_count.enqueue()

        post_delete.connect(enqueue_mail)
        Row.objects.create().delete()
        self.assertEqual(mail.outbox[0].subject, "0 rows")

    def test_job_in_failed_atomic_block_is_cancelled(self):
        with self.assertRaises(IntegrityError), transaction.atomic():
            job = mail_row_count.enqueue()
            Row.objects.create(label=None)
        self.assertEqual((job.state, mail.outbox), ("cancelled", []))

    def test_reserved_name_does_not_leak_to_next_test(self):
        self.assertEqual(mail_row_count.using(name="n", delay=1).enqueue().state, "delayed")


class RollbackTests(EagerModeMixin, TestCase):
    def test_interrupted_atomic_block_is_rolled_back(self):
        @ordoq.ordoq_task
        def create_row_and_cancel():
            with transaction.atomic():
                Row.objects.create()
                ordoq.current_job().cancel()

        create_row_and_cancel.enqueue()
        self.assertEqual(Row.objects.count(), 0)


class CommitTests(EagerModeMixin, TransactionTestCase):
    pass
