"""Scenarios for tests/e2e/store/test_commands.py."""

import json
lazy import asyncio
lazy from unittest import mock

from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import F
lazy import pytest
lazy from django.test.utils import CaptureQueriesContext
lazy from prometheus_client import CollectorRegistry, generate_latest

import ordoq_django as ordoq
from ordoq_django.lifecycle import current
from ordoq_django.models import StoredJob
from tests.project import tasks
lazy from ordoq_django.contrib.prometheus import OrdoqCollector
lazy from ordoq_django.monitoring.job_info import FILTER_STATES, JobFilter
lazy from ordoq_django.store.claimer import JobClaimer


def enqueue_failing_and_delayed_jobs():
    for message in ("one", "two\x1b[2J"):
        tasks.explode.using(name=message[:3]).enqueue(message)
    for index in range(3):
        tasks.record.using(delay=3600, preset=f"p{index}").enqueue("top secret")


def enqueue_dedicated_job_and_block():
    tasks.record.using(preset="heavy").enqueue("a")
    tasks.append_log_line("ready")
    tasks.wait_for_file("never")


def backdate_jobs_and_print_metrics():
    StoredJob.objects.update(available_at=F("available_at") - 600)
    registry = CollectorRegistry()
    registry.register(OrdoqCollector())
    print(generate_latest(registry).decode())


def assert_lookup_on_event_loop_raises(job_id):
    async def look_up_job():
        ordoq.lookup(job_id)

    with pytest.raises(ordoq.JobNotFound, match="sync_to_async"):
        asyncio.run(look_up_job())


def enqueue_job_during_cancel_prompt():
    def enqueue_and_confirm(*_):
        tasks.record.using(delay=3600, store="always").enqueue("a")
        return "yes"

    enqueue_and_confirm()
    with mock.patch("builtins.input", enqueue_and_confirm):
        call_command("ordoq_control", "cancel", "--all", "delayed")


def lock_job_table():
    with transaction.atomic():
        connection.cursor().execute("LOCK TABLE ordoq_job")
        tasks.append_log_line("locked")
        tasks.wait_for_file("never")


def count_blocks(plan):
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]


def assert_job_lists_read_few_blocks():
    for job_filter in (*map(JobFilter, FILTER_STATES), JobFilter(search="a name")):
        jobs = current.get_runtime().job_service.database.select_rows(job_filter)[:100]
        plan = json.loads(jobs.explain(format="json", analyze=True, buffers=True))[0]["Plan"]
        assert count_blocks(plan) < 500, (job_filter, plan)


def assert_idle_poll_reads_few_blocks():
    runtime = current.get_runtime()
    claimer = JobClaimer(runtime.queue, runtime.store.writer, None, None, runtime.store.clock)
    for _ in range(2):
        with CaptureQueriesContext(connection) as queries:
            claimer.poll_store(runtime.store.repository, runtime.config, 10)
    (query,) = queries
    with connection.cursor() as cursor:
        cursor.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query['sql']}")
        plan = cursor.fetchone()[0][0]["Plan"]
    assert count_blocks(plan) < 50, json.dumps(plan)
