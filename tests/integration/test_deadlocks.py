"""Tests conditions that could deadlock or stall a queue, through the public API."""

import asyncio
import gc
import logging
import threading
import time
import tracemalloc

import pytest
from django.db import transaction

import ordoq_django as ordoq
from ordoq_django import signals
from ordoq_django.execution.enqueue import EnqueueOptions
from ordoq_django.lifecycle import current
from ordoq_django.testing import hold_jobs
from tests.support import (
    TEST_TIMEOUT,
    RecordingHandler,
    call_function,
    do_nothing,
    raise_error,
    wait_until,
)


@pytest.fixture(params=["handler", "receiver"])
def blocked_event_listener(request, log, blocker):
    if request.param == "handler":
        log.addFilter(lambda record: record.levelno < logging.ERROR or blocker())
    else:
        signals.job_terminal.connect(blocker)
    yield blocker
    signals.job_terminal.disconnect(blocker)


def test_blocked_event_listener_occupies_no_worker_and_backlog_is_counted(blocked_event_listener):
    for job in [call_function.enqueue(raise_error) for _ in range(8)]:
        wait_until(lambda job=job: job.state == "failed")
    blocked_event_listener.wait()
    assert call_function.enqueue(int, "7").result(TEST_TIMEOUT) == 7
    assert ordoq.stats().reports >= 8


def test_blocked_report_thread_is_marked_stuck_and_replaced(log, blocker, monkeypatch):
    monkeypatch.setattr("ordoq_django.core.event_emitter.REPORT_TIMEOUT", 0.1)
    log.addFilter(lambda record: record.event != "task.failed" or blocker())
    call_function.enqueue(raise_error)
    blocker.wait()
    call_function.enqueue(do_nothing)
    assert log.get_single_record("task.completed")
    assert log.get_single_record("queue.degraded").reason == "a thread is stuck in a report"
    assert (ordoq.stats().stuck, ordoq.stats().degraded) == (1, True)
    blocker.release()
    wait_until(lambda: not ordoq.stats().degraded)


def test_callback_timeout_does_not_block_next_callback(settings, log, blocker):
    settings.ORDOQ_TIMEOUT = 0.2
    called = threading.Event()
    blocked_job = call_function.using(callback=blocker).enqueue(do_nothing)
    blocker.wait()
    call_function.using(callback=lambda _: called.set()).enqueue(do_nothing)
    assert called.wait(TEST_TIMEOUT)
    failure = log.get_single_record("task.callback_failed")
    assert (failure.id, failure.error) == (blocked_job.id, "callback timeout after 0.2s")


def test_blocked_start_receiver_does_not_consume_job_timeout(blocker):
    signals.job_execute_start.connect(blocker)
    try:
        assert call_function.using(timeout=2).enqueue(int, "7").result(TEST_TIMEOUT) == 7
    finally:
        signals.job_execute_start.disconnect(blocker)


def test_high_priority_job_behind_promoted_backlog_starts_within_two_jobs():
    with hold_jobs() as jobs:
        for _ in range(100):
            call_function.using(priority="low").enqueue(do_nothing)
        jobs.advance(60)
        high_priority_job = call_function.using(priority="high").enqueue(do_nothing)
        assert high_priority_job in (jobs.run_next(), jobs.run_next())


def wait_for_child(number):
    return call_function.enqueue(int, number).result()


async def await_children(number):
    return sum(
        await asyncio.gather(*[await call_function.aenqueue(int, value) for value in (number, 0)])
    )


@pytest.mark.parametrize("parent", [wait_for_child, await_children])
@pytest.mark.parametrize("concurrency", [None, 1])
def test_many_parents_waiting_for_children_do_not_deadlock(settings, parent, concurrency):
    settings.ORDOQ_PRESETS = {"default": {"concurrency": concurrency}}
    ordoq.pause()
    jobs = [call_function.enqueue(parent, number) for number in range(150)]
    ordoq.resume()
    assert [job.result(TEST_TIMEOUT) for job in jobs] == list(range(150))


@pytest.mark.parametrize("concurrency", [None, 1])
def test_fan_out_beyond_max_queued_does_not_deadlock(settings, concurrency):
    settings.ORDOQ_MAX_QUEUED, settings.ORDOQ_PRESETS = 5, {"default": {"concurrency": concurrency}}
    completed_numbers = []

    def enqueue_children():
        for number in range(30):
            call_function.using(wait=TEST_TIMEOUT * 2).enqueue(completed_numbers.append, number)

    ordoq.pause()
    parents = [call_function.enqueue(enqueue_children) for _ in range(4)]
    ordoq.resume()
    assert [job.result(TEST_TIMEOUT) for job in parents] == [None] * 4
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert len(completed_numbers) == 120


