"""Scenarios and a database router for tests/e2e/store/test_servers.py."""

from django.conf import settings

import ordoq_django as ordoq
from tests.project import tasks
from tests.support import wait_until


class ReplicaRouter:
    def db_for_read(self, model, **hints):
        return "replica"


def persist_job():
    ordoq.pause()
    tasks.record.enqueue("stored")
    ordoq.drain(finish_queued=False)


def run_job_after_failed_insert():
    ordoq.pause()
    tasks.record.enqueue("job")
    log_path = settings.PROJECT_DIRECTORY / "log"
    wait_until(lambda: "store.unavailable" in log_path.read_text())
    ordoq.resume()


def enqueue_dedicated_backlog(job_count):
    for label in range(job_count):
        tasks.until_restart.using(preset="heavy").enqueue(label)
