"""Tests the `on_duplicate` option within one process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import transaction

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.lifecycle import current
from ordoq_django.testing import hold_jobs
from tests.support import TEST_TIMEOUT, call_function

recorded_values = []
replace_task = call_function.using(name="shared", on_duplicate="replace")
ignore_task = call_function.using(name="shared", on_duplicate="ignore")


@pytest.fixture(autouse=True)
def empty_recorded_values():
    recorded_values.clear()


def test_ignore_returns_existing_job():
    with hold_jobs() as held_jobs:
        first, second = (ignore_task.enqueue(recorded_values.append, number) for number in (1, 2))
        held_jobs.run()
        ignore_task.enqueue(recorded_values.append, 3)
        held_jobs.run()
        assert (first.id, recorded_values, ordoq.stats().rejected) == (second.id, [1, 3], 0)


def test_replace_updates_arguments_due_time_and_existing_handles():
    with hold_jobs() as held_jobs:
        first = replace_task.using(delay=2).enqueue(str, 1)
        handles = {first}
        held_jobs.advance(1.5)
        second = replace_task.using(delay=2).enqueue(str, 2)
        held_jobs.advance(1.5)
        assert (held_jobs.run(), len(held_jobs.waiting), first.state) == ([], 1, "delayed")
        held_jobs.advance(0.5)
        held_jobs.run()
        assert (first.result(), first.id, second in handles) == ("2", second.id, True)


def test_replace_during_run_queues_single_follow_up(blocker):
    first = replace_task.enqueue(blocker)
    blocker.wait()
    jobs = [replace_task.enqueue(recorded_values.append, number) for number in range(50)]
    assert (
        call_function.enqueue(str).result(TEST_TIMEOUT) == ""
    )  # This proves that a worker was idle.
    assert (recorded_values, ordoq.stats().queued, first.state) == ([], 1, "running")
    blocker.release()
    jobs[0].result(TEST_TIMEOUT)
    assert recorded_values == [49] and first != jobs[0]


def test_waiter_on_replaced_job_receives_replacement_result():
    first = replace_task.using(delay=3600).enqueue(str, 1)

    async def await_first_job():
        return await first

    with ThreadPoolExecutor() as pool:
        futures = (
            pool.submit(first.result, TEST_TIMEOUT),
            pool.submit(asyncio.run, await_first_job()),
        )
        while len(first._cached_record.observers) < 2:
            ordoq.stats()
        replace_task.enqueue(str, 2)
        assert [future.result(TEST_TIMEOUT) for future in futures] == ["2", "2"]


@ordoq_task(on_duplicate="replace")
def enqueue_countdown(number, delay):
    if number:
        enqueue_countdown.using(name="count", delay=delay).enqueue(number - 1, delay)
    recorded_values.append(number)


def test_job_can_enqueue_its_own_name():
    with hold_jobs() as held_jobs:
        enqueue_countdown.using(name="count").enqueue(3, 60)
        held_jobs.run()
        assert recorded_values == [3]
        held_jobs.run_all()
    assert recorded_values == [3, 2, 1, 0]


def test_eager_follow_up_runs_after_running_duplicate(settings):
    settings.ORDOQ_EAGER = True
    enqueue_countdown.using(name="count").enqueue(3, 0)
    assert recorded_values == [3, 2, 1, 0]


def test_cancel_by_name_also_cancels_follow_up(blocker):
    replace_task.enqueue(blocker)
    blocker.wait()
    follow_up = replace_task.enqueue(recorded_values.append, 1)
    assert ordoq.cancel("shared") and ordoq.wait_idle(TEST_TIMEOUT)
    assert (follow_up.state, recorded_values) == ("cancelled", [])


def test_replacement_inherits_lock_and_needs_no_capacity(settings):
    settings.ORDOQ_MAX_QUEUED = 1
    with hold_jobs() as held_jobs:
        replace_task.enqueue(recorded_values.append, 1)
        ordoq.lock("shared")
        assert replace_task.enqueue(recorded_values.append, 2).state == "locked"
        ordoq.unlock("shared")
        held_jobs.run()
    assert recorded_values == [2]


def test_rolled_back_job_does_not_replace_existing_job(use_database):
    use_database(None)
    ordoq.pause()
    replace_task.enqueue(recorded_values.append, "committed")
    with transaction.atomic():
        replace_task.enqueue(recorded_values.append, "rolled back")
        transaction.set_rollback(True)
    ordoq.resume()
    assert ordoq.wait_idle(TEST_TIMEOUT) and recorded_values == ["committed"]


@pytest.mark.parametrize(("rolls_back", "expected"), [(True, [2]), (False, [1])])
def test_ignore_with_uncommitted_duplicate_in_other_thread_depends_on_commit(
    use_database, rolls_back, expected
):
    use_database(None)
    with transaction.atomic(), ThreadPoolExecutor() as pool:
        assert ignore_task.enqueue(recorded_values.append, 1) == ignore_task.enqueue(
            recorded_values.append, "never"
        )
        pool.submit(ignore_task.enqueue, recorded_values.append, 2).result()
        transaction.set_rollback(rolls_back)
    assert ordoq.wait_idle(TEST_TIMEOUT) and recorded_values == expected


def test_job_without_on_commit_is_not_ignored_for_uncommitted_duplicate(use_database):
    use_database(None)
    with transaction.atomic():
        ignore_task.enqueue(recorded_values.append, 1)
        ignore_task.using(on_commit=False).enqueue(recorded_values.append, 2)
        transaction.set_rollback(True)
    assert ordoq.wait_idle(TEST_TIMEOUT) and recorded_values == [2]


def test_unlocked_follow_up_replaces_pending_retry_once():
    def enqueue_follow_up_and_fail():
        recorded_values.append(replace_task.enqueue(str, "follow-up"))
        raise OSError

    with hold_jobs() as held_jobs:
        replace_task.using(retry=1, backoff=60).enqueue(enqueue_follow_up_and_fail)
        held_jobs.run()
        # The store calls `set_lock` in this way for a command from another process.
        queue = current.get_runtime().queue
        queue._monitor.run_command(
            queue._scheduler.set_lock, recorded_values[0]._cached_record, False
        )
        assert len(held_jobs.run_all()) == 1
        assert (recorded_values[0].result(), ordoq.stats().queued) == ("follow-up", 0)


def test_drain_drops_follow_up_once(blocker, log):
    replace_task.enqueue(blocker)
    blocker.wait()
    follow_up = replace_task.enqueue(recorded_values.append, 1)
    with pytest.raises(ordoq.DrainTimeout):
        ordoq.drain(0)
    assert (log.get_event_names(follow_up), ordoq.stats().queued) == (["task.dropped"], 0)


def test_invalid_on_duplicate_raises_with_suggestion():
    with pytest.raises(ordoq.InvalidJob, match="Did you mean 'replace'"):
        call_function.using(on_duplicate="replce")
    with pytest.raises(ordoq.InvalidJob, match="Add name="):
        call_function.using(on_duplicate="ignore").enqueue(str)
    assert enqueue_countdown.enqueue(0, 0).result(TEST_TIMEOUT) is None
