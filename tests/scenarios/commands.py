"""Scenarios of `tests/e2e/test_commands.py`."""

import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

import ordoq_django as ordoq
from ordoq_django.signals import job_terminal
from tests.project import tasks
from tests.support import wait_until


def block_forever():
    """Log "ready", and block until the test kills the process."""
    tasks.append_log_line("ready")
    tasks.wait_for_file("never")


def create_jobs_in_each_state(unsafe_text):
    tasks.explode.using(name=unsafe_text).enqueue(unsafe_text)
    ordoq.wait_idle()
    tasks.record.using(timeout=0.1).enqueue("stuck", after="never")
    ordoq.wait_idle()
    tasks.report.using(name="long", timeout=90).enqueue("secret-argument", after="go")
    ordoq.pause("email")
    for index in range(3):
        tasks.record.using(preset="email", name=f"mail-{index}").enqueue(f"mail-{index}")
    tasks.record.using(delay=3600, priority="low").enqueue("later")
    block_forever()


def look_up_and_cancel_job(job_id):
    job = ordoq.lookup(job_id)
    assert (job.state, job.attempts, job.progress) == ("running", 1, (3, 10)), job
    assert ordoq.cancel(job_id)
    assert ordoq.lookup(job_id).state is ordoq.JobState.CANCELLED


def enqueue_delayed_job():
    tasks.record.using(delay=99).enqueue(1)
    block_forever()


def create_stuck_thread():
    tasks.record.using(timeout=0.1).enqueue(1, "never")
    ordoq.wait_idle()
    block_forever()


def connect_as_other_user(socket_path):
    os.setuid(65534)
    socket.socket(socket.AF_UNIX).connect(socket_path)


def look_up_job_in_stopped_process(job_id, pid):
    calls, connect = [], socket.socket.connect
    socket.socket.connect = lambda *args: calls.append(1) or connect(*args)

    def find_job():
        with suppress(ordoq.JobNotFound):
            return ordoq.lookup(job_id)

    assert ([find_job() for _ in range(5)], len(calls)) == ([None] * 5, 1), calls
    os.kill(pid, signal.SIGCONT)
    wait_until(find_job)


def hang_in_log_filter():
    logging.getLogger("ordoq").addFilter(lambda record: tasks.wait_for_file("never"))
    tasks.explode.enqueue("boom")
    block_forever()


def hang_in_receiver():
    job_terminal.connect(lambda **_: tasks.wait_for_file("never"), weak=False)
    tasks.record.enqueue("a")
    block_forever()


def hang_in_callback():
    tasks.record.using(callback=lambda _: tasks.wait_for_file("never")).enqueue("a")
    block_forever()


def fail_thread_start():
    def raise_start_error(thread):
        raise RuntimeError("can't start")

    tasks.record.using(timeout=0.1).enqueue("a", after="never")
    threading.Thread.start = raise_start_error
    block_forever()


def enqueue_backlog_under_gunicorn():
    if "gunicorn" in sys.argv[0]:
        for index in range(10):
            tasks.record.enqueue(index, after="go")


def fill_paused_queue():
    ordoq.pause()
    for index in range(10_000):
        tasks.record.enqueue(index)
    block_forever()
