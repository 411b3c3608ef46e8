"""Tests the `backend` and `fallback` options, with a dummy backend as the forwarding target."""

import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, tzinfo

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.tasks import task
from django.utils import timezone, translation

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.checks import check_forwarding_targets
from ordoq_django.config import settings as conf
from ordoq_django.core import drain
from tests.support import TEST_TIMEOUT, call_function, raise_error, wait_until
from tests.support.task_backends import DUMMY, ENGINE, IMMEDIATE, ORDOQ, on_enqueue, stored

recorded_calls = []
sleep_started = threading.Semaphore(0)


@ordoq_task(preset="durable")
def record_attempt(*args, **kwargs):
    job, zone = ordoq.current_job(), timezone.get_current_timezone_name()
    recorded_calls.append(
        (args, kwargs, job.attempts, job.timeout, translation.get_language(), zone)
    )
    if args == ("fail",):
        raise_error()
    if args == ("sleep",):
        sleep_started.release()
        ordoq.sleep(TEST_TIMEOUT)


def record_failure(error, *steps):
    recorded_calls.append((type(error), steps))


@ordoq_task(preset="durable", on_failure=record_failure)
def raise_next_error(*steps):
    step = steps[ordoq.current_job().attempts - 1]
    raise {"snooze": ordoq.Retry(100), "transient": OSError(), "permanent": ValueError()}[step]


@pytest.fixture(autouse=True)
def configure_forwarding(settings):
    def configure_forwarding(option, target_backend=None, **options):
        settings.TASKS = {"default": ORDOQ, "db": target_backend or ENGINE}
        settings.ORDOQ_PRESETS = {"durable": {option: "db", **options}}

    recorded_calls.clear()
    return configure_forwarding


def run_forwarded_job():
    result = stored.pop(0)
    return result.task.call(*result.args)


def test_backend_forwards_job_with_arguments_options_and_context(configure_forwarding, log):
    configure_forwarding("backend", priority="high")
    with translation.override("fr"), timezone.override("Asia/Tokyo"):
        job = record_attempt.using(timeout=7, name="n").enqueue((1, "\0"), by={2: "b", 1: "a"})
    assert (job.state, recorded_calls, stored[0].task.priority) == ("handed_off", [], 50)
    assert log.get_single_record("task.handed_off").result_id == stored[0].id
    with pytest.raises(ordoq.InvalidJob, match="no result in this process"):
        job.result()
    assert run_forwarded_job() == {"id": job.id, "state": "succeeded"}
    assert recorded_calls == [
        (([1, "\0"],), {"by": {"2": "b", "1": "a"}}, 1, 7, "fr", "Asia/Tokyo")
    ]
    assert log.get_event_names(job) == ["task.handed_off", "task.completed"]


def test_forwarded_job_supports_retry_control_and_failure_hook(configure_forwarding):
    configure_forwarding("backend")
    raise_next_error.using(retry=2, retry_on=OSError).enqueue(
        "snooze", "snooze", "snooze", "transient", "permanent"
    )
    run_forwarded_job()
    assert stored[0].task.run_after > timezone.now() + timedelta(seconds=50)
    for _ in range(3):
        assert run_forwarded_job()["state"] == "handed_off"
    with pytest.raises(ValueError):
        run_forwarded_job()
    assert (stored, recorded_calls) == (
        [],
        [(ValueError, ("snooze", "snooze", "snooze", "transient", "permanent"))],
    )
    with pytest.raises(ordoq.InvalidJob, match="its retry_on is from using"):
        raise_next_error.using(retry_on=repr).enqueue()


def test_forwarded_job_retry_is_enqueued_with_backoff(configure_forwarding):
    configure_forwarding("backend", retry=1, backoff=100)
    record_attempt.enqueue("fail")
    assert run_forwarded_job()["state"] == "handed_off"
    assert 99 < (stored[0].task.run_after - timezone.now()).total_seconds() <= 125
    with pytest.raises(ValueError, match="boom"):
        run_forwarded_job()
    assert ([attempt[2] for attempt in recorded_calls], stored) == ([1, 2], [])


def test_immediate_backend_runs_all_retries(configure_forwarding):
    configure_forwarding("backend", IMMEDIATE, retry=10)
    record_attempt.enqueue("fail")
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert len(recorded_calls) == 11


def test_fallback_job_runs_locally_with_json_normalized_arguments(configure_forwarding):
    configure_forwarding("fallback")
    record_attempt.enqueue((1, 2)).result(TEST_TIMEOUT)
    assert (recorded_calls[0][0], stored) == (([1, 2],), [])


