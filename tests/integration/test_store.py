"""Tests the store, with its thread running in this process."""

import dataclasses
import gc
import io
import logging
import sqlite3
import threading
import weakref
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.tasks import task
from django.utils import timezone

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.execution import transactions
from ordoq_django.lifecycle import current
from ordoq_django.models import StoredJob
from tests.support import TEST_TIMEOUT, call_function, wait_until
from tests.support.store import replace_process
from tests.support.task_backends import ORDOQ


@dataclasses.dataclass
class Order:
    number: int = 1


@ordoq_task
def reject_order(order=None):
    raise ValueError


@ordoq_task
def echo_value(value=None):
    return value


@task
def repeat_text(text, count):
    if ordoq.current_job().retries_left:
        raise ValueError
    return text * count


@pytest.fixture(autouse=True)
def short_store_intervals(settings):
    settings._ORDOQ_STORE_INTERVALS = {"scan": 0.02, "persist_after": 0.05}


def wait_for_row(job_id, **columns):
    return wait_until(StoredJob.objects.filter(pk=job_id, **columns).first, f"a row with {columns}")


@pytest.mark.parametrize("is_migrated", [True, False])
@pytest.mark.parametrize("outcome", ["failure", "stored failure", "stored success"])
def test_terminal_job_is_freed_without_garbage_collector(
    enable_store, monkeypatch, is_migrated, outcome
):
    enable_store()
    if not is_migrated:
        connection.cursor().execute("DROP TABLE ordoq_job")
    # The log records that pytest captures would keep references to the job.
    monkeypatch.setattr(logging.getLogger("ordoq"), "disabled", True)
    selected_task = echo_value if outcome == "stored success" else reject_order
    order = Order()
    reference = weakref.ref(order)
    gc.disable()
    try:
        selected_task.using(store="auto" if outcome == "failure" else "always").enqueue(order)
        del order
        wait_until(lambda: reference() is None, timeout=TEST_TIMEOUT)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "statement", ["DROP TABLE ordoq_job", "ALTER TABLE ordoq_job DROP COLUMN task_metadata"]
)
def test_drain_does_not_wait_for_store_without_tables(enable_store, blocker, statement):
    enable_store()
    connection.cursor().execute(statement)
    blocker.occupy_workers()
    store = current.get_runtime().store
    flush_results, flush = [], store.flush
    store.flush = lambda timeout: flush_results.append((timeout, flush(timeout))) or True
    with pytest.raises(ordoq.DrainTimeout):
        ordoq.drain(0.3)
    assert [is_done for timeout, is_done in flush_results if timeout > 1] == [True, True]


def test_retry_restores_original_priority(enable_store, database_settings):
    enable_store(database_settings)
    job = reject_order.using(priority="low", retry=1, backoff=0.3, store="always").enqueue()
    wait_for_row(job.id, state="failed", priority=ordoq.Priority.RETRY)
    ordoq.retry(job)
    assert wait_for_row(job.id, state="waiting").priority == ordoq.Priority.LOW


@pytest.mark.parametrize("store", ["auto", "always"])
@pytest.mark.parametrize("uses_time_zones", [True, False])
def test_stored_task_result_equals_in_memory_result(enable_store, settings, store, uses_time_zones):
    enable_store()
    settings.USE_TZ, settings.TASKS = uses_time_zones, {"default": ORDOQ}
    settings.ORDOQ_PRESETS = {"email": {"retry": 1, "backoff": 0.2, "store": store}}
    run_after = timezone.now() + timedelta(seconds=0.1)
    result = repeat_text.using(queue_name="email", priority=7, run_after=run_after).enqueue("a", 2)
    wait_for_row(result.id, state="succeeded")
    result.refresh()
    replace_process()
    stored = repeat_text.get_result(result.id)
    assert (stored.task.queue_name, stored.task.priority) == ("email", 7)
    assert (stored.task.run_after, stored.return_value) == (run_after, "aa")
    for name in ("enqueued_at", "started_at", "last_attempted_at"):
        assert getattr(stored, name) == getattr(result, name)
    assert stored.enqueued_at < stored.started_at < stored.last_attempted_at


