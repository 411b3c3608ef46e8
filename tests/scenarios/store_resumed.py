"""Scenarios for tests/e2e/store/test_resumed.py."""

from django.conf import settings
lazy import pytest

import ordoq_django as ordoq
from ordoq_django.models import Schedule, StoredJob
from tests.project import store_tasks, tasks
from tests.project.models import Row
from tests.support import wait_until


def enqueue_actions(actions, **options):
    store_tasks.shop.set("blue")
    row = Row.objects.create(label="row")
    store_tasks.run_attempt_action.using(**options).enqueue(row, actions)


def persist_job_with_retry_options(actions):
    ordoq.pause()
    enqueue_actions(actions, retry=2, retry_on=OSError)
    ordoq.drain(finish_queued=False)


def enqueue_crashing_job():
    enqueue_actions(["crash"], store="always")


def interrupt_job_at_drain_deadline():
    enqueue_actions(["hang"])
    wait_until((settings.PROJECT_DIRECTORY / "execution_log").exists)
    with pytest.raises(ordoq.DrainTimeout):
        ordoq.drain(0.2)


def replace_job_repeatedly():
    task = tasks.record.using(name="unique", on_duplicate="replace", delay=3600)
    waiting_rows = StoredJob.objects.filter(state="waiting")
    wait_until(lambda: task.enqueue("job") and waiting_rows.exists())
    for _ in range(200):
        task.enqueue("job")
        assert waiting_rows.count() == 1


def start_counter():
    store_tasks.increment_counter.using(name="counter").enqueue(1).result()


def create_overdue_schedule():
    Schedule.objects.create(task="nightly.tasks.log_job_id", timetable="0 0 1 1 *", cursor=1e9)
