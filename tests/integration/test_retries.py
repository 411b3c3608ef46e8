"""Tests `retry_on`, `Retry`, `Fail` and `on_failure` on the virtual clock."""

import asyncio
import contextvars
import time
from datetime import UTC, datetime, timedelta
from email.utils import formatdate

import pytest
from django.utils import timezone

import ordoq_django as ordoq
from ordoq_django import Fail, JobTimedOut, Retry, ordoq_task
from ordoq_django.core.retries import compute_retry_delay
from ordoq_django.testing import hold_jobs
from tests.support import TEST_TIMEOUT, call_function, raise_error

shop = contextvars.ContextVar("shop", default=None)


def run_step(steps):
    """Run the element of `steps` for this attempt: raise an exception, or call a function."""
    step = steps[ordoq.current_job().attempts - 1]
    if isinstance(step, BaseException):
        raise step
    return step()


async def run_step_async(steps):
    await asyncio.sleep(0)
    return run_step(steps)


def sleep_past_timeout():
    ordoq.sleep(1000)


@pytest.fixture(params=[run_step, run_step_async])
def task(request):
    return ordoq_task(request.param)


@pytest.fixture
def held_jobs():
    with hold_jobs() as jobs:
        yield jobs


@pytest.mark.parametrize(
    "retry_on",
    [
        OSError,
        (KeyError, ConnectionError),
        ["builtins.OSError"],
        "KeyError, OSError",
        lambda error: isinstance(error, OSError),
    ],
)
def test_retry_on_retries_only_matching_errors(task, held_jobs, log, retry_on):
    job = task.using(retry=5, retry_on=retry_on).enqueue([ConnectionResetError(), ValueError()])
    with pytest.raises(ValueError):
        held_jobs.run_all()
    assert log.get_event_names(job) == ["task.retrying", "task.failed"]


def test_retry_on_without_retry_defaults_to_three_retries(task, held_jobs, settings):
    settings.ORDOQ_PRESETS = {"partner": {"retry_on": "OSError"}}
    job = task.using(preset="partner").enqueue([OSError()] * 9)
    with pytest.raises(OSError):
        held_jobs.run_all()
    assert job.attempts == 4


@pytest.mark.parametrize(
    ("retry_on", "expected_attempts"),
    [(OSError, 1), (JobTimedOut, 2), (None, 2), (lambda error: False, 1), (repr, 2)],
)
def test_retry_on_applies_to_timeouts(held_jobs, retry_on, expected_attempts):
    job = ordoq_task(run_step).using(retry=1, retry_on=retry_on).enqueue([sleep_past_timeout] * 2)
    with pytest.raises(JobTimedOut):
        held_jobs.run_all()
    assert job.attempts == expected_attempts


def test_retry_on_predicate_error_retries_job(task, held_jobs, log):
    options = {"retry": 1, "retry_on": lambda error: error.response.status >= 500}
    job = task.using(**options).enqueue([OSError(), list])
    held_jobs.run_all()
    assert job.state == "succeeded"
    assert (
        "retry_on raised AttributeError"
        in log.get_single_record("task.retrying").exc_info[1].__notes__[0]
    )


def test_fail_exception_ignores_remaining_retries(task, held_jobs, log):
    job = task.using(retry=5, retry_on=Exception).enqueue([Fail("rejected")])
    with pytest.raises(Fail, match="rejected"):
        held_jobs.run_all()
    assert (job.attempts, log.get_event_names(job)) == (1, ["task.failed"])


def test_retry_exception_delays_job_without_retry_option(task, held_jobs, log):
    job = task.enqueue([Retry(after=30), list])
    held_jobs.run()
    held_jobs.advance(29)
    assert (held_jobs.run(), job.state) == ([], "delayed")
    held_jobs.advance(1)
    held_jobs.run()
    assert log.get_event_names(job) == ["task.deferred", "task.completed"]
    assert (job.attempts, ordoq.stats().retried) == (2, 0)


def test_retry_exception_does_not_consume_retries(task, held_jobs):
    remaining_retries = []

    def record_retries_and_raise(error):
        remaining_retries.append(ordoq.current_job().retries_left)
        raise error

    errors = [Retry(), OSError(), Retry(), OSError(), OSError()]
    job = task.using(retry=2).enqueue(
        [lambda error=error: record_retries_and_raise(error) for error in errors]
    )
    assert job.retries_left == 2
    with pytest.raises(OSError):
        held_jobs.run_all()
    assert remaining_retries == [2, 2, 1, 1, 0]


def test_retry_exception_counts_as_failure_after_100_snoozes(held_jobs):
    job = ordoq_task(run_step).using(retry=1).enqueue([Retry(1) for _ in range(200)])
    with pytest.raises(Retry):
        held_jobs.run_all()
    assert job.attempts == 102


@pytest.mark.parametrize(
    ("members", "expected_events"),
    [
        ([Retry(1), Retry(2)], ["task.deferred", "task.completed"]),
        ([Retry(1), OSError()], ["task.retrying", "task.completed"]),
        ([OSError(), Fail()], ["task.failed"]),
        ([ValueError()], ["task.failed"]),
    ],
)
def test_exception_group_is_classified_by_members(settings, log, members, expected_events):
    settings.ORDOQ_EAGER = True
    job = ordoq_task(run_step, retry_on=OSError).enqueue([ExceptionGroup("", members), list])
    assert log.get_event_names(job) == expected_events