def test_fallback_forwards_overflow_without_losing_jobs(configure_forwarding, settings):
    configure_forwarding("fallback")
    settings.ORDOQ_MAX_QUEUED = 50
    ordoq.pause()
    for index in range(500):
        record_attempt.enqueue(index)
    assert (ordoq.stats().queued, len(stored)) == (50, 450)
    ordoq.resume()
    while stored:
        run_forwarded_job()
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert sorted(attempt[0][0] for attempt in recorded_calls) == list(range(500))


def test_fallback_still_rejects_closed_gate_and_duplicate_name(configure_forwarding):
    configure_forwarding("fallback")
    record_attempt.using(name="n", delay=60).enqueue()
    with pytest.raises(ordoq.DuplicateName):
        record_attempt.using(name="n").enqueue()
    ordoq.close_gate("down")
    with pytest.raises(ordoq.GateClosed):
        record_attempt.enqueue()


def test_drain_forwards_waiting_jobs_first_and_running_jobs_only_with_retries(
    configure_forwarding, settings
):
    configure_forwarding("fallback")
    settings.ORDOQ_WORKERS = 2
    backing_off = record_attempt.using(retry=1, backoff=200).enqueue("fail")
    wait_until(lambda: backing_off.state == "delayed")
    last_attempt, retryable = (
        record_attempt.enqueue("sleep"),
        record_attempt.using(retry=1).enqueue("sleep"),
    )
    assert sleep_started.acquire(timeout=TEST_TIMEOUT) and sleep_started.acquire(
        timeout=TEST_TIMEOUT
    )
    waiting, delayed = record_attempt.enqueue(), record_attempt.using(delay=3600).enqueue()
    locked = record_attempt.using(name="locked").enqueue()
    ordoq.lock("locked")
    was_running_at_forward = []
    on_enqueue[0] = lambda: was_running_at_forward.append(last_attempt.state == "running")

    with pytest.raises(ordoq.DrainTimeout):
        ordoq.drain(1)
    enqueued_after_drain = record_attempt.enqueue()

    due_times = {result.args[0]["id"]: result.task.run_after for result in stored}
    assert due_times.keys() == {
        job.id for job in (backing_off, retryable, waiting, delayed, enqueued_after_drain)
    }
    assert was_running_at_forward[:3] == [True] * 3
    assert due_times[waiting.id] is None
    assert abs(due_times[delayed.id] - timezone.now() - timedelta(hours=1)) < timedelta(
        seconds=TEST_TIMEOUT
    )
    assert due_times[backing_off.id] > timezone.now() + timedelta(seconds=150)
    assert (last_attempt.state, locked.state) == ("dropped", "dropped")


def test_job_is_forwarded_on_commit_and_cancelled_on_rollback(configure_forwarding, use_database):
    use_database(None)
    configure_forwarding("backend")
    with transaction.atomic():
        record_attempt.enqueue("committed")
        with transaction.atomic():
            rolled_back_job = record_attempt.enqueue("rolled back")
            transaction.set_rollback(True)
        assert stored == []
    assert (len(stored), rolled_back_job.state) == (1, "cancelled")


def test_job_enqueued_on_event_loop_is_forwarded_from_separate_thread(configure_forwarding):
    configure_forwarding("backend")
    threads = []
    on_enqueue[0] = lambda: threads.append(threading.current_thread())

    async def enqueue_job():
        record_attempt.enqueue()

    asyncio.run(enqueue_job())
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert [thread.name for thread in threads] == ["ordoq-hand-offs"]


def test_failed_forward_is_logged_as_dropped(configure_forwarding, log):
    configure_forwarding("backend")
    on_enqueue[0] = raise_error
    assert record_attempt.enqueue().state == "dropped"
    assert log.get_single_record("task.dropped").error == "ValueError: boom"


def test_blocked_backend_does_not_block_drain(configure_forwarding, log, blocker, monkeypatch):
    configure_forwarding("fallback")
    monkeypatch.setattr(drain, "GRACE_PERIOD", 0.1)
    on_enqueue[0] = blocker
    jobs = [record_attempt.using(delay=60).enqueue() for _ in range(2)]
    with pytest.raises(ordoq.DrainTimeout):
        ordoq.drain(0.1)
    assert [log.get_event_names(job) for job in jobs] == [["task.dropped"]] * 2


@pytest.mark.parametrize("option", ["backend", "fallback"])
@pytest.mark.parametrize(
    ("enqueue", "cause"),
    [
        (lambda: record_attempt.enqueue(1, datetime.now()), "argument 2 is not"),
        (lambda: record_attempt.enqueue(price=math.nan), "argument 'price' is not"),
        (lambda: record_attempt.using(callback=print).enqueue(), "callback is from using"),
        (lambda: ordoq_task(preset="durable")(lambda: 1).enqueue(), "cannot import its task"),
    ],
)
@pytest.mark.parametrize("eager", [False, None])
def test_unserializable_job_is_rejected_at_every_enqueue(
    configure_forwarding, settings, option, enqueue, cause, eager
):
    configure_forwarding(option)
    settings.ORDOQ_EAGER = eager
    for _ in range(2):
        with pytest.raises(ordoq.InvalidJob, match=cause):
            enqueue()


