import random
import sys

import pytest

from ordoq_django import (
    DuplicateName,
    GateClosed,
    InvalidJob,
    Job,
    JobTimedOut,
    Overloaded,
    Priority,
    ShuttingDown,
)
from ordoq_django.core import event_emitter
from ordoq_django.core.pools import SlotDonation
from ordoq_django.core.retries import compute_retry_delay
from tests.support.scheduler_driver import DEFAULT_LIMITS, SchedulerDriver

IMMEDIATE, HIGH, RETRY, NORMAL, LOW = Priority


def test_dispatch_orders_by_priority_then_fifo_across_presets():
    driver = SchedulerDriver()
    jobs = [
        driver.add_job(priority, preset=name)
        for priority in (50, LOW, 5, IMMEDIATE, NORMAL)
        for name in "aba"
    ]
    assert driver.run_all() == sorted(jobs, key=lambda job: job.spec.priority)


@pytest.mark.parametrize(
    ("base_timeout", "expected"),
    [(30, [15, 15, 15, 30, 60, 60]), (100, [25, 50, 50, 100, 120, 120])],
)
def test_derive_timeout_scales_with_priority(base_timeout, expected):
    assert [
        DEFAULT_LIMITS.derive_timeout(base_timeout, priority) for priority in (*Priority, 77)
    ] == expected


@pytest.mark.parametrize(
    ("base_timeout", "normal_at", "high_at"), [(30, 30, 60), (20, 30, 40), (90, 90, 120)]
)
def test_low_priority_job_is_promoted_twice_with_unchanged_timeout(
    base_timeout, normal_at, high_at
):
    driver = SchedulerDriver(timeout=base_timeout)
    job = driver.add_job(LOW, timeout=60)
    for timestamp, priority in [
        (normal_at - 1, LOW),
        (normal_at, NORMAL),
        (high_at - 1, NORMAL),
        (high_at, HIGH),
        (9999, HIGH),
    ]:
        driver.advance_clock(timestamp - driver.now)
        assert job.priority == priority
    assert job.spec.timeout == 60
    assert [dict(event.details) for event in driver.emitted_events] == [
        {"from": "low", "to": "normal"},
        {"from": "normal", "to": "high"},
    ]


def test_promoted_job_is_ordered_by_enqueue_time():
    driver = SchedulerDriver()
    older = driver.add_job(HIGH)
    low = driver.add_job(LOW)
    newer = driver.add_job(HIGH)
    driver.advance_clock(60)
    assert driver.run_all() == [older, low, newer]


def test_priorities_other_than_low_and_normal_are_not_promoted():
    driver = SchedulerDriver()
    jobs = [driver.add_job(priority) for priority in (IMMEDIATE, HIGH, RETRY, 5, 100)]
    driver.advance_clock(9999)
    assert [job.priority for job in jobs] == [0, 1, 2, 5, 100]


def test_promotion_delay_starts_at_due_time_or_commit():
    driver = SchedulerDriver()
    delayed, uncommitted = driver.add_job(LOW, delay=100), driver.add_job(LOW, in_transaction=True)
    driver.advance_clock(99)
    assert (delayed.state, uncommitted.state, driver.start_attempt()) == (
        "delayed",
        "uncommitted",
        None,
    )
    driver.commit_job(uncommitted)
    driver.advance_clock(30)
    assert (delayed.priority, uncommitted.priority) == (LOW, NORMAL)


def test_failed_job_is_requeued_at_retry_priority_until_exhausted():
    driver = SchedulerDriver()
    job, normal = driver.add_job(IMMEDIATE, retries=1), driver.add_job(NORMAL)
    attempt, high = driver.start_attempt(), driver.add_job(HIGH)
    driver.finish_attempt(attempt, ValueError())
    attempts = [driver.start_attempt() for _ in range(3)]
    assert [started_attempt.job for started_attempt in attempts] == [high, job, normal]
    driver.finish_attempt(attempts[1], ValueError())
    assert (job.attempts, driver.get_event_names(job)) == (2, ["task.retrying", "task.exhausted"])


