"""Tests the `cron` and `every` options on the virtual clock."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.checks import check
from ordoq_django.config.triggers import parse_cron
from ordoq_django.execution import schedule_registry
from ordoq_django.task import registry
from ordoq_django.testing import hold_jobs

BERLIN = ZoneInfo("Europe/Berlin")


def run_scheduled_task():
    pass


def require_argument(pk):
    pass


@pytest.fixture(autouse=True)
def berlin_time_zone(settings):
    settings.TIME_ZONE, previous_registry = "Europe/Berlin", registry.copy()
    yield
    schedule_registry.schedules_by_source.clear()
    for path in registry.keys() - previous_registry.keys():
        del registry[path]


def collect_fire_times(start, hours, **trigger_options):
    """Return the Berlin wall-clock time of each job that `trigger_options` fires in `hours`."""
    fire_times = []
    with hold_jobs() as jobs:
        jobs.start_schedule(ordoq_task(run_scheduled_task, **trigger_options), now=start)
        start = start.replace(tzinfo=BERLIN).astimezone(UTC)
        for step in range(1, hours * 4 + 1):
            jobs.advance("15m")
            now = (start + step * timedelta(minutes=15)).astimezone(BERLIN)
            fire_times += [f"{now:%d %H:%M %Z}" for _ in jobs.run()]
    return fire_times


DST_START, DST_END = datetime(2027, 3, 28, 1), datetime(2027, 10, 31, 1)


@pytest.mark.parametrize(
    ("start", "hours", "trigger_options", "expected"),
    [
        (DST_START, 26, {"cron": "30 2 * * *"}, ["28 03:00 CEST", "29 02:30 CEST"]),
        (DST_END, 27, {"cron": "30 2 * * *"}, ["31 02:30 CEST", "01 02:30 CET"]),
        (DST_START, 26, {"cron": "0 30 2 * * *"}, ["28 03:00 CEST", "29 02:30 CEST"]),
        (DST_END, 27, {"cron": "0 30 2 * * *"}, ["31 02:30 CEST", "01 02:30 CET"]),
        (DST_END, 3, {"cron": "0 30 * * * *"}, ["31 01:30 CEST", "31 02:30 CEST", "31 02:30 CET"]),
        (DST_START, 2, {"cron": "30 * * * *"}, ["28 01:30 CET", "28 03:30 CEST"]),
        (DST_END, 3, {"cron": "30 * * * *"}, ["31 01:30 CEST", "31 02:30 CEST", "31 02:30 CET"]),
        (DST_END, 3, {"every": "1h"}, ["31 02:00 CEST", "31 02:00 CET", "31 03:00 CET"]),
        (DST_END, 25, {"cron": " @Daily "}, ["01 00:00 CET"]),
    ],
)
def test_schedule_across_dst_transition_matches_cron_behavior(
    start, hours, trigger_options, expected
):
    assert collect_fire_times(start, hours, **trigger_options) == expected


def test_cron_restart_in_repeated_hour_does_not_fire_twice():
    repeated_hour_timestamp = datetime(2027, 10, 31, 2, 10, tzinfo=BERLIN, fold=1).timestamp()
    next_occurrence = parse_cron("30 2 * * *").get_next_occurrence(repeated_hour_timestamp)
    assert next_occurrence == datetime(2027, 11, 1, 2, 30, tzinfo=BERLIN).timestamp()


def test_occurrence_is_skipped_while_previous_job_is_active():
    with hold_jobs() as jobs:
        jobs.start_schedule(ordoq_task(run_scheduled_task, every=60), now=DST_START)
        jobs.advance("1h")
        assert len(jobs.run()) == 1


def test_schedule_not_started_in_test_does_not_fire():
    ordoq_task(run_scheduled_task, every=1)
    with hold_jobs() as jobs:
        jobs.advance("1h")
        jobs.assert_not_enqueued()


@pytest.mark.parametrize(
    ("func", "options", "message"),
    [
        (run_scheduled_task, {"cron": "0 25 * * *"}, "a cron expression.*Bad hour"),
        (run_scheduled_task, {"cron": "3am"}, "Wrong number of fields"),
        (run_scheduled_task, {"cron": 3}, "a cron expression"),
        (run_scheduled_task, {"cron": "0 0 30 2 *"}, "a cron expression"),
        (run_scheduled_task, {"every": "often"}, "a duration above zero"),
        (run_scheduled_task, {"every": 0.01}, "a second or more"),
        (run_scheduled_task, {"every": 60, "cron": "@daily"}, "Remove one"),
        (require_argument, {"every": 60}, "a scheduled job has no arguments"),
        (lambda: None, {"every": 60}, "top level of a module"),
    ],
)
def test_invalid_schedule_raises_at_decoration(func, options, message):
    with pytest.raises(ordoq.InvalidJob, match=message):
        ordoq_task(func, **options)
    assert not schedule_registry.get_schedules()


def test_using_with_schedule_option_raises():
    with pytest.raises(ordoq.InvalidJob, match=r"belongs in @ordoq_task\(\)\.$"):
        ordoq_task(run_scheduled_task).using(cron="@daily")


def test_schedule_without_store_fails_system_check():
    ordoq_task(run_scheduled_task, every="5m")
    assert "ordoq.E003" in [message.id for message in check()]


def list_occurrences(expression, start, count):
    timestamps = [start.replace(tzinfo=BERLIN).timestamp()]
    for _ in range(count):
        timestamps.append(parse_cron(expression).get_next_occurrence(timestamps[-1]))
    return [datetime.fromtimestamp(timestamp, BERLIN) for timestamp in timestamps[1:]]


def test_cron_with_seconds_in_repeated_hour_fires_each_match_once():
    times = [f"{time:%d %X %Z}" for time in list_occurrences("*/30 30 2 * * *", DST_END, 3)]
    assert times == ["31 02:30:00 CEST", "31 02:30:30 CEST", "01 02:30:00 CET"]


@pytest.mark.parametrize(
    ("expression", "equivalent"),
    [
        ("0 9 * * MON-SUN", "0 9 * * *"),
        ("0 9 * * SAT-SUN", "0 9 * * 6,0"),
        ("0 0 9 * * fri-sun", "0 9 * * 5-7"),
        ("0 9 * * WED,6-0", "0 9 * * 3,6,0"),
        ("0 9 * * FRI-TUE/2", "0 9 * * 5,0,2"),
        ("0 9 1 NOV-FEB *", "0 9 1 11,12,1,2 *"),
        ("0 22-02 * * *", "0 22,23,0,1,2 * * *"),
    ],
)
def test_cron_range_with_start_after_end_wraps_around(expression, equivalent):
    assert list_occurrences(expression, DST_START, 10) == list_occurrences(
        equivalent, DST_START, 10
    )
