"""Scenarios for tests/e2e/store/test_store.py."""

import os
import signal
import subprocess
import sys
import time

from django.conf import settings
from django.db import transaction
from django.db.backends.signals import connection_created
lazy import pytest

import ordoq_django as ordoq
from ordoq_django.lifecycle import current
from ordoq_django.models import Lease, StoredJob
from tests.project import store_tasks, tasks
from tests.project.models import Row
from tests.support import wait_until


def create_file(name):
    (settings.PROJECT_DIRECTORY / name).touch()


def run_short_jobs_and_log_connections():
    connection_created.connect(lambda **_: tasks.append_log_line("connected"), weak=False)
    for _ in range(30):
        tasks.record.enqueue("job").result()
        time.sleep(0.05)


def run_job_after_persisting():
    ordoq.pause()
    job = tasks.record.enqueue("secret")
    tasks.record.using(store="never").enqueue("other")
    assert "secret" in wait_until(StoredJob.objects.all).get().payload
    ordoq.resume()
    job.result()


def enqueue_delayed_job_and_sleep():
    tasks.record.using(delay=3600).enqueue("delayed")
    time.sleep(0.5)


def enqueue_unserializable_jobs():
    queryset = Row.objects.all()
    ordoq.pause()
    for _ in range(3):
        store_tasks.increment_counter.using(callback=len).enqueue(2)
    job = store_tasks.show.enqueue(1, rows=queryset)
    for _ in range(3):
        tasks.record.enqueue("job")
    wait_until(lambda: StoredJob.objects.count() == 3)
    job.cancel()
    ordoq.resume()
    assert queryset._result_cache is None


def enqueue_failing_jobs():
    task = store_tasks.fail_until_repaired
    print(task.using(retry=1).enqueue("a").id, task.enqueue("b").id)


def discard_failed_and_queued_jobs(failed_id, queued_id):
    assert ordoq.lookup(failed_id).error == "ValueError"
    ordoq.discard(failed_id)
    with pytest.raises(ordoq.InvalidJob, match="is queued, and has not failed"):
        ordoq.discard(queued_id)


def enqueue_in_transactions_and_crash():
    ordoq.pause()
    task = tasks.record.using(store="always")
    with pytest.raises(KeyError), transaction.atomic():
        task.enqueue("rolled back")
        raise KeyError
    with transaction.atomic():
        task.using(name="unique").enqueue("committed")
        with pytest.raises(ordoq.DuplicateName):
            task.using(name="unique").enqueue("duplicate")
        with pytest.raises(ordoq.InvalidJob, match="argument 1 is or contains"):
            task.enqueue(object())
    os.kill(os.getpid(), signal.SIGKILL)


def enqueue_duplicate_and_expire_leases():
    with pytest.raises(ordoq.DuplicateName) as raised:
        tasks.record.using(store="always", name="unique").enqueue("other process")
    assert raised.value.job.id == StoredJob.objects.get().id
    StoredJob.objects.update(available_at=0)
    Lease.objects.update(expires_at=0)


def fill_queue_and_store():
    task = tasks.record.using(store="always")
    with transaction.atomic():
        job = task.enqueue("local")
    job.result()
    ordoq.pause()
    assert [task.enqueue(label).state for label in "abc"] == ["queued", "handed_off", "handed_off"]
    with pytest.raises(ordoq.Overloaded, match="ORDOQ_MAX_STORED"):
        wait_until(lambda: not task.enqueue("overflow"))


def enqueue_named_jobs_while_paused():
    ordoq.pause()
    for name in ("cancel", "lock", "run"):
        tasks.record.using(name=name).enqueue(name)
    tasks.wait_for_file("go")
    ordoq.resume()
    tasks.wait_for_file("never")


def control_named_jobs():
    wait_until(lambda: StoredJob.objects.count() == 3)
    assert ordoq.cancel("cancel")
    ordoq.lock("lock")
    create_file("go")
    wait_until(StoredJob.objects.filter(state="succeeded").exists)
    job_ids = StoredJob.objects.order_by("saved_at").values_list("pk", flat=True)
    states = [ordoq.lookup(job_id).state for job_id in job_ids]
    assert states == ["cancelled", "locked", "succeeded"]
    ordoq.unlock("lock")


def enqueue_dedicated_jobs():
    task = tasks.record.using(preset="heavy")
    assert ordoq.lookup(task.enqueue("job")).state == "queued"
    assert task.enqueue("cancelled").cancel()


def corrupt_job_rows():
    def update_row(label, **changes):
        assert StoredJob.objects.filter(payload__contains=f'["{label}"]').update(**changes)

    update_row("a", task="tests.project.tasks.append_log_line")
    update_row("b", task="missing.task")
    update_row("c", version=99)
    update_row("d", payload="{")
    update_row("f", task="exits.task")


