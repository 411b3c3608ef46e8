"""Scenarios of `tests/e2e/test_hosts.py`."""

import os
import threading

lazy import mod_wsgi

import ordoq_django as ordoq
from tests.project import tasks


def log_job_thread_name():
    thread = ordoq.ordoq_task(threading.current_thread).enqueue().result()
    tasks.append_log_line(f"ran {thread.name}")


def call_mod_wsgi_shutdown_hook():
    tasks.record.enqueue("blocked", after="never")
    tasks.record.enqueue("quick", sleep_seconds=0.2)
    mod_wsgi.hooks[0]("process_stopping")
    os._exit(0)
