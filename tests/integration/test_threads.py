"""Tests the threaded queue through the public API."""

import asyncio
import gc
import itertools
import logging
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.utils import timezone

import ordoq_django as ordoq
from ordoq_django import signals
from ordoq_django.core import threads
from ordoq_django.core.threaded import ThreadedQueue
from ordoq_django.lifecycle import current
from tests.support import TEST_TIMEOUT, Blocker, call_function, do_nothing, raise_error, wait_until


def get_queue():
    return current.get_runtime().queue


def list_worker_threads():
    return [thread for thread in threading.enumerate() if thread.name == "ordoq-worker"]


def test_job_runs_on_worker_thread_and_handle_reports_attributes():
    job = call_function.using(name="n", priority="high").enqueue(threading.get_ident)
    assert job.result(TEST_TIMEOUT) != threading.get_ident()
    assert (job.name, job.priority, job.timeout) == ("n", ordoq.Priority.HIGH, 15)
    assert (job.state, job.attempts, job.cancel()) == ("succeeded", 1, False)
    assert ordoq.lookup(job.id) == ordoq.JobSnapshot(job.id, "succeeded", 1, None, None)


def test_resume_wakes_all_workers_up_to_worker_limit(blocker):
    ordoq.pause()
    for _ in range(6):
        call_function.enqueue(blocker)
    ordoq.resume()
    blocker.wait(4)
    stats = ordoq.stats()
    assert (stats.in_flight, stats.queued, ordoq.wait_idle(0.01)) == (4, 2, False)


@pytest.mark.parametrize("error", [ValueError, SystemExit, KeyboardInterrupt, GeneratorExit])
def test_any_exception_fails_job_and_worker_continues(settings, error):
    settings.ORDOQ_WORKERS = 1

    def raise_error():
        raise error

    job = call_function.enqueue(raise_error)
    with pytest.raises(Exception) as raised:  # A BaseException would abort the calling view.
        job.result(TEST_TIMEOUT)
    assert error in (raised.type, type(raised.value.__cause__))
    assert ordoq.lookup(job.id).error == error.__name__
    assert call_function.enqueue(int, "7").result(TEST_TIMEOUT) == 7


def test_result_timeout_raises_timeout_error(blocker):
    (job,) = blocker.occupy_workers()
    with pytest.raises(TimeoutError, match="still running"):
        job.result(timedelta(milliseconds=10))


def test_awaited_job_returns_result_or_raises():
    async def await_jobs():
        with pytest.raises(ValueError, match="boom"):
            await (await call_function.aenqueue(raise_error))
        return await (await call_function.using(delay=0.05).aenqueue(int, "7"))

    assert asyncio.run(await_jobs()) == 7


def test_datetime_delay_does_not_start_job_early():
    due_at = timezone.now() + timedelta(milliseconds=200)
    call_function.using(delay=3600).enqueue(do_nothing)
    assert call_function.using(delay=due_at).enqueue(timezone.now).result(TEST_TIMEOUT) >= due_at
    assert (
        call_function.using(delay=due_at - timedelta(days=1)).enqueue(int).result(TEST_TIMEOUT) == 0
    )


def test_sequential_jobs_do_not_each_wake_timer(monkeypatch):
    timer_wakeups, original_method = [], ThreadedQueue._process_timers
    monkeypatch.setattr(
        ThreadedQueue,
        "_process_timers",
        lambda *args: timer_wakeups.append(1) or original_method(*args),
    )
    completed = threading.Semaphore(0)
    for index in range(101):
        call_function.enqueue(completed.release)
        assert completed.acquire(timeout=TEST_TIMEOUT)
        if index == 0:
            wait_until(lambda: timer_wakeups and len(get_queue()._monitor.idle_workers) == 4)
            timer_wakeups.clear()
    assert len(timer_wakeups) < 5


def test_blocked_workers_time_out_and_are_replaced(blocker, log):
    blocked_jobs = blocker.occupy_workers(4, timeout=0.3)
    assert call_function.enqueue(int, "7").result(TEST_TIMEOUT) == 7
    for job in blocked_jobs:
        with pytest.raises(ordoq.JobTimedOut, match=r"^task timeout after 0\.3s$"):
            job.result(TEST_TIMEOUT)
    assert ordoq.stats().stuck == 4
    blocker.release()
    wait_until(lambda: len(list_worker_threads()) == 4 and not ordoq.stats().stuck)
    assert {job.state for job in blocked_jobs} == {"failed"}