def enqueue_always_and_auto_stored_jobs():
    with transaction.atomic():
        tasks.record.using(store="always").enqueue("always")
        Row.objects.create()
    tasks.record.using(delay=2).enqueue("auto")


def interrupt_jobs_at_drain_deadline():
    for retry_count in (1, 0):
        print(tasks.record.using(retry=retry_count).enqueue(retry_count, after="go").id)
    wait_until(lambda: ordoq.stats().in_flight == 2)
    with pytest.raises(ordoq.DrainTimeout):
        ordoq.drain(0.1)


def persist_django_task():
    ordoq.pause()
    print(store_tasks.double_number.enqueue(21).id)
    ordoq.drain(finish_queued=False)


def print_django_task_result(result_id):
    result = store_tasks.double_number.get_result(result_id)
    print(result.status, result.args, result._return_value)


def mark_rows_ended(states_and_ages):
    for row, (state, age_hours) in zip(StoredJob.objects.all(), states_and_ages, strict=True):
        row.state, row.ended_at = state, time.time() - age_hours * 3600
        row.save()


def assert_async_jobs_leak_no_threads():
    task = tasks.record_async.using(store="always")
    task.enqueue("first").result()
    # Up to ORDOQ_WORKERS more threads may start to run the jobs' queries.
    max_thread_count = len(sys._current_frames()) + settings.ORDOQ_WORKERS
    ordoq.pause()
    jobs = [task.enqueue(label) for label in range(60)]
    ordoq.resume()
    assert ordoq.wait_idle() and all(job.state == "succeeded" for job in jobs)
    wait_until(lambda: len(sys._current_frames()) <= max_thread_count)


def poll_while_job_is_queued_locally():
    for _ in range(2):
        tasks.record.using(store="never").enqueue("busy", after="go")
    tasks.record.using(store="always").enqueue("job", sleep_seconds=0.3)
    StoredJob.objects.update(available_at=0)
    current.get_runtime().enter_server_mode()
    wait_until(StoredJob.objects.exclude(owner="").exists)
    create_file("go")


def enqueue_oversized_jobs():
    for size in (20_000_000, *[1_000_000] * 40):
        store_tasks.raise_value_error.enqueue("x" * size)
    store_tasks.compute_power_of_ten.using(queue_name="stored").enqueue(5000)
    tasks.record.using(store="always").enqueue("job").result()
    wait_until(lambda: StoredJob.objects.exclude(ended_at=None).count() == 43)
    assert StoredJob.objects.filter(state="failed", payload="").count() == 1


def fill_and_empty_store():
    task = tasks.record.using(store="always", delay=3600)
    with pytest.raises(ordoq.Overloaded):
        wait_until(lambda: not task.enqueue("job"))
    StoredJob.objects.all().delete()
    wait_until(lambda: not current.get_runtime().store.is_full)


def enqueue_mutating_job():
    print(store_tasks.mutate_arguments.enqueue({"items": [1, 2]}, Row.objects.create()).id)


def reuse_job_name():
    task = tasks.record.using(store="always", name="unique")
    for _ in range(20):
        task.enqueue("ran").result()
        assert task.using(delay=600).enqueue("never").cancel()
    stale_job = task.using(delay=600).enqueue("never")
    StoredJob.objects.filter(pk=stale_job.id).update(state="cancelled", unique_name_hash=None)
    task.enqueue("ran").result()
    assert stale_job.state == "cancelled"


def persist_jobs_of_two_presets():
    ordoq.pause()
    for index in range(110):
        tasks.record.using(preset="paused" if index < 10 else "default").enqueue(index)
    ordoq.drain(finish_queued=False)


def claim_jobs_with_one_preset_paused():
    ordoq.pause("paused")
    current.get_runtime().enter_server_mode()
    wait_until(lambda: ordoq.stats().completed == 100)


def enqueue_parent_job_and_sleep():
    store_tasks.wait_for_child_jobs.enqueue()
    time.sleep(60)


def retry_django_task_in_worker():
    result = store_tasks.fail_django_task_until_repaired.enqueue()
    wait_until(StoredJob.objects.all)
    create_file("repaired")
    ordoq.retry(result.id)
    subprocess.run([sys.executable, "manage.py", "ordoq_worker", "--burst"])
    result.refresh()
    assert result.status == "SUCCESSFUL"


def persist_job_during_forwarding():
    tasks.record.using(preset="durable").enqueue("job")
    assert wait_until(StoredJob.objects.all).get().state == "running"
    create_file("repaired")


def enqueue_and_raise_keyboard_interrupt():
    ordoq.pause()
    tasks.record.enqueue("job")
    raise KeyboardInterrupt