def test_backoff_doubles_with_jitter_up_to_five_minutes():
    for attempt_count, min_delay in [(1, 2), (2, 4), (3, 8)]:
        delays = {compute_retry_delay(2, attempt_count) for _ in range(50)}
        assert len(delays) > 1
        assert all(min_delay <= delay <= min_delay * 1.25 for delay in delays)
    assert (
        240 <= compute_retry_delay(2, 9) <= 300
        and 240 <= compute_retry_delay(1e300, 1_000_000) <= 300
    )


def test_backoff_jitter_does_not_change_global_random_state():
    initial_state = random.getstate()
    compute_retry_delay(1, 1)
    assert random.getstate() == initial_state


def test_retry_with_full_queue_and_closed_gate_is_requeued():
    driver = SchedulerDriver(max_queued=1)
    job = driver.add_job(retries=1)
    attempt = driver.start_attempt()
    driver.add_job()
    with pytest.raises(Overloaded, match="full"):
        driver.add_job()
    driver.scheduler.set_gate("manual", "deploying", driver.now)
    with pytest.raises(GateClosed, match="deploying"):
        driver.add_job()
    driver.finish_attempt(attempt, ValueError())
    assert (job.state, len(driver.scheduler.admission.waiting), driver.start_attempt()) == (
        "queued",
        2,
        None,
    )


def test_timeout_without_retry_frees_slot_and_ignores_late_result():
    driver = SchedulerDriver(workers=1)
    job, next_job = driver.add_job(timeout=15), driver.add_job()
    attempt = driver.start_attempt()
    driver.advance_clock(14.9)
    assert driver.start_attempt() is None
    driver.advance_clock(0.1)
    assert driver.start_attempt().job is next_job
    driver.finish_attempt(attempt)
    with pytest.raises(JobTimedOut, match=r"^task timeout after 15s$"):
        driver.get_result(job)


@pytest.mark.parametrize("attempt_returns", [True, False])
def test_retry_after_timeout_waits_for_stuck_attempt_up_to_one_timeout(attempt_returns):
    driver = SchedulerDriver()
    job = driver.add_job(timeout=10, retries=1)
    timed_out_attempt = driver.start_attempt()
    driver.advance_clock(10)
    driver.advance_clock(9)
    assert driver.start_attempt() is None
    driver.finish_attempt(
        timed_out_attempt, ValueError()
    ) if attempt_returns else driver.advance_clock(1)
    assert driver.start_attempt().job is job


def test_touch_resets_timeout_up_to_max_timeout():
    driver = SchedulerDriver(max_timeout=100)
    job = driver.add_job(timeout=10)
    attempt = driver.start_attempt()
    for timeout, expected_timeout in [(None, 10), (500, 100), (None, 100), (2, 2)]:
        driver.scheduler.touch_attempt(attempt, timeout, None, driver.now)
        driver.advance_clock(expected_timeout - 1)
        assert job.state == "running"
    driver.advance_clock(1)
    with pytest.raises(JobTimedOut, match=r"^task timeout after 2s$"):
        driver.get_result(job)


def test_cancelled_job_is_not_retried():
    driver = SchedulerDriver()
    job = driver.add_job(retries=3)
    attempt = driver.start_attempt()
    assert driver.scheduler.cancel(job, "reason", driver.now)
    driver.finish_attempt(attempt, ValueError())
    assert not driver.scheduler.cancel(job, "again", driver.now)
    assert (driver.get_event_names(job), driver.start_attempt()) == (["task.cancelled"], None)


def test_name_is_reserved_during_retries_and_released_after_failure():
    driver = SchedulerDriver()
    job = driver.add_job(name="n", retries=1)
    for _ in range(2):
        with pytest.raises(DuplicateName) as raised:
            driver.add_job(name="n")
        assert raised.value.job == Job(job)
        driver.finish_attempt(driver.start_attempt(), ValueError())
    assert driver.add_job(name="n").state == "queued"