def test_wait_beyond_100_waiting_jobs_raises():
    def enqueue_recursively(depth):
        try:
            return call_function.enqueue(enqueue_recursively, depth + 1).result()
        except ordoq.InvalidJob as error:
            ordoq.close_gate()  # Otherwise the queued child would continue the recursion.
            return depth, str(error)

    depth, message = call_function.enqueue(enqueue_recursively, 0).result(TEST_TIMEOUT)
    assert (depth, "100 jobs are already waiting" in message) == (100, True)


def test_timed_out_attempt_counts_toward_preset_concurrency(settings, blocker):
    settings.ORDOQ_PRESETS = {"limited": {"concurrency": 1}}
    (stuck,) = blocker.occupy_workers(preset="limited", timeout=0.2)
    next_job = call_function.using(preset="limited").enqueue(do_nothing)
    wait_until(lambda: stuck.state == "failed")
    call_function.enqueue(do_nothing).result(TEST_TIMEOUT)
    assert next_job.state == "queued"
    blocker.release()
    next_job.result(TEST_TIMEOUT)


def test_late_success_cancels_pending_retry(blocker, log):
    (job,) = blocker.occupy_workers(timeout=0.2, retry=2, backoff=100)
    log.get_single_record("task.retrying")
    blocker.release()
    job.result(TEST_TIMEOUT)
    assert (job.attempts, log.get_event_names(job)) == (1, ["task.retrying", "task.completed"])


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_return_after_interrupt_does_not_count_as_success(mode):
    def suppress_interrupt():
        try:
            ordoq.sleep(TEST_TIMEOUT)
        except ordoq.JobInterrupted:
            return

    async def suppress_cancellation():
        try:
            await asyncio.sleep(TEST_TIMEOUT)
        except asyncio.CancelledError:
            return

    job = call_function.using(timeout=0.2, retry=1).enqueue(
        suppress_interrupt if mode == "sync" else suppress_cancellation
    )
    with pytest.raises(ordoq.JobTimedOut):
        job.result(TEST_TIMEOUT)


def test_dynamic_preset_names_do_not_leak_memory():
    def run_jobs_in_presets(names):
        for name in names:
            call_function.using(preset=f"customer-{name}").enqueue(do_nothing)
        assert ordoq.wait_idle(TEST_TIMEOUT)
        call_function.using(preset="extra").enqueue(do_nothing).result(TEST_TIMEOUT)

    run_jobs_in_presets(range(1500))
    tracemalloc.start()
    try:
        for start in range(1500, 6500, 100):
            run_jobs_in_presets(range(start, start + 100))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 1_500_000
    finally:
        tracemalloc.stop()


def test_overloaded_message_suggests_applicable_fix(settings, use_database):
    use_database(None)
    settings.ORDOQ_MAX_QUEUED = 1

    def get_rejection_message(wait):
        with pytest.raises(ordoq.Overloaded) as error:
            call_function.using(wait=wait).enqueue(do_nothing)
        return str(error.value)

    async def get_rejection_message_async():
        return get_rejection_message(60)

    with transaction.atomic():
        call_function.using(delay=60).enqueue(do_nothing)
        assert "your own transaction" in get_rejection_message(
            60
        ) and "wait=" not in get_rejection_message(60)
    assert "wait=" in get_rejection_message(0)
    assert "No capacity became available within 0.01s" in get_rejection_message(0.01)
    assert "aenqueue()" in asyncio.run(get_rejection_message_async())


def test_job_exposes_only_documented_read_only_attributes():
    job = call_function.enqueue(time.sleep, 0)
    public_names = {
        "id",
        "name",
        "state",
        "priority",
        "timeout",
        "attempts",
        "result",
        "retries_left",
        "cancel",
    }
    assert {name for name in dir(job) if not name.startswith("_")} == public_names
    for name in public_names:
        with pytest.raises(AttributeError):
            setattr(job, name, None)


def test_blocked_log_handler_is_isolated_and_receives_backlog_later(log, blocker, monkeypatch):
    monkeypatch.setattr("ordoq_django.core.event_emitter.REPORT_TIMEOUT", 0.6)
    blocked_handler, logger = RecordingHandler(), logging.getLogger("ordoq")
    blocked_handler.addFilter(lambda record: record.event == "task.failed" and (blocker() or True))
    logger.addHandler(blocked_handler)
    try:
        for _ in range(30):
            call_function.enqueue(raise_error)
        wait_until(lambda: len(log.filter_records("task.failed")) == 30)
        assert ordoq.stats().stuck == 1
        blocker.release()
        wait_until(lambda: len(blocked_handler.records) == 30)
    finally:
        logger.removeHandler(blocked_handler)


def test_fan_out_during_drain_completes(settings):
    settings.ORDOQ_MAX_QUEUED, completed_numbers = 5, []

    def enqueue_children():
        wait_until(lambda: ordoq.state() == "closed")
        for number in range(30):
            call_function.using(wait=TEST_TIMEOUT).enqueue(completed_numbers.append, number)

    for _ in range(4):
        call_function.enqueue(enqueue_children)
    ordoq.drain(TEST_TIMEOUT * 2)
    assert len(completed_numbers) == 120


