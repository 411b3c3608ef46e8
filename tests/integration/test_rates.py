"""Tests the `rate` option within one process."""

import itertools
import time

import pytest
from django.core.exceptions import ImproperlyConfigured

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.checks import check
from ordoq_django.config import settings as conf
from ordoq_django.lifecycle import current
from ordoq_django.testing import hold_jobs
from tests.support import TEST_TIMEOUT, call_function

rate_limited_task = call_function.using(preset="partner")


@pytest.mark.parametrize(
    ("rate", "expected_interval"),
    [
        ("10/s", 0.1),
        ("600/m", 0.1),
        ("5/10s", 2),
        (" 1,200 / Minute ", 0.05),
        ("2 per hour", 1800),
        ("0.5/sec", 2),
        ("100/15 min", 9),
    ],
)
def test_rate_spaces_starts_evenly_including_retries(settings, rate, expected_interval):
    settings.ORDOQ_PRESETS = {"partner": {"rate": rate, "retry": 1}}
    start_times = []

    @ordoq_task(preset="partner")
    async def fail_first_attempt():
        start_times.append(current.get_runtime().queue.clock())
        if ordoq.current_job().retries_left:
            raise OSError

    with hold_jobs() as jobs:
        for _ in range(3):
            fail_first_attempt.enqueue()
        jobs.run_all()
    assert start_times == pytest.approx([expected_interval * index for index in range(6)])


def test_rate_limited_job_occupies_no_slot(settings):
    settings.ORDOQ_WORKERS, settings.ORDOQ_PRESETS = 1, {"partner": {"rate": "1/h"}}
    first, second = (rate_limited_task.using(priority="high").enqueue(str) for _ in range(2))
    call_function.enqueue(str).result(TEST_TIMEOUT)
    assert (first.state, second.state, ordoq.stats().in_flight) == ("succeeded", "queued", 0)


def test_rate_is_enforced_across_worker_threads(settings):
    settings.ORDOQ_PRESETS = {"partner": {"rate": "5/100ms"}}
    enqueued_at = time.monotonic()
    jobs = [rate_limited_task.enqueue(time.monotonic) for _ in range(16)]
    start_times = sorted(job.result(TEST_TIMEOUT) for job in jobs)
    assert all(
        start - enqueued_at >= index * 0.02 for index, start in zip(itertools.count(), start_times)
    )


def test_rate_is_ignored_in_eager_mode(settings):
    settings.ORDOQ_EAGER, settings.ORDOQ_PRESETS = True, {"partner": {"rate": "1/h"}}
    assert [rate_limited_task.enqueue(str).state for _ in range(3)] == ["succeeded"] * 3


@pytest.mark.parametrize("value", [10, "10", "0/s", "10/0s", "10/fortnight", "-1/s", "1,5/s"])
def test_invalid_rate_raises_with_example(settings, value):
    settings.ORDOQ_PRESETS = {"partner": {"rate": value}}
    with pytest.raises(ImproperlyConfigured, match="such as '10/s'"):
        conf.load()
    settings.ORDOQ_PRESETS = {}


def test_rate_without_store_warns(settings, project):
    settings.ORDOQ_PRESETS = {"partner": {"rate": "1/s"}}
    assert "ordoq.W008" in [message.id for message in check()]
    project.configure(ORDOQ_PRESETS={"default": {"rate": "100/s"}})
    project.run_scenario("integration_scripts.enqueue_two_tasks")
    assert (project.completed_labels, project.log.count("queue.rate_unshared")) == (["a", "b"], 1)