def test_locked_job_is_skipped_and_keeps_queue_position():
    driver = SchedulerDriver()
    first, second, third, fourth = (driver.add_job(name=name) for name in "abcd")
    for job in (first, first, third):
        driver.scheduler.set_lock(job, True, driver.now)
    attempt = driver.start_attempt()
    assert attempt.job is second
    with pytest.raises(InvalidJob, match="already started"):
        driver.scheduler.set_lock(second, True, driver.now)
    for job in (third, first, first):
        driver.scheduler.set_lock(job, False, driver.now)
    assert driver.run_all() == [first, third, fourth]


def test_saturated_preset_does_not_block_other_presets():
    driver = SchedulerDriver(concurrency={"report": 1})
    reports = [driver.add_job(HIGH, preset="report") for _ in range(2)]
    mail = driver.add_job(LOW, preset="email")
    running = driver.start_attempt()
    assert (running.job, driver.start_attempt().job, driver.start_attempt()) == (
        reports[0],
        mail,
        None,
    )
    driver.finish_attempt(running)
    assert driver.start_attempt().job is reports[1]


def test_closed_queue_admits_only_undelayed_follow_ups():
    driver = SchedulerDriver()
    driver.scheduler.admission.closed = driver.scheduler.admission.has_deadline = True
    assert driver.add_job(is_follow_up=True).state == "queued"
    for options in ({}, {"is_follow_up": True, "delay": 1}):
        with pytest.raises(ShuttingDown):
            driver.add_job(**options)


def test_cancelled_delayed_jobs_are_removed_from_heap():
    driver = SchedulerDriver()
    driver.add_job(delay=1)
    for _ in range(1000):
        driver.scheduler.cancel(driver.add_job(delay=3600), "debounced", driver.now)
    assert len(driver.scheduler.blocked_jobs.delayed._entries) <= 3


@pytest.mark.parametrize("higher_priority", [HIGH, NORMAL])
def test_promoted_backlog_alternates_with_higher_priority_jobs(higher_priority):
    driver = SchedulerDriver()
    low = [driver.add_job(LOW) for _ in range(100)]
    driver.advance_clock(60)
    driver.run_all(1)
    first, second = driver.add_job(higher_priority), driver.add_job(higher_priority)
    assert driver.run_all(5) == [first, low[1], second, low[2], low[3]]


def test_retry_is_not_starved_by_promoted_backlog():
    driver = SchedulerDriver()
    backlog = [driver.add_job(NORMAL) for _ in range(100)]
    driver.advance_clock(60)
    job = driver.add_job(IMMEDIATE, retries=1)
    driver.finish_attempt(driver.start_attempt(), ValueError())
    assert driver.run_all(3) == [backlog[0], job, backlog[1]]


def test_promoted_normal_job_alternates_with_promoted_low_backlog():
    driver = SchedulerDriver()
    low = [driver.add_job(LOW) for _ in range(100)]
    normal = driver.add_job(NORMAL)
    driver.advance_clock(60)
    assert driver.run_all(3) == [low[0], normal, low[1]]


def test_stuck_attempt_counts_toward_preset_concurrency_and_frees_name_and_slot():
    driver = SchedulerDriver(workers=1, concurrency={"limited": 1})
    driver.add_job(preset="limited", name="n", timeout=1)
    stuck = driver.start_attempt()
    driver.advance_clock(1)
    second, other = driver.add_job(preset="limited", name="n"), driver.add_job()
    assert driver.run_all() == [other]
    driver.finish_attempt(stuck)
    assert driver.run_all() == [second]


@pytest.mark.parametrize("elapsed_seconds", [6, 15], ids=["retry delayed", "retry due"])
def test_late_success_before_retry_starts_completes_job(elapsed_seconds):
    driver = SchedulerDriver()
    job = driver.add_job(timeout=10, retries=2)
    attempt = driver.start_attempt()
    driver.advance_clock(10)
    driver.advance_clock(elapsed_seconds)
    driver.finish_attempt(attempt)
    assert (driver.get_result(job), job.attempts, driver.start_attempt()) == ("done", 1, None)
    assert driver.get_event_names(job)[-2:] == ["task.retrying", "task.completed"]


