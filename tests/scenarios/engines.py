"""Scenarios of `tests/e2e/test_engines.py`."""

import gc
import time

lazy import pytest

import ordoq_django as ordoq
from tests.project import tasks
lazy from tests.project import store_tasks
lazy from tests.support import task_backends


def check_object_count_during_burst():
    ordoq.pause()
    for index in range(2500):
        tasks.insert.enqueue(index)
        if index == 1500:
            gc.collect()
            baseline_count = len(gc.get_objects())
    gc.collect()
    assert len(gc.get_objects()) < baseline_count + 500


def enqueue_each_priority_and_delayed_job():
    task = tasks.record.using(preset="durable")
    for priority in ("low", "normal", "high", "immediate"):
        task.using(priority=priority).enqueue(priority)
    task.using(delay=1).enqueue("delayed")


def enqueue_unsupported_strings():
    task = store_tasks.double_number.using(queue_name="durable")
    for value in ("a\0", {"\ud800": 1}):
        with pytest.raises(ordoq.InvalidJob, match="NUL or a lone surrogate"):
            task.enqueue([value])
    task.enqueue("\\u0000 😀")


def enqueue_with_slow_backend():
    task_backends.on_enqueue[0] = lambda: time.sleep(0.3)
    for index in range(20):
        tasks.insert.using(delay=3600).enqueue(index)