def test_pool_beyond_max_stuck_shrinks_and_recovers(settings, blocker, log):
    settings.ORDOQ_WORKERS, settings.ORDOQ_MAX_STUCK = 1, 1
    for _ in range(2):
        blocker.occupy_workers()[0].cancel()
    job = call_function.enqueue(do_nothing)
    assert log.get_single_record("queue.degraded").levelname == "ERROR"
    stats = ordoq.stats()
    assert (stats.degraded, stats.workers, len(list_worker_threads()), job.state) == (
        True,
        0,
        2,
        "queued",
    )
    blocker.release()
    job.result(TEST_TIMEOUT)
    wait_until(lambda: len(list_worker_threads()) == 1)
    assert not ordoq.stats().degraded


def call_forever(step):
    while True:
        step()


INTERRUPTION_POINTS = {
    "sleep": lambda: ordoq.sleep(TEST_TIMEOUT * 2),
    "checkpoint": lambda: call_forever(ordoq.checkpoint),
    "touch": lambda: call_forever(ordoq.touch),
    "progress": lambda: call_forever(lambda: ordoq.progress(1, 2)),
    "result": lambda: call_function.using(delay=3600).enqueue(do_nothing).result(),
}


@pytest.mark.parametrize("point", INTERRUPTION_POINTS)
def test_interrupt_is_raised_once_and_allows_cleanup(point):
    started, cleaned = threading.Event(), threading.Event()

    def run_until_interrupted():
        try:
            started.set()
            INTERRUPTION_POINTS[point]()
        except ordoq.JobInterrupted:
            ordoq.checkpoint()
            ordoq.sleep(0.01)
            cleaned.set()

    job = call_function.enqueue(run_until_interrupted)
    assert started.wait(TEST_TIMEOUT)
    assert ordoq.cancel(job.id)
    assert cleaned.wait(TEST_TIMEOUT)
    with pytest.raises(ordoq.JobCancelled):
        job.result(0)


def test_job_helpers_inside_task_apply_to_current_job(blocker):
    def call_job_helpers():
        ordoq.touch(100)
        ordoq.progress(3, 10)
        blocker()
        return ordoq.current_job(), ordoq.remaining()

    job = call_function.enqueue(call_job_helpers)
    blocker.wait()
    assert ordoq.lookup(job.id).progress == (3, 10)
    blocker.release()
    handle, remaining = job.result(TEST_TIMEOUT)
    assert handle == job
    assert 30 < remaining <= 100


def test_job_helpers_outside_task_return_none():
    results = ordoq.touch(), ordoq.checkpoint(), ordoq.progress(1, 2), ordoq.sleep(0)
    assert {*results, ordoq.remaining(), ordoq.current_job()} == {None}


@pytest.mark.parametrize("wait", [ordoq.wait_idle, lambda: ordoq.current_job().result()])
def test_job_waiting_for_itself_raises(wait):
    with pytest.raises(ordoq.InvalidJob):
        call_function.enqueue(wait).result(TEST_TIMEOUT)


def test_full_queue_rejection_is_logged_and_counted(settings, log):
    settings.ORDOQ_MAX_QUEUED = 1
    ordoq.pause()
    call_function.enqueue(do_nothing)
    for task in (call_function, call_function.using(wait=0.05)):
        with pytest.raises(ordoq.Overloaded):
            task.enqueue(do_nothing)
    assert [record.code for record in log.filter_records("task.rejected")] == ["overloaded"] * 2
    assert (ordoq.stats().rejected, ordoq.stats().queued) == (2, 1)


def test_wait_option_blocks_producers_until_capacity_is_available(settings):
    settings.ORDOQ_MAX_QUEUED = 2
    with ThreadPoolExecutor(8) as pool:
        jobs = list(
            pool.map(
                lambda index: call_function.using(wait=TEST_TIMEOUT).enqueue(int, index), range(500)
            )
        )
    assert [job.result(TEST_TIMEOUT) for job in jobs] == list(range(500))


def test_control_by_name_applies_only_to_active_job():
    ordoq.pause()
    job = call_function.using(name="n").enqueue(do_nothing)
    ordoq.lock("n")
    ordoq.resume()
    call_function.enqueue(do_nothing).result(TEST_TIMEOUT)
    assert (job.state, ordoq.stats().locked) == ("locked", 1)
    ordoq.unlock("n")
    job.result(TEST_TIMEOUT)
    assert ordoq.cancel(job.id) is False
    for operation in (ordoq.cancel, ordoq.lock, ordoq.unlock, ordoq.lookup):
        with pytest.raises(ordoq.JobNotFound):
            operation("n")


