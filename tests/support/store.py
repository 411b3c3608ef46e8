"""Helpers for tests that use the store, in this process or in a `SubprocessProject`."""

import textwrap

import ordoq_django as ordoq
from ordoq_django.lifecycle import current
from tests.support import TEST_TIMEOUT, wait_until
from tests.support.project import GUNICORN, WSGI
lazy from ordoq_django.django_tasks.results import results

SERVER = f"{GUNICORN} {WSGI}"
STORE_PRELUDE = """
import time
lazy import pytest
from django.db import connection, transaction
from ordoq_django.models import StoredJob
from tests.project import store_tasks as jobs
from tests.project.models import Row
from tests.support import wait_until
"""


def replace_process():
    """Drop this process's queue and results, so that jobs exist only in the database."""
    ordoq.drain(finish_queued=False)
    current.discard_runtime()
    results.get().records.clear()


def run_stored_jobs(presets=(), until=lambda: True):
    """Run the due rows in this process: as a worker, or as a server if `presets` is None."""
    store = current.get_runtime().store
    store.start_serving(presets, fires_schedules=False)
    wait_until(until)
    wait_until(lambda: store.is_exhausted and not store.scheduler_adapter.has_runnable_jobs())
    assert ordoq.wait_idle(TEST_TIMEOUT) and store.flush(TEST_TIMEOUT)


def use_store(project, database=None, **settings):
    """Enable the store on `database`, or on SQLite, and create its tables."""
    project.configure(ORDOQ_STORE="default", ROOT_URLCONF="tests.project.store_urls", **settings)
    if database:
        project.configure(DATABASES={"default": database})
    project.migrate()
    return project


def run_store_script(project, code, **options):
    """Run `code` after `STORE_PRELUDE` in a new process, and return its standard output."""
    return project.run_script(STORE_PRELUDE + textwrap.dedent(code), **options).stdout.strip()


def persist_jobs_and_exit(project, code):
    """Run `code` with the queue paused, so that its jobs are released to the database."""
    script = f"ordoq.pause()\n{textwrap.dedent(code)}\nordoq.drain(finish_queued=False)"
    return run_store_script(project, script)


def run_burst_worker(project, *options):
    project.manage("ordoq_worker", "--burst", *options)


def fetch_job_rows(project):
    """Return the rows of `ordoq_job` by id."""
    return {row["id"]: row for row in project.query("SELECT * FROM ordoq_job")}


def fetch_job_states(project):
    return sorted(row["state"] for row in fetch_job_rows(project).values())


def build_fill_sql(size):
    """Return PostgreSQL SQL that inserts `size` jobs: 50% delayed, 0.5% failed, 49.5% succeeded."""
    return f"""
        INSERT INTO ordoq_job (id, version, task, preset, dedicated, payload, owner, priority,
            locked, attempts, deferrals, retries, has_on_failure, saved_at, due_at, available_at,
            errors, state, ended_at)
        SELECT n, 1, 'shop.tasks.task' || mod(n, 19), 'preset' || mod(n, 5), mod(n, 3) = 0, '{{}}',
            '', 4, false, 0, 0, 0, false, n, 9e9 + n, 9e9 + n, '[]',
            CASE WHEN mod(n, 2) = 0 THEN 'waiting' WHEN mod(n, 200) = 1 THEN 'failed'
                ELSE 'succeeded' END,
            CASE mod(n, 2) WHEN 1 THEN 9e9 + n END
        FROM generate_series(1, {size}) AS n;
        ANALYZE
    """
