"""A Celery app whose pool process enqueues one ordoq job when the worker is ready."""

from celery import Celery
from celery.signals import worker_ready

lazy from tests.project import tasks

app = Celery(broker="memory://")


@app.task
def enqueue_job():
    tasks.record.enqueue("from-celery", after="go")


worker_ready.connect(lambda **_: enqueue_job.delay(), weak=False)