def test_lookup_of_forged_or_evicted_id_raises():
    first = call_function.enqueue(do_nothing)
    # History is ordered by end time, so `first` must end before the other jobs start.
    first.result(TEST_TIMEOUT)
    *_, previous, last = [call_function.enqueue(do_nothing) for _ in range(1099)]
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert ordoq.lookup(last.id).state == "succeeded"
    forged_id = f"{previous.id.rpartition('-')[0]}-{last.id.rpartition('-')[2]}"
    for job_id in (first.id, forged_id):
        with pytest.raises(ordoq.JobNotFound):
            ordoq.lookup(job_id)


def test_paused_preset_does_not_block_other_presets():
    ordoq.pause("report")
    report = call_function.using(preset="report").enqueue(do_nothing)
    call_function.enqueue(do_nothing).result(TEST_TIMEOUT)
    assert report.state == "queued"
    ordoq.resume("report")
    report.result(TEST_TIMEOUT)


def test_preset_concurrency_limit_reserves_worker_for_other_presets(settings, blocker):
    settings.ORDOQ_PRESETS = {"report": {"concurrency": 3}}
    blocker.occupy_workers(3, preset="report")
    waiting = call_function.using(preset="report", priority="immediate").enqueue(blocker)
    call_function.enqueue(do_nothing).result(TEST_TIMEOUT)
    assert waiting.state == "queued"


def test_closed_gate_rejects_new_jobs_blocks_queued_jobs_and_finishes_running_jobs(
    settings, blocker, log
):
    settings.ORDOQ_WORKERS = 1
    (running,), waiting = blocker.occupy_workers(), call_function.enqueue(do_nothing)
    ordoq.close_gate("migrating")
    with pytest.raises(ordoq.GateClosed, match="migrating"):
        call_function.enqueue(do_nothing)
    blocker.release()
    running.result(TEST_TIMEOUT)
    assert (ordoq.wait_idle(0.05), waiting.state) == (False, "queued")
    ordoq.open_gate()
    waiting.result(TEST_TIMEOUT)
    assert log.get_single_record("gate.closed").reason == "migrating"
    assert log.get_single_record("gate.opened")


def test_health_check_controls_gate_without_overriding_manual_close(settings):
    health_checks = [bool]
    settings.ORDOQ_HEALTH_GATE, settings.ORDOQ_HEALTH_INTERVAL = lambda: health_checks[0](), 0.01
    wait_until(lambda: "returned False" in (ordoq.stats().gate or ""))
    health_checks[0] = raise_error
    wait_until(lambda: "ValueError: boom" in ordoq.stats().gate)
    ordoq.close_gate("manual")
    health_checks[0] = object
    wait_until(lambda: ordoq.stats().gate == "manual")


def test_queue_without_autostart_runs_jobs_only_after_start(settings):
    settings.ORDOQ_AUTOSTART = False
    job = call_function.enqueue(do_nothing)
    assert (ordoq.state(), ordoq.wait_idle(0.05), list_worker_threads()) == ("created", False, [])
    ordoq.start()
    job.result(TEST_TIMEOUT)
    with pytest.raises(ordoq.InvalidJob, match="once"):
        ordoq.start()


def test_callback_runs_only_on_success_and_occupies_no_worker(settings, blocker, log):
    settings.ORDOQ_WORKERS = 1
    callback_ids = []
    call_function.using(callback=blocker).enqueue(do_nothing)
    blocker.wait()
    call_function.using(callback=callback_ids.append).enqueue(raise_error)
    call_function.using(callback=sys.exit).enqueue(do_nothing)
    job = call_function.using(callback=callback_ids.append).enqueue(do_nothing)
    job.result(TEST_TIMEOUT)
    blocker.release()
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert callback_ids == [job.id]
    assert log.get_single_record("task.callback_failed").error.startswith("SystemExit")


def test_full_callback_backlog_rejects_only_jobs_with_callbacks(settings, blocker):
    settings.ORDOQ_MAX_QUEUED = 2
    for _ in range(2):
        call_function.using(callback=blocker).enqueue(do_nothing).result(TEST_TIMEOUT)
    with pytest.raises(ordoq.Overloaded, match="callbacks"):
        call_function.using(callback=blocker).enqueue(do_nothing)
    call_function.enqueue(do_nothing).result(TEST_TIMEOUT)


class Payload:
    pass