@pytest.mark.parametrize(
    ("make_value", "expected_seconds"),
    [
        (lambda: "120", 120),
        (lambda: " 2m ", 120),
        (lambda: timedelta(minutes=2), 120),
        (lambda: datetime.now(UTC) + timedelta(minutes=2), 120),
        (lambda: formatdate(time.time() + 120, usegmt=True), 120),
        (lambda: "120, 120", 120),
        (lambda: "9" * 14, 7 * 86400),
    ],
)
def test_retry_after_accepts_durations_and_header_values(make_value, expected_seconds):
    assert Retry(after=make_value()).after == pytest.approx(expected_seconds, abs=TEST_TIMEOUT)


@pytest.mark.parametrize("after", ["0", "-1", "", "soon", "Wed, 21 Oct 2015 07:28:00 GMT", -0.2])
def test_unusable_retry_after_value_falls_back_to_backoff(held_jobs, after):
    ordoq_task(run_step).enqueue([Retry(after), list])
    assert len(held_jobs.run()) == len(held_jobs.run_all()) == 1


def test_fail_exception_after_timeout_cancels_pending_retry(blocker, log):
    def fail_after_timeout():
        ordoq.touch(0.01)
        blocker()
        raise Fail

    job = call_function.using(retry=1).enqueue(fail_after_timeout)
    log.get_single_record("task.retrying")
    blocker.release()
    with pytest.raises(Fail):
        job.result(TEST_TIMEOUT)
    assert job.attempts == 1


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Retry([30]), "a Retry-After header, got"),
        (lambda: call_function.using(retry_on=OSError()), "must be exception classes"),
        (lambda: call_function.using(retry_on=(OSError, int)), "must be exception classes"),
        (lambda: call_function.using(retry_on=run_step_async), "a plain function"),
        (lambda: call_function.using(retry_on="requests_.Timeout"), "Importing it failed"),
        (lambda: call_function.using(on_failure="mark"), "a function that accepts the error"),
        (
            lambda: call_function.using(on_failure=lambda error: 0).enqueue(list),
            "then the job's own",
        ),
        (lambda: call_function.using(autoretry_for=OSError), "name for it is 'retry_on'"),
    ],
)
def test_invalid_retry_option_raises_with_expected_type(invalid_call, message):
    call_function.enqueue(list)  # This caches the argument signature as valid for the task itself.
    with pytest.raises(ordoq.InvalidJob, match=message):
        invalid_call()


def test_backoff_at_maximum_has_jitter():
    delays = {compute_retry_delay(2, 30) for _ in range(20)}
    assert len(delays) == 20 and 240 <= min(delays) <= max(delays) <= 300


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("steps", "error_type"),
    [([OSError()] * 2, OSError), ([Fail()], Fail), ([OSError(), sleep_past_timeout], JobTimedOut)],
)
def test_on_failure_runs_once_in_job_context(held_jobs, steps, error_type, is_async):
    hook_calls = []

    def record_failure(error, steps):
        hook_calls.append((type(error), steps, shop.get()))

    async def record_failure_async(error, steps):
        record_failure(error, steps)

    token = shop.set("blue")
    ordoq_task(
        run_step, retry=1, on_failure=record_failure_async if is_async else record_failure
    ).enqueue(steps=steps)
    shop.reset(token)
    with pytest.raises(error_type):
        held_jobs.run_all()
    assert hook_calls == [(error_type, steps, "blue")]


def test_on_failure_is_not_called_on_success_or_cancel(task, held_jobs):
    hook_calls = []
    task = task.using(retry=1, on_failure=lambda *args: hook_calls.append(args))
    task.enqueue([OSError(), Retry(), list])
    task.enqueue([]).cancel()
    held_jobs.run_all()
    assert (hook_calls, ordoq.stats().completed) == ([], 1)


def test_failing_or_blocked_hook_is_logged_and_other_hooks_run(settings, log, blocker):
    settings.ORDOQ_TIMEOUT, hook_calls = 0.1, []
    for hook in (blocker, lambda *_: 1 / 0, lambda *args: hook_calls.append(args)):
        call_function.using(on_failure=hook).enqueue(int, "no number")
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert (len(log.filter_records("task.callback_failed")), len(hook_calls)) == (2, 1)


def test_retry_on_none_implies_no_retries(settings):
    settings.ORDOQ_PRESETS = {"selective": {"retry": 1, "retry_on": OSError}}
    tasks = [
        call_function.using(retry_on=BaseException),
        call_function.using(retry_on=None),
        call_function.using(retry_on=None, preset="selective"),
    ]
    jobs = [task.enqueue(raise_error) for task in tasks]
    assert ordoq.wait_idle(TEST_TIMEOUT)
    assert [job.attempts for job in jobs] == [4, 1, 2]


def test_naive_datetime_without_use_tz_is_local_time(settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    due_at = timezone.now() + timedelta(hours=1)
    assert ordoq.Retry(after=due_at).after == pytest.approx(3600, abs=60)
    with hold_jobs() as jobs:
        job = call_function.using(delay=due_at).enqueue(str)
        jobs.advance("59m")
        assert jobs.run() == []
        jobs.advance("2m")
        assert jobs.run() == [job]
