"""Tests async tasks on their shared event loop."""

import asyncio
import contextvars
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from asgiref.sync import sync_to_async
from django.db import transaction
from django.utils import translation

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from tests.integration.test_connections import fetch_labels, fetch_value
from tests.project.models import Row
from tests.support import TEST_TIMEOUT, call_function, wait_until

shop = contextvars.ContextVar("shop")
local = threading.local()


@ordoq_task
async def call_async(func, *args):
    return await func(*args)


class AsyncBlocker:
    """Suspends each calling coroutine until the test sets `is_released`."""

    def __init__(self):
        self.call_count, self.is_released = 0, False

    async def __call__(self):
        self.call_count += 1
        while not self.is_released:
            await asyncio.sleep(0.005)
        return asyncio.get_running_loop()


async def get_loop():
    return asyncio.get_running_loop()


def wait_for_results(jobs):
    return [job.result(TEST_TIMEOUT) for job in jobs]


def test_async_jobs_run_on_one_loop_up_to_async_workers_alongside_sync_jobs(settings, blocker):
    settings.ORDOQ_ASYNC_WORKERS, async_blocker = 30, AsyncBlocker()
    jobs = [call_async.enqueue(async_blocker) for _ in range(40)]
    blocker.occupy_workers(4)
    wait_until(lambda: async_blocker.call_count == 30)
    stats = ordoq.stats()
    assert (stats.in_flight, stats.async_in_flight, stats.queued) == (34, 30, 10)
    async_blocker.is_released = True
    blocker.release()
    assert len(set(wait_for_results([*jobs, call_function.enqueue(get_loop)]))) == 1


def test_async_jobs_respect_priority_and_pause(settings):
    settings.ORDOQ_ASYNC_WORKERS, order = 1, []

    async def record_step(label):
        order.append(label)

    ordoq.pause()
    for priority in ("low", "normal", "high"):
        call_async.using(priority=priority).enqueue(record_step, priority)
    assert (ordoq.stats().queued, order) == (3, [])
    ordoq.resume()
    assert ordoq.wait_idle(TEST_TIMEOUT) and order == ["high", "normal", "low"]


def test_preset_concurrency_covers_sync_and_async_jobs_in_fifo_order(settings):
    settings.ORDOQ_PRESETS, order = {"default": {"concurrency": 1}}, []

    def record_step(number):
        order.append(number)
        time.sleep(0.001)
        order.append(number)

    async def record_step_async(number):
        order.append(number)
        await asyncio.sleep(0.001)
        order.append(number)

    ordoq.pause()
    for number in range(60):
        call_async.enqueue(record_step_async, number) if number % 7 < 3 else call_function.enqueue(
            record_step, number
        )
    ordoq.resume()
    assert ordoq.wait_idle(TEST_TIMEOUT) and order == sorted(2 * list(range(60)))


def test_parent_donates_preset_slot_between_sync_and_async_jobs(settings):
    settings.ORDOQ_PRESETS = {"default": {"concurrency": 1}}

    async def await_sync_child():
        return await (await call_function.aenqueue(str, "done"))

    assert (
        call_function.enqueue(lambda: call_async.enqueue(await_sync_child).result()).result(
            TEST_TIMEOUT
        )
        == "done"
    )


def test_concurrent_async_jobs_have_isolated_contexts(settings):
    settings.ORDOQ_CONTEXT = [f"{__name__}.local"]

    def read_context():
        return shop.get(), translation.get_language(), local.name, getattr(local, "extra", None)

    async def read_context_after_sleep():
        await asyncio.sleep(0.001)
        return read_context()[:3]

    async def collect_contexts():
        await sync_to_async(setattr)(local, "extra", shop.get())
        contexts = [
            await read_context_after_sleep(),
            *await asyncio.gather(read_context_after_sleep(), asyncio.to_thread(read_context)),
        ]
        return {context[:3] for context in contexts}, await sync_to_async(read_context)()

    def enqueue_with_context(number):
        shop.set(number)
        local.name = number
        with translation.override(("fr", "de")[number % 2]):
            return call_async.enqueue(collect_contexts)

    jobs = [contextvars.copy_context().run(enqueue_with_context, number) for number in range(50)]
    for number, result in enumerate(wait_for_results(jobs)):
        expected = number, ("fr", "de")[number % 2], number
        assert result == ({expected}, (*expected, number))


