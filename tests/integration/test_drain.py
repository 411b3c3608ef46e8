import threading
from contextlib import nullcontext

import pytest

import ordoq_django as ordoq
from tests.support import TEST_TIMEOUT, call_function, do_nothing, raise_error, wait_until


def defer_until_drain(action):
    """Return a function that calls `action` after the drain has started."""

    def wait_and_call():
        wait_until(lambda: ordoq.state() == "closed")
        return action()

    return wait_and_call


def test_drain_logs_outstanding_jobs_runs_them_in_order_and_closes_queue(settings, log):
    settings.ORDOQ_WORKERS, settings.ORDOQ_AUTOSTART = 1, False
    order = []
    for priority in ("low", "high", "normal"):
        call_function.using(priority=priority).enqueue(order.append, priority)
    ordoq.drain()
    ordoq.drain()
    assert order == ["high", "normal", "low"]
    record = log.get_single_record("queue.draining")
    assert (record.levelname, record.outstanding) == ("WARNING", 3)
    assert record.tasks == "tests.support.call_function:3"
    assert log.get_single_record("queue.drained")
    with pytest.raises(ordoq.ShuttingDown):
        call_function.enqueue(do_nothing)
    with pytest.raises(ordoq.InvalidJob):
        ordoq.start()


def test_drain_allows_follow_ups_and_retries_and_waits_for_callbacks():
    callback_ids = []
    parent = call_function.enqueue(
        defer_until_drain(
            lambda: call_function.using(callback=callback_ids.append).enqueue(do_nothing)
        )
    )
    delaying = call_function.enqueue(
        defer_until_drain(lambda: call_function.using(delay=1).enqueue(do_nothing))
    )
    retrying = call_function.using(retry=2, backoff=0.01).enqueue(defer_until_drain(raise_error))
    ordoq.drain()
    assert callback_ids == [parent.result(0).id]
    assert retrying.attempts == 3
    with pytest.raises(ordoq.ShuttingDown):
        delaying.result(0)


def test_drain_runs_jobs_due_before_deadline_and_drops_unrunnable_jobs(log):
    ordoq.pause("paused")
    due_job = call_function.using(delay=0.1).enqueue(do_nothing)
    retrying_job = call_function.using(retry=1, backoff=250).enqueue(defer_until_drain(raise_error))
    unrunnable_jobs = [
        call_function.using(delay=3600).enqueue(do_nothing),
        call_function.using(preset="paused").enqueue(do_nothing),
        call_function.using(preset="paused", delay=150).enqueue(do_nothing),
        call_function.using(name="locked", delay=150).enqueue(do_nothing),
    ]
    ordoq.lock("locked")
    ordoq.drain(200)
    assert due_job.state == "succeeded"
    assert log.get_event_names(retrying_job) == ["task.retrying", "task.retry_failed"]
    for job in unrunnable_jobs:
        assert log.get_event_names(job) == ["task.dropped"]
        with pytest.raises(ordoq.JobCancelled):
            job.result(0)


def test_drain_with_closed_gate_drops_jobs_without_waiting():
    ordoq.pause()
    job = call_function.enqueue(do_nothing)
    ordoq.close_gate("down")
    ordoq.resume()
    ordoq.drain(200)
    assert job.state == "dropped"


@pytest.mark.parametrize("timeout", [0, 0.1])
def test_drain_deadline_interrupts_running_attempts(settings, blocker, log, timeout):
    settings.ORDOQ_WORKERS = 2
    started, interrupted = threading.Event(), threading.Event()

    def sleep_until_interrupted():
        with pytest.raises(ordoq.JobInterrupted):
            started.set()
            ordoq.sleep(TEST_TIMEOUT * 2)
        interrupted.set()

    jobs = [
        *blocker.occupy_workers(retry=3),
        call_function.enqueue(sleep_until_interrupted),
        call_function.enqueue(do_nothing),
    ]
    assert started.wait(TEST_TIMEOUT)
    with pytest.raises(ordoq.DrainTimeout):
        ordoq.drain(timeout)
    assert interrupted.wait(TEST_TIMEOUT)
    started_by_id = {record.id: record.started for record in log.filter_records("task.dropped")}
    assert [started_by_id[job.id] for job in jobs] == [True, True, False]


def test_drain_without_finish_queued_waits_only_for_running_attempts(settings):
    settings.ORDOQ_WORKERS = 1
    running, waiting = (
        call_function.enqueue(defer_until_drain(do_nothing)),
        call_function.enqueue(do_nothing),
    )
    wait_until(lambda: running.state == "running")
    ordoq.drain(finish_queued=False)
    assert (running.state, waiting.state) == ("succeeded", "dropped")


def test_drain_called_from_job_waits_for_other_jobs():
    other_job = call_function.enqueue(defer_until_drain(do_nothing))
    call_function.enqueue(ordoq.drain).result(TEST_TIMEOUT)
    assert other_job.state == "succeeded"


def test_concurrent_drains_complete_each_job_once(log):
    jobs = [call_function.enqueue(defer_until_drain(do_nothing)) for _ in range(20)]
    threads = [threading.Thread(target=ordoq.drain) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(TEST_TIMEOUT)
    assert [log.get_event_names(job) for job in jobs] == [["task.completed"]] * 20


def test_drain_called_from_only_worker_times_out(settings):
    settings.ORDOQ_WORKERS = 1
    ordoq.pause()
    draining, starved = call_function.enqueue(ordoq.drain, 0.1), call_function.enqueue(do_nothing)
    ordoq.resume()
    with pytest.raises(ordoq.DrainTimeout):
        draining.result(TEST_TIMEOUT)
    assert starved.state == "dropped"


@pytest.mark.parametrize("eager", [False, None])
def test_keyboard_interrupt_in_one_event_does_not_drop_other_events(settings, log, eager):
    settings.ORDOQ_EAGER = eager
    jobs = [call_function.using(delay=3600).enqueue(do_nothing) for _ in range(3)]

    def interrupt_first_drop(record):
        if (record.event, getattr(record, "id", None)) == ("task.dropped", jobs[0].id):
            raise KeyboardInterrupt
        return True

    log.addFilter(interrupt_first_drop)
    # In eager mode the caller dispatches events, so the KeyboardInterrupt propagates to it.
    with nullcontext() if eager is False else pytest.raises(KeyboardInterrupt):
        ordoq.drain()
    assert [log.get_event_names(job) for job in jobs[1:]] == [["task.dropped"]] * 2