def test_claimed_task_preserves_timestamps_from_first_process(enable_store, settings):
    enable_store()
    settings.TASKS = {"default": ORDOQ}
    settings.ORDOQ_PRESETS = {"email": {"retry": 1, "backoff": 200}}
    result = repeat_text.using(queue_name="email").enqueue("a", 2)
    wait_for_row(result.id, state="waiting", attempts=1)
    result.refresh()
    replace_process()
    StoredJob.objects.update(due_at=0, available_at=0)
    current.get_runtime().enter_server_mode()
    wait_for_row(result.id, state="succeeded")
    replace_process()
    stored = repeat_text.get_result(result.id)
    assert (stored.enqueued_at, stored.started_at) == (result.enqueued_at, result.started_at)
    assert stored.last_attempted_at > result.last_attempted_at


def test_result_over_size_limit_is_reported_as_failure_with_cause(enable_store, settings):
    enable_store()
    settings.TASKS, settings.ORDOQ_PRESETS = {"default": ORDOQ}, {"default": {"store": "always"}}
    result = repeat_text.enqueue("a", 5_000_000)
    wait_for_row(result.id, state="succeeded")
    result.refresh()
    assert result.status == "FAILED"
    assert "5,000,002 bytes" in result.errors[-1].traceback


@pytest.mark.parametrize(("action", "expected"), [("cancel", "cancelled"), ("lock", "locked")])
def test_command_by_name_applies_to_stored_and_local_jobs(enable_store, action, expected):
    enable_store()
    stored_id = echo_value.using(name="sync", delay=3600).enqueue().id
    replace_process()
    local_job = call_function.using(name="sync", delay=3600).enqueue(str)
    call_command("ordoq_control", action, "sync", stdout=io.StringIO())
    assert (local_job.state, ordoq.lookup(stored_id).state) == (expected, expected)


@pytest.mark.parametrize(
    ("function", "expected"), [(ordoq.cancel, "cancelled"), (ordoq.lock, "locked")]
)
def test_api_call_by_shared_name_applies_to_stored_and_local_jobs(enable_store, function, expected):
    enable_store()
    options = {"name": "sync", "on_duplicate": "replace", "delay": 3600}
    stored_id = echo_value.using(**options).enqueue().id
    replace_process()
    local_job = call_function.using(**options).enqueue(str)
    function("sync")
    assert (local_job.state, ordoq.lookup(stored_id).state) == (expected, expected)


def test_drain_waits_for_outage_preceding_first_write(enable_store, log):
    database_path = enable_store(OPTIONS={"timeout": 0.05}).settings_dict["NAME"]
    other_connection = sqlite3.connect(database_path, autocommit=True, check_same_thread=False)
    other_connection.execute("BEGIN IMMEDIATE")
    job = echo_value.using(delay=3600).enqueue()
    log.get_single_record("store.unavailable")
    threading.Timer(1, other_connection.close).start()
    ordoq.drain(TEST_TIMEOUT)
    assert job.state == "handed_off"


def test_lookup_with_autocommit_off_takes_no_write_lock(enable_store):
    enable_store()
    job_id = echo_value.using(delay=3600).enqueue().id
    replace_process()
    transaction.set_autocommit(False)
    try:
        assert ordoq.lookup(job_id).state == "delayed"
        assert not connection.connection.in_transaction
    finally:
        transaction.set_autocommit(True)


def test_task_result_from_previous_release_has_start_time(enable_store, settings):
    enable_store()
    settings.TASKS = {"default": ORDOQ}
    result = repeat_text.using(run_after=timezone.now() + timedelta(hours=1)).enqueue("a", 1)
    replace_process()
    StoredJob.objects.update(state="succeeded", attempts=1, started_at=1e9, ended_at=1e9)
    assert repeat_text.get_result(result.id).started_at.timestamp() == 1e9


