"""Tasks that append to the project's execution log, which the test process reads."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

from django.conf import settings
from django.utils import timezone, translation

import ordoq_django as ordoq
from ordoq_django import ordoq_task

from .models import Row


def append_log_line(line):
    with open(settings.PROJECT_DIRECTORY / "execution_log", "a") as log_file:
        log_file.write(f"{line}\n")


def wait_for_file(file_name):
    """Block until `file_name` exists. Like a hung network call, this ignores job timeouts."""
    deadline = time.monotonic() + 100
    while not (settings.PROJECT_DIRECTORY / file_name).exists() and time.monotonic() < deadline:
        time.sleep(0.02)


@ordoq_task
def record(label, after=None, sleep_seconds=0):
    if after:
        append_log_line(f"started {label}")
        wait_for_file(after)
    time.sleep(sleep_seconds)
    append_log_line(f"ran {label}")


@ordoq_task
async def record_async(label, after=None):
    await asyncio.to_thread(wait_for_file, after) if after else await asyncio.sleep(0.05)
    await Row.objects.acreate(label=label)
    append_log_line(f"ran {label}")


@ordoq_task
def record_in_thread_pool(label, after=None):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(record, label, after).result()


@ordoq_task
def report(label, after=None):
    ordoq.progress(3, 10)
    record(label, after)


@ordoq_task
def explode(message):
    raise ValueError(message)


@ordoq_task(preset="durable")
def insert(label, sleep_seconds=0):
    time.sleep(sleep_seconds)
    Row.objects.create(label=label)


def log_callback(job_id):
    append_log_line(f"called back {job_id}")


@ordoq_task(preset="durable", callback=log_callback)
def describe(label):
    """Time out on attempt 1, raise on attempt 2, then log the language, time zone and pid."""
    attempt = ordoq.current_job().attempts
    append_log_line(f"attempt {attempt} at {time.time()}")
    if attempt == 1:
        ordoq.touch(0.1)
        ordoq.sleep(60)
    if attempt == 2:
        raise ValueError("not yet")
    locale = translation.get_language(), timezone.get_current_timezone_name()
    append_log_line(f"ran {label} in {' '.join(locale)} by {os.getpid()}")


@ordoq_task
def until_restart(label):
    """Take 0.2 seconds per job, so that a backlog remains, until the file `restarted` exists."""
    record(label, sleep_seconds=0 if (settings.PROJECT_DIRECTORY / "restarted").exists() else 0.2)


@ordoq_task
def timed(label):
    append_log_line(f"ran {label} {time.time()}")


@ordoq_task
def kill_process(label):
    append_log_line("killing")
    os.kill(os.getpid(), 9)