def capture_name():
    @contextmanager
    def enter_name():
        local.name = "propagated"
        yield
        del local.name

    return enter_name


def test_carrier_function_state_is_visible_in_sync_calls(settings):
    settings.ORDOQ_CONTEXT = [f"{__name__}.capture_name"]
    assert (
        call_async.enqueue(sync_to_async(lambda: local.name)).result(TEST_TIMEOUT) == "propagated"
    )


def test_orm_calls_use_bounded_thread_count(database, settings):
    async_blocker = AsyncBlocker()

    async def create_row(label):
        await Row.objects.acreate(label=label)
        await async_blocker()
        return await sync_to_async(threading.current_thread)()

    jobs = [call_async.enqueue(create_row, str(number)) for number in range(60)]
    wait_until(lambda: async_blocker.call_count == 60)
    async_blocker.is_released = True
    assert len(set(wait_for_results(jobs))) <= settings.ORDOQ_WORKERS and len(fetch_labels()) == 60


def test_wait_for_sync_thread_does_not_consume_timeout(settings):
    settings.ORDOQ_WORKERS = 1
    task = call_async.using(timeout=1)
    assert (
        wait_for_results([task.enqueue(sync_to_async(time.sleep), 0.1) for _ in range(15)])
        == [None] * 15
    )


def test_transaction_spanning_sync_calls_excludes_other_jobs_writes(database, settings, log):
    settings.ORDOQ_WORKERS, async_blocker = 1, AsyncBlocker()

    async def leave_transaction_open():
        await sync_to_async(transaction.atomic().__enter__)()
        await Row.objects.acreate(label="uncommitted")
        await async_blocker()

    async def create_row():
        await Row.objects.acreate(label="committed")

    first = call_async.enqueue(leave_transaction_open)
    wait_until(lambda: async_blocker.call_count)
    second = call_async.enqueue(create_row)
    wait_until(lambda: second.state == "running")
    async_blocker.is_released = True
    wait_for_results([first, second])
    assert (
        fetch_labels() == ["committed"]
        and log.get_single_record("task.transaction_left_open").id == first.id
    )


def test_autocommit_disabled_by_job_is_restored_for_next_job(database, settings):
    settings.ORDOQ_WORKERS = 1

    async def disable_autocommit():
        await sync_to_async(transaction.set_autocommit)(False)
        await Row.objects.acreate(label="uncommitted")

    call_async.enqueue(disable_autocommit).result(TEST_TIMEOUT)
    call_async.enqueue(lambda: Row.objects.acreate(label="committed")).result(TEST_TIMEOUT)
    assert fetch_labels() == ["committed"]


def test_jobs_holding_sync_threads_while_awaiting_do_not_block_others(database, settings):
    async_blocker = AsyncBlocker()

    async def query_and_wait():
        await sync_to_async(fetch_value)("SELECT 1")
        await async_blocker()

    jobs = [call_async.enqueue(query_and_wait) for _ in range(settings.ORDOQ_WORKERS * 2)]
    wait_until(lambda: async_blocker.call_count == len(jobs))
    assert call_async.enqueue(lambda: Row.objects.acount()).result(TEST_TIMEOUT) == 0
    async_blocker.is_released = True
    wait_for_results(jobs)


def test_to_thread_calls_use_bounded_connection_count(database):
    active_calls, concurrency_samples = [], []

    def hold_connection():
        Row.objects.count()
        active_calls.append(1)
        time.sleep(0.1)
        concurrency_samples.append(len(active_calls))
        active_calls.pop()

    wait_for_results([call_async.enqueue(asyncio.to_thread, hold_connection) for _ in range(30)])
    assert 1 < max(concurrency_samples) <= 8


def test_concurrent_queryset_iterators_are_independent(database, settings):
    settings.ORDOQ_WORKERS = 2
    Row.objects.bulk_create(Row() for _ in range(20))

    async def count_rows():
        return len([row async for row in Row.objects.aiterator(chunk_size=2)])

    assert wait_for_results([call_async.enqueue(count_rows) for _ in range(10)]) == [20] * 10