def test_flush_waits_for_insert_that_starts_while_it_lists_jobs(
    enable_store, settings, blocker, monkeypatch
):
    enable_store()
    settings._ORDOQ_STORE_INTERVALS = {"persist_after": 3600}
    echo_value.using(delay=3600).enqueue()
    store = current.get_runtime().store
    list_jobs = store.scheduler_adapter.list_active_jobs
    snapshot = store.writer._snapshot_row_changes

    def list_jobs_during_insert():
        if threading.current_thread() is threading.main_thread():
            monkeypatch.setattr(store.scheduler_adapter, "list_active_jobs", list_jobs)
            store.flush(0)
            blocker.wait()
        return list_jobs()

    def block_before_commit(*args):
        columns = snapshot(*args)
        blocker()
        return columns

    wait_until(lambda: store._scan_watermarks)
    monkeypatch.setattr(store.scheduler_adapter, "list_active_jobs", list_jobs_during_insert)
    monkeypatch.setattr(store.writer, "_snapshot_row_changes", block_before_commit)
    assert not store.flush(0.05)
    blocker.release()
    assert store.flush(TEST_TIMEOUT)
    assert StoredJob.objects.get().state == "waiting"


def test_store_is_not_exhausted_while_poll_skips_saturated_preset(enable_store, settings, blocker):
    enable_store()
    settings.ORDOQ_WORKERS, settings.ORDOQ_POLL_INTERVAL = 1, 0.05
    ordoq.pause()
    for _ in range(20):
        echo_value.enqueue()
    replace_process()
    blocker.occupy_workers(store="never")
    store = current.get_runtime().store
    store.start_serving([], fires_schedules=False)
    wait_until(lambda: ordoq.stats().queued)
    for _ in range(2):
        poll_at = store._claimer.next_poll_at
        wait_until(lambda poll_at=poll_at: store._claimer.next_poll_at > poll_at)
    assert StoredJob.objects.filter(owner="").exists() and not store.is_exhausted
    ordoq.pause("default")
    blocker.release()
    wait_until(lambda: store.is_exhausted)


def test_job_replaced_during_its_insert_leaves_one_waiting_row(enable_store, monkeypatch):
    enable_store()
    task = echo_value.using(name="unique", on_duplicate="replace", delay=3600)
    waiting_rows = StoredJob.objects.filter(state="waiting")
    task.enqueue("first")
    wait_until(waiting_rows.exists)
    repository = current.get_runtime().store.repository
    insert_jobs, confirm_rows = repository.insert_jobs, repository.confirm_rows
    labels, row_counts = ["third"], []

    def insert_and_replace(rows, **options):
        insert_jobs(rows, **options)
        if rows and labels:
            task.using(on_commit=False).enqueue(labels.pop())

    def count_committed_rows():
        row_counts.append(waiting_rows.count())
        confirm_rows()

    monkeypatch.setattr(repository, "insert_jobs", insert_and_replace)
    monkeypatch.setattr(repository, "confirm_rows", count_committed_rows)
    task.enqueue("second")
    wait_until(lambda: len(row_counts) == 2)
    assert row_counts == [1, 1]


def test_flush_timeout_is_no_outage_if_store_committed_meanwhile(
    enable_store, blocker, monkeypatch, log
):
    enable_store()
    store = current.get_runtime().store
    write_changes, wake, is_flushing = store.writer.write_changes, store.wake, threading.Event()

    def write_during_flush(*args):
        is_flushing.wait(TEST_TIMEOUT)
        write_changes(*args)
        blocker()

    def wait_for_commit():
        wake()
        if threading.current_thread() is threading.main_thread():
            is_flushing.set()
            blocker.wait()

    monkeypatch.setattr(store.writer, "write_changes", write_during_flush)
    echo_value.using(delay=3600).enqueue()
    wait_until(lambda: store._thread)
    with monkeypatch.context() as patch:
        patch.setattr(store, "wake", wait_for_commit)
        assert not store.flush(0.05)
    assert store.problem is None
    assert not store.flush(0.05)
    log.get_single_record("store.unavailable")
    blocker.release()


def test_always_stored_jobs_past_local_limit_do_not_list_transaction_jobs(
    enable_store, settings, monkeypatch
):
    enable_store()
    settings.ORDOQ_MAX_QUEUED = 10
    listing_calls = []
    monkeypatch.setattr(
        transactions, "list_uncommitted_jobs", lambda: listing_calls.append(1) or []
    )
    with transaction.atomic():
        for _ in range(30):
            echo_value.using(store="always").enqueue()
    assert not listing_calls
