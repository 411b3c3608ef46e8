"""Run with `python manage.py test example_project`, or with `pytest example_project`."""

from django.core import mail
from django.test import TestCase

from ordoq_django import lookup
from ordoq_django.testing import hold_jobs

from . import tasks
from .models import Member, Work


class SignUpTests(TestCase):
    def sign_up(self, address):
        self.client.post("/", {"card": "mail", "email": address})

    def test_sign_up_sends_welcome_mail(self):
        self.sign_up("new@example.com")
        self.assertEqual([message.to for message in mail.outbox], [["new@example.com"]])

    def test_sign_up_enqueues_welcome_mail(self):
        with hold_jobs() as jobs:
            self.sign_up("new@example.com")
            jobs.assert_enqueued(tasks.send_welcome, Work.objects.get().pk, Member.objects.get().pk)
        self.assertEqual(mail.outbox, [])

    def test_invalid_address_enqueues_nothing(self):
        with hold_jobs() as jobs:
            self.sign_up("nonsense")
            jobs.assert_not_enqueued()


class SchedulingTests(TestCase):
    def setUp(self):
        self.jobs = self.enterContext(hold_jobs())
        self.work = Work.objects.create(pk=0)  # Id 0 cannot overwrite a real export file.

    def test_mail_runs_before_report(self):
        report = tasks.build_report.enqueue(self.work.pk)
        member = Member.objects.create(email="a@example.com")
        welcome = tasks.send_welcome.enqueue(self.work.pk, member.pk)
        self.assertEqual(self.jobs.run(), [welcome, report])

    def test_webhook_succeeds_after_backoff(self):
        with self.assertLogs("ordoq", "WARNING"):
            job = tasks.call_webhook.enqueue(self.work.pk)
            self.jobs.run()
            self.assertEqual(job.state, "delayed")
            self.jobs.run_all()
        self.assertEqual(Work.objects.get().status, "Delivered on attempt 3")

    def test_export_reports_progress_and_writes_every_row(self):
        job = tasks.export_csv.enqueue(self.work.pk)
        self.addCleanup(tasks.get_export_path(self.work.pk).unlink)
        self.jobs.run()
        self.assertEqual(lookup(job.id).progress, (50, 50))
        self.assertEqual(self.client.get(f"/export/{self.work.pk}/").getvalue().count(b"\n"), 5001)
