"""Each queue, set up as well as its documentation allows.

Each `set_up_*` function takes a worker count and returns a function that enqueues `work.run_job`.
"""

import contextvars
import logging
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import django
from django.conf import settings

from . import work

shared_settings = {}


def get_factory(contender):
    return globals()[f"set_up_{contender}"]


def set_up_django(*apps, database=":memory:", **overrides):
    sqlite = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database}}
    settings.configure(
        SECRET_KEY="benchmark",
        INSTALLED_APPS=list(dict.fromkeys((*apps, "django.contrib.contenttypes"))),
        **{"DATABASES": sqlite} | shared_settings | overrides,
    )
    django.setup()
    from django.db import connection

    connection.ensure_connection()  # The thread of a view has a connection too.


def set_up_ordoq(workers, **overrides):
    from ordoq_django import ordoq_task

    set_up_django("ordoq_django", ORDOQ_WORKERS=workers, **overrides)
    return ordoq_task(work.run_job).enqueue


def set_up_bare_pool(workers):
    set_up_django()
    submit, job = ThreadPoolExecutor(workers).submit, work.run_job
    return lambda index: submit(job, index)


def set_up_careful_pool(workers):
    """Add `on_commit`, context, connection cleanup and Ordoq's INFO record to the pool."""
    set_up_django()
    from django.db import close_old_connections, transaction

    pool = ThreadPoolExecutor(workers)
    logger = logging.getLogger("ordoq")
    template = "task.completed id=%s task=%s preset=%s retry_times=%s elapsed_ms=%s"

    def run_with_cleanup(index):
        close_old_connections()
        started = time.monotonic()
        try:
            work.run_job(index)
        finally:
            close_old_connections()
        if logger.isEnabledFor(logging.INFO):
            fields = {
                "id": uuid.uuid4().hex,
                "task": "benchmarks.work.run_job",
                "preset": "default",
                "retry_times": 0,
                "elapsed_ms": round((time.monotonic() - started) * 1000),
            }
            logger.info(template, *fields.values(), extra={**fields, "event": "task.completed"})

    def submit_job(index):
        context = contextvars.copy_context()
        transaction.on_commit(lambda: pool.submit(context.run, run_with_cleanup, index))

    return submit_job


def set_up_huey(workers):
    from huey import MemoryHuey

    set_up_django()
    queue = MemoryHuey(results=False)
    task = queue.task()(work.run_job)
    consumer = queue.create_consumer(
        workers=workers,
        worker_type="thread",
        periodic=False,
        initial_delay=0.001,  # Its workers poll, by default every 100 ms or less often.
        max_delay=0.001,
        check_worker_health=False,
    )
    consumer.start()
    return task


def set_up_dramatiq(workers):
    import dramatiq
    from dramatiq.brokers.stub import StubBroker

    set_up_django()
    broker = StubBroker()
    broker.emit_after("process_boot")
    actor = dramatiq.actor(work.run_job, broker=broker)
    dramatiq.Worker(broker, worker_threads=workers, worker_timeout=100).start()
    return actor.send


def set_up_apscheduler(workers):
    from apscheduler.executors.pool import ThreadPoolExecutor as Executor
    from apscheduler.schedulers.background import BackgroundScheduler

    set_up_django()
    scheduler = BackgroundScheduler(
        executors={"default": Executor(workers)},
        job_defaults={"misfire_grace_time": None},
        timezone="UTC",
    )
    scheduler.start()
    return lambda index: scheduler.add_job(work.run_job, args=(index,))


def set_up_tasks_backend(backend, *apps, **overrides):
    set_up_django(*apps, TASKS={"default": backend}, **overrides)
    from django.tasks import task

    return task(work.run_job).enqueue


def set_up_ordoq_tasks(workers):
    backend = {"BACKEND": "ordoq_django.backend.OrdoqBackend"}
    return set_up_tasks_backend(backend, "ordoq_django", ORDOQ_WORKERS=workers)


def set_up_ordoq_tasks_logged(workers):
    """Add a handler for Django's two INFO records per task. django-tasks-local logs none."""
    submit = set_up_ordoq_tasks(workers)
    logging.getLogger("django.tasks").addHandler(logging.NullHandler())
    return submit


def set_up_tasks_local(workers):
    backend = {
        "BACKEND": "django_tasks_local.ThreadPoolBackend",
        "OPTIONS": {"MAX_WORKERS": workers},
    }
    return set_up_tasks_backend(backend)