def test_arguments_are_normalized_like_django_task_arguments(configure_forwarding):
    configure_forwarding("fallback")
    record_attempt.enqueue({b"key": b"value", 1: (2,)}, range(2)).result(TEST_TIMEOUT)
    assert recorded_calls[0][0] == ({"key": "value", "1": [2]}, [0, 1])


class CustomZone(tzinfo):
    def __init__(self, offset):
        self.offset = offset

    def utcoffset(self, value):
        return self.offset


def test_active_zone_is_forwarded_only_with_name_or_fixed_offset(configure_forwarding):
    configure_forwarding("backend")
    with timezone.override(CustomZone(None)), pytest.raises(ordoq.InvalidJob, match="CustomZone"):
        record_attempt.enqueue()
    with timezone.override(CustomZone(timedelta(hours=1))):
        record_attempt.enqueue()
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert repr(stored[0].args[0]["timezone"]) == "3600"


request_state = threading.local()


@ordoq_task(preset="durable", retry=1)
def mutate_inputs_and_fail(items):
    items.append("mutated")
    request_state.tags.append("mutated")
    raise_error()


def test_retry_is_forwarded_with_original_arguments_and_context(configure_forwarding, settings):
    configure_forwarding("backend")
    settings.ORDOQ_CONTEXT = [f"{__name__}.request_state"]
    request_state.tags = ["a"]
    mutate_inputs_and_fail.enqueue(["é"])
    assert ordoq.wait_idle(TEST_TIMEOUT)
    (original,) = stored[0].args
    run_forwarded_job()
    assert stored[0].args == [original | {"attempts": 1}]


def test_eager_mode_does_not_forward(configure_forwarding, settings):
    configure_forwarding("backend")
    settings.ORDOQ_EAGER = None
    assert (record_attempt.enqueue().state, stored) == ("succeeded", [])


@pytest.mark.parametrize(
    ("option", "target_backend", "options", "message"),
    [
        ("backend", ORDOQ, {}, "is an Ordoq backend"),
        ("fallback", IMMEDIATE, {}, "run_after"),
        ("backend", IMMEDIATE, {"backoff": 1}, "run_after"),
        ("backend", DUMMY | {"QUEUES": ["other"]}, {}, "QUEUES"),
        ("backend", DUMMY, {"backend": "bd"}, "an alias in TASKS"),
    ],
)
def test_unusable_backend_alias_raises(
    configure_forwarding, option, target_backend, options, message
):
    configure_forwarding(option, target_backend, **options)
    with pytest.raises(ImproperlyConfigured, match=message):
        check_forwarding_targets(conf.load())


def test_unusable_backend_alias_raises_at_startup(project):
    project.configure(TASKS={"default": ORDOQ}, ORDOQ_PRESETS={"a": {"fallback": "default"}})
    assert "is an Ordoq backend" in project.run_script("", status=1).stderr


def test_preset_name_is_used_as_queue_name_if_backend_defines_it(configure_forwarding):
    configure_forwarding("backend", ENGINE | {"QUEUES": ["durable"]})
    record_attempt.enqueue()
    assert stored[0].task.queue_name == "durable"


def test_external_job_bypasses_gate_and_pause_and_is_cancelled_by_drain(configure_forwarding):
    configure_forwarding("backend")
    record_attempt.enqueue("sleep")
    ordoq.close_gate("down")
    ordoq.pause("durable")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_forwarded_job)
        assert sleep_started.acquire(timeout=TEST_TIMEOUT)
        assert ordoq.stats().in_flight == 1
        with pytest.raises(ordoq.DrainTimeout):
            ordoq.drain(0)
        assert isinstance(future.exception(TEST_TIMEOUT), ordoq.JobCancelled)


def test_blocked_backend_does_not_delay_events_or_consume_timeout(
    configure_forwarding, log, blocker
):
    configure_forwarding("backend")
    on_enqueue[0] = blocker
    assert (
        call_function.using(timeout=0.9)
        .enqueue(lambda: record_attempt.enqueue().state)
        .result(TEST_TIMEOUT)
        == "queued"
    )
    call_function.using(timeout=0.05).enqueue(ordoq.sleep, TEST_TIMEOUT)
    assert log.get_single_record("task.failed")
    assert ordoq.stats().hand_offs == 1


@task
def do_nothing():
    pass


def test_queue_name_is_preserved_if_backend_accepts_any(configure_forwarding):
    configure_forwarding("backend", ENGINE | {"QUEUES": []})
    record_attempt.enqueue()
    do_nothing.using(queue_name="durable").enqueue()
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert [result.task.queue_name for result in stored] == ["durable", "durable"]
