"""The names that `forwarding_payload_1.json` and `forwarding_payload_2.json` refer to."""

import threading

from django.utils import timezone, translation

from ordoq_django import current_job, ordoq_task

calls = []
state = threading.local()


@ordoq_task(preset="durable")
def look(*args, **kwargs):
    job, zone = current_job(), timezone.get_current_timezone_name()
    calls.append((args, kwargs, job.attempts, job.timeout, translation.get_language(), zone))


@ordoq_task(preset="durable")
def look_around():
    calls.append(vars(state).copy())
