"""A project's test module that leaves jobs queued. `TEST_BASE_CLASS` selects its base class."""

import os

import django.test

from tests.project import tasks


class PendingJobTests(getattr(django.test, os.environ["TEST_BASE_CLASS"])):
    @classmethod
    def enqueue_jobs(cls):
        if cls.databases:
            tasks.insert.enqueue("leaves a connection open").result()
        tasks.record.using(delay=2).enqueue("delayed")

    def test_delayed_job_is_left_queued(self):
        self.enqueue_jobs()

    @classmethod
    def tearDownClass(cls):
        cls.enqueue_jobs()
        super().tearDownClass()
