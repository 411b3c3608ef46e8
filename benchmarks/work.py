"""The job that every contender runs, and the counter that detects the end of a burst."""

import asyncio
import itertools
import threading
import time

_count = itertools.count(1)
_expected = 0
_done = threading.Event()

sleep_seconds = 0.0
action = None
start_times = None  # A list, to record when each job starts.


def run_job(index):
    if start_times is not None:
        start_times.append(time.perf_counter())
    if sleep_seconds:
        time.sleep(sleep_seconds)
    if action:
        action()
    if next(_count) == _expected:
        _done.set()


async def run_async_job(index):
    if sleep_seconds:
        await asyncio.sleep(sleep_seconds)
    if next(_count) == _expected:
        _done.set()


def expect_jobs(count):
    global _expected
    _expected += count
    _done.clear()


def wait_for_jobs():
    if not _done.wait(300):
        raise TimeoutError("The jobs did not finish.")