@pytest.fixture
def disabled_garbage_collector(monkeypatch):
    # The log records that pytest captures would keep references to the job.
    monkeypatch.setattr(logging.getLogger("ordoq"), "disabled", True)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    "outcome", ["success", "failure", "retries", "timeout", "cancel", "parent"]
)
def test_finished_job_releases_all_references(outcome, mode, disabled_garbage_collector):
    def produce_outcome(payload):
        if outcome == "parent":
            call_function.using(delay=3600).enqueue(do_nothing)
        if outcome == "timeout":
            ordoq.touch(0.01)
            call_forever(ordoq.checkpoint)
        return raise_error() if outcome in ("failure", "retries") else payload

    async def produce_outcome_async(payload):
        return produce_outcome(payload)

    payload = Payload()
    reference = weakref.ref(payload)
    task = call_function.using(
        delay=3600 if outcome == "cancel" else 0, callback=len, retry=outcome == "retries"
    )
    job = task.enqueue(produce_outcome if mode == "sync" else produce_outcome_async, payload)
    if outcome == "cancel":
        job.cancel()
    del payload, job
    wait_until(lambda: reference() is None)


def test_finalizers_of_arguments_results_and_errors_run_outside_lock(disabled_garbage_collector):
    freed = threading.Semaphore(0)

    class FinalizerProbe(Exception):
        def __del__(self):
            ordoq.stats()  # This raises if the scheduler lock is held.
            freed.release()

    def return_or_raise_probe(argument, should_raise):
        if should_raise:
            raise FinalizerProbe
        return FinalizerProbe()

    call_function.enqueue(return_or_raise_probe, FinalizerProbe(), False)
    call_function.using(retry=2).enqueue(return_or_raise_probe, FinalizerProbe(), True)
    call_function.using(delay=3600).enqueue(return_or_raise_probe, FinalizerProbe(), False).cancel()
    assert all(freed.acquire(timeout=TEST_TIMEOUT) for _ in range(2 + 4 + 1))


def test_receiver_blocked_on_timeout_event_does_not_delay_timer(blocker):
    listener_blocker = Blocker()

    def block_on_timeout(metadata, **kwargs):
        if metadata["result"] == "timeout":
            listener_blocker()

    signals.job_terminal.connect(block_on_timeout)
    blocker.occupy_workers(timeout=0.1)
    listener_blocker.wait()
    assert call_function.using(delay=0.05).enqueue(int).result(TEST_TIMEOUT) == 0
    listener_blocker.release()


def test_retry_ending_before_its_event_is_dispatched_loses_no_worker(log, blocker):
    listener_blocker = Blocker()
    log.addFilter(lambda record: record.event != "task.retrying" or listener_blocker() or True)
    job = call_function.using(retry=1).enqueue(raise_error)
    wait_until(lambda: job.state == "failed")
    listener_blocker.release()
    blocker.occupy_workers(4)
    assert ordoq.stats().in_flight == 4


@pytest.mark.parametrize("failing_call_number", [1, 3])
def test_pool_recovers_from_thread_start_failure(monkeypatch, log, failing_call_number):
    call_numbers, start_thread = itertools.count(1), threads.start_thread

    def start_thread_or_fail(*args):
        # Thread 1 is the timer, and thread 3 is a worker.
        if next(call_numbers) == failing_call_number:
            raise RuntimeError("can't start new thread")
        return start_thread(*args)

    monkeypatch.setattr(threads, "start_thread", start_thread_or_fail)
    call_function.enqueue(do_nothing).result(TEST_TIMEOUT)
    wait_until(lambda: len(list_worker_threads()) == 4)
    assert "can't start new thread" in log.get_single_record("queue.degraded").reason


def test_reentrant_call_under_lock_allows_enqueue_and_rejects_stats():
    run_command = get_queue()._monitor.run_command
    run_command(lambda now: call_function.enqueue(do_nothing)).result(TEST_TIMEOUT)
    with pytest.raises(ordoq.InvalidJob, match="finalizer"):
        run_command(lambda now: ordoq.stats())


def test_abandoned_await_can_be_closed_under_lock():
    job = call_function.using(delay=3600).enqueue(do_nothing)

    async def abandon_await():
        awaitable = job.__await__()
        while not job._record.observers:
            future = next(awaitable)
            future._asyncio_future_blocking = False
            if not job._record.observers:
                await asyncio.wait([future])
        get_queue()._monitor.run_command(lambda now: awaitable.close())

    asyncio.run(abandon_await())
    wait_until(lambda: not job._record.observers)


def test_callback_waiting_for_itself_raises(log):
    call_function.using(callback=lambda _: ordoq.wait_idle()).enqueue(do_nothing)
    assert log.get_single_record("task.callback_failed").error.startswith("InvalidJob")


def test_misspelled_preset_logs_one_warning(settings, log):
    settings.ORDOQ_PRESETS = {"email": {}}
    for preset in ("emial", "emial", "email", "reports"):
        call_function.using(preset=preset).enqueue(do_nothing)
    assert log.get_single_record("queue.preset_undefined").advice == "Did you mean 'email'?"