def test_late_success_after_retry_starts_is_ignored():
    driver = SchedulerDriver()
    job = driver.add_job(timeout=10, retries=2)
    timed_out_attempt = driver.start_attempt()
    driver.advance_clock(10)
    driver.advance_clock(10)
    driver.start_attempt()
    driver.finish_attempt(timed_out_attempt)
    assert job.state == "running"


def test_donated_slot_in_saturated_preset_goes_to_awaited_job():
    driver = SchedulerDriver(workers=1, concurrency={"limited": 1})
    _, sibling, child = (driver.add_job(preset="limited") for _ in range(3))
    parent = driver.start_attempt()
    driver.scheduler.tasks.donate_slot(donation := SlotDonation(parent, child), driver.now)
    assert driver.run_all() == [child]
    driver.scheduler.tasks.reclaim_slot(donation)
    driver.finish_attempt(parent)
    assert driver.run_all() == [sibling]


def test_idle_preset_states_are_evicted_and_counts_are_preserved():
    driver = SchedulerDriver()
    driver.scheduler.set_paused("paused", True, driver.now)
    paused_job = driver.add_job(preset="paused")
    for index in range(5000):
        driver.add_job(preset=f"customer-{index}")
        driver.run_all()
    preset_states = driver.scheduler.preset_states
    assert len(list(preset_states)) < 500
    assert (preset_states.sum_terminal_counts()["task.completed"], paused_job.state) == (
        5000,
        "queued",
    )


def count_trace_events(action):
    """Return the number of trace events in `action()`, which is deterministic, unlike its time."""
    event_count = 0

    def count_event(*_):
        nonlocal event_count
        event_count += 1
        return count_event

    previous_trace = sys.gettrace()
    sys.settrace(count_event)
    try:
        action()
    finally:
        sys.settrace(previous_trace)
    return event_count


@pytest.mark.parametrize("has_concurrency_limit", [False, True])
def test_dispatch_cost_is_independent_of_preset_count(has_concurrency_limit):
    def measure_cost(preset_count):
        names = [str(index) for index in range(preset_count)]
        driver = SchedulerDriver(
            concurrency=dict.fromkeys(names if has_concurrency_limit else [], 1)
        )
        for name in names * (2000 // preset_count):
            driver.add_job(preset=name)
        return count_trace_events(lambda: driver.run_all(500))

    assert measure_cost(1000) < 1.5 * measure_cost(10)


def test_lock_and_cancel_cost_is_independent_of_backlog_size():
    def measure_cost(backlog_size):
        driver = SchedulerDriver()
        sampled_jobs = random.Random(1).sample([driver.add_job() for _ in range(backlog_size)], 100)

        def lock_unlock_and_cancel():
            for is_locked in (True, False):
                for job in sampled_jobs:
                    driver.scheduler.set_lock(job, is_locked, driver.now)
            for job in sampled_jobs:
                driver.scheduler.cancel(job, "reason", driver.now)

        return count_trace_events(lock_unlock_and_cancel)

    assert measure_cost(10_000) < 1.1 * measure_cost(200)


def test_full_event_backlog_delays_dispatch_until_timeout_and_is_bounded(monkeypatch):
    monkeypatch.setattr(event_emitter, "MAX_REPORTS", 5)
    driver = SchedulerDriver(max_queued=5)
    scheduler = driver.scheduler
    for _ in range(6):
        driver.add_job()
        driver.run_all()
    driver.add_job()
    assert driver.start_attempt() is None
    driver.advance_clock(event_emitter.BACKLOG_TIMEOUT)
    for error in [None] * 3 + [ValueError()] * 7:
        driver.finish_attempt(driver.start_attempt(), error)
        driver.add_job()
    assert [event.name for event in driver.emitted_events] == ["task.completed"] * 6 + [
        "task.failed"
    ] * 4
    assert scheduler.event_emitter.unreported == 6
