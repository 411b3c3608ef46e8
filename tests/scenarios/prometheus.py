"""Scenarios of `tests/e2e/test_prometheus.py`."""

lazy from django.test import Client

import ordoq_django as ordoq
from tests.project import tasks


def create_jobs_and_block(index):
    tasks.record.enqueue("a").result()
    tasks.explode.using(name="secret").enqueue("secret")
    ordoq.wait_idle()
    tasks.record.using(delay=3600, preset='odd "name"\n').enqueue("b")
    tasks.append_log_line(f"ready {index}")
    tasks.wait_for_file("never")


def print_metrics():
    print(Client().get("/metrics").text)
