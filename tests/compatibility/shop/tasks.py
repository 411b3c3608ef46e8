from django.tasks import task

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from tests.compatibility.shop.timeouts import time_out_first_attempt
from tests.project.tasks import append_log_line, wait_for_file


@ordoq_task
def record(label, *values):
    append_log_line(f"ran {label} {values}")


@ordoq_task
def record_after_timeout(label):
    time_out_first_attempt()
    append_log_line(f"ran {label}")


@ordoq_task
def record_when_released(label):
    ordoq.progress(3, 10)
    append_log_line(f"started {label}")
    wait_for_file("released")
    append_log_line(f"ran {label}")


@ordoq_task(every="1s")
def record_occurrence():
    append_log_line("ran occurrence")


@task(priority=10)
def double(number):
    return number * 2


@task
def time_out():
    time_out_first_attempt()
