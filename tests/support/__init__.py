"""Helpers that many tests share."""

import logging
import threading
import time

from ordoq_django import ordoq_task, stats

TEST_TIMEOUT = 20  # In seconds. It is long enough that only a failing test reaches it.


def wait_until(predicate, description="the condition", timeout=2 * TEST_TIMEOUT):
    """Poll `predicate` and return its first truthy value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"Timed out waiting for {description}: got {value!r}."
        time.sleep(0.02)
    return value


@ordoq_task
def call_function(func, *args):
    """Call `func` with `args`, so that a test does not have to define a task."""
    return func(*args)


def do_nothing():
    pass


def raise_error():
    raise ValueError("boom")


class Blocker:
    """A callable that blocks until `release()` is called, and ignores job timeouts."""

    def __init__(self):
        self._entered = threading.Semaphore(0)
        self._released = threading.Event()

    def __call__(self, *args, **kwargs):
        self._entered.release()
        assert self._released.wait(TEST_TIMEOUT * 3)

    def wait(self, call_count=1):
        for _ in range(call_count):
            assert self._entered.acquire(timeout=TEST_TIMEOUT), "The blocker was not called."

    def occupy_workers(self, workers=1, **options):
        jobs = [call_function.using(**options).enqueue(self) for _ in range(workers)]
        self.wait(workers)
        return jobs

    def release(self):
        self._released.set()


class RecordingHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def flush_records(self):
        """Wait until the reporting thread has logged all pending events, and return `records`."""
        wait_until(lambda: not stats().reports, "pending reports")
        return self.records

    def filter_records(self, event):
        return [record for record in self.flush_records() if record.event == event]

    def get_single_record(self, event):
        (record,) = wait_until(lambda: self.filter_records(event), event)
        return record

    def get_event_names(self, job):
        """Return the names of the events that were logged for `job` above the DEBUG level."""
        return [
            record.event
            for record in self.flush_records()
            if getattr(record, "id", None) == job.id and record.levelno > logging.DEBUG
        ]