def test_blocked_sync_call_marks_job_stuck_and_thread_is_replaced(settings, blocker):
    settings.ORDOQ_WORKERS = 1
    blocked_job = call_async.enqueue(sync_to_async(blocker))
    blocker.wait()
    other_job = call_async.enqueue(sync_to_async(str), "done")
    blocked_job.cancel()
    assert (other_job.result(TEST_TIMEOUT), ordoq.stats().stuck) == ("done", 1)
    blocker.release()
    wait_until(lambda: not ordoq.stats().stuck)


def test_sync_call_waiting_for_child_does_not_exhaust_threads(settings):
    settings.ORDOQ_WORKERS = 1

    def wait_for_child():
        return call_async.enqueue(sync_to_async(str), "done").result()

    assert call_async.enqueue(sync_to_async(wait_for_child)).result(TEST_TIMEOUT) == "done"


def test_job_blocking_loop_is_marked_stuck_and_loop_is_replaced(blocker, log):
    async def block_loop():
        ordoq.touch(0.1)
        blocker()

    old_loop = call_async.enqueue(get_loop).result(TEST_TIMEOUT)
    ordoq.pause()
    blocking_job, *queued_jobs = (
        call_async.enqueue(block_loop),
        *(call_async.enqueue(get_loop) for _ in range(5)),
    )
    ordoq.resume()
    with pytest.raises(ordoq.JobTimedOut) as error:
        blocking_job.result(TEST_TIMEOUT)
    (new_loop,) = set(wait_for_results(queued_jobs))
    assert new_loop is not old_loop and ordoq.stats().stuck == 1
    assert "block_loop" in [frame.function for frame in error.value.stack]
    assert "blocked the event loop" in log.get_single_record("queue.degraded").reason
    blocker.release()
    wait_until(lambda: old_loop.is_closed() and not ordoq.stats().stuck)


def test_blocked_loop_is_replaced_before_job_timeout_and_job_is_logged(blocker, log):
    async def block_loop():
        blocker()

    blocking_job = call_async.using(timeout=TEST_TIMEOUT * 2).enqueue(block_loop)
    blocker.wait()
    assert call_async.enqueue(get_loop).result(TEST_TIMEOUT) and blocking_job.state == "running"
    blocker.release()
    blocking_job.result(TEST_TIMEOUT)
    assert (
        f"the job {blocking_job.id} of {__name__}.call_async"
        in log.get_single_record("queue.degraded").reason
    )


def test_simultaneous_timeouts_do_not_replace_loop_or_degrade_queue(log):
    initial_loop = call_async.enqueue(get_loop).result(TEST_TIMEOUT)
    jobs = [call_async.using(timeout=0.2).enqueue(asyncio.sleep, TEST_TIMEOUT) for _ in range(100)]
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert {job.state for job in jobs} == {"failed"} and not log.filter_records("queue.degraded")
    assert call_async.enqueue(get_loop).result(TEST_TIMEOUT) is initial_loop


def test_job_end_cancels_only_its_pending_subtasks():
    async_blocker = AsyncBlocker()

    async def await_subtask():
        return await asyncio.create_task(async_blocker())

    async def start_subtask():
        return [asyncio.create_task(asyncio.sleep(TEST_TIMEOUT * 2))]

    other_job = call_async.enqueue(await_subtask)
    wait_until(lambda: async_blocker.call_count)
    assert call_async.enqueue(start_subtask).result(TEST_TIMEOUT)[0].cancelled()
    async_blocker.is_released = True
    assert other_job.result(TEST_TIMEOUT)


def test_coroutines_ignoring_cancellation_are_bounded_by_max_stuck(settings):
    settings.ORDOQ_ASYNC_WORKERS, settings.ORDOQ_MAX_STUCK, async_blocker = 2, 1, AsyncBlocker()

    async def ignore_cancellation():
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(TEST_TIMEOUT)
        await async_blocker()

    for _ in range(20):
        call_async.using(timeout=0.02).enqueue(ignore_cancellation)
    wait_until(lambda: ordoq.stats().degraded and not ordoq.stats().in_flight)
    assert ordoq.stats().stuck <= 5
    async_blocker.is_released = True
    assert ordoq.wait_idle(TEST_TIMEOUT)


def test_aenqueue_switches_thread_only_when_transaction_may_be_open(project):
    project.configure(LOGGING=None)
    project.migrate()
    project.run_scenario("integration_scripts.check_aenqueue_thread_switches")