def test_parents_waiting_for_paused_limited_preset_complete_after_resume(settings):
    settings.ORDOQ_PRESETS = {"limited": {"concurrency": 1}}
    ordoq.pause("limited")
    jobs = [
        call_function.enqueue(lambda: call_function.using(preset="limited").enqueue(int).result())
        for _ in range(150)
    ]
    wait_until(lambda: ordoq.stats().in_flight == 0)
    ordoq.resume()
    assert [job.result(TEST_TIMEOUT) for job in jobs] == [0] * 150


def test_waiting_job_does_not_donate_preset_slot_to_unrelated_job(settings):
    settings.ORDOQ_PRESETS = {"limited": {"concurrency": 1}}
    limited_task, delayed_job = (
        call_function.using(preset="limited"),
        call_function.using(delay=3600).enqueue(do_nothing),
    )
    first = limited_task.enqueue(delayed_job.result)
    wait_until(lambda: first.state == "running" and not ordoq.stats().in_flight)
    second = limited_task.enqueue(do_nothing)
    unrelated_job = call_function.enqueue(second.result)
    wait_until(lambda: unrelated_job.state != "queued" and not ordoq.stats().in_flight)
    assert second.state == "queued"


def test_stuck_threads_blocking_preset_degrade_queue(settings, blocker):
    settings.ORDOQ_PRESETS = {"limited": {"concurrency": 1}}
    blocker.occupy_workers(preset="limited")[0].cancel()
    assert not ordoq.stats().degraded
    call_function.using(preset="limited").enqueue(do_nothing)
    assert ordoq.stats().degraded


def test_overloaded_job_does_not_reserve_name(settings):
    settings.ORDOQ_MAX_QUEUED = 1
    call_function.using(delay=3600).enqueue(do_nothing)
    admission, reserved_names = current.get_runtime().queue._admission, []

    class RecordingDict(dict):
        def setdefault(self, name, job):
            reserved_names.append(name)
            return super().setdefault(name, job)

    admission.names = RecordingDict()
    with pytest.raises(ordoq.Overloaded):
        call_function.using(name="n").enqueue(do_nothing)
    assert reserved_names == []


@pytest.mark.parametrize("outcome", ["success", "cancel"])
def test_blocked_finalizer_does_not_stall_timer_or_idle_workers(blocker, outcome):
    class BlockingFinalizer:
        def __del__(self):
            blocker()

    job = call_function.using(delay=0.05 if outcome == "success" else 3600).enqueue(
        id, BlockingFinalizer()
    )
    if outcome == "cancel":
        job.cancel()
    blocker.wait()
    assert (
        call_function.using(delay=0.01).enqueue(int).result(TEST_TIMEOUT)
        == call_function.enqueue(int).result(TEST_TIMEOUT)
        == 0
    )


def test_frame_without_module_name_does_not_crash_worker():
    with pytest.raises(ZeroDivisionError):
        call_function.enqueue(exec, "1 / 0", {"__name__": None}).result(TEST_TIMEOUT)


def test_worker_running_finalizer_is_not_counted_as_idle(blocker):
    class BlockingFinalizer:
        def __del__(self):
            blocker()

    job = call_function.using(delay=3600).enqueue(id, BlockingFinalizer())
    queue = job._record.queue
    wait_until(lambda: len(queue._monitor.idle_workers) == ordoq.stats().workers)
    queue._monitor.post_command(queue._scheduler.cancel, job._record, "cancelled on a worker")
    blocker.wait()
    assert call_function.enqueue(int).result(TEST_TIMEOUT) == 0


def test_exception_in_observer_does_not_end_timer_thread(capsys):
    class BrokenObserver:
        def handle_event(self, event):
            if event.name == "task.timeout_triggered":
                raise RuntimeError("broken observer")

    def add_observer(job):
        job.observers = (BrokenObserver(),)

    task = call_function.using(timeout=0.05)._copy_with(
        _per_call=EnqueueOptions(prepare=add_observer)
    )
    for _ in range(2):
        with pytest.raises(ordoq.JobTimedOut):
            task.enqueue(ordoq.sleep, TEST_TIMEOUT * 2).result(TEST_TIMEOUT)
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert capsys.readouterr().err.count("RuntimeError: broken observer") == 2


def test_calls_dropped_behind_blocked_receiver_are_counted(blocker, monkeypatch):
    monkeypatch.setattr("ordoq_django.core.event_emitter.REPORT_TIMEOUT", 0.6)
    signals.job_terminal.connect(blocker)
    try:
        call_function.enqueue(str)
        blocker.wait()
        for _ in range(600):  # Each job emits two events, and 1,000 calls are buffered.
            call_function.enqueue(str)
        wait_until(lambda: ordoq.stats().unreported == 200, timeout=TEST_TIMEOUT)
    finally:
        signals.job_terminal.disconnect(blocker)
