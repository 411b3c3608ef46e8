"""The names that `store_payload_1.json` refers to."""

import contextlib
import functools

import structlog
from django.utils import timezone, translation

import ordoq_django as ordoq
from tests.project.store_tasks import Colour, Point, shop, show
from tests.project.tasks import append_log_line

__all__ = ["Colour", "Point", "carry_region", "in_region", "look_around", "shop", "show"]

region = []


@contextlib.contextmanager
def in_region(name):
    region.append(name)
    try:
        yield
    finally:
        region.pop()


def carry_region():
    return functools.partial(in_region, region[-1] if region else None)


carry_region.resume = in_region


@ordoq.ordoq_task
def look_around():
    job, fields = ordoq.current_job(), structlog.contextvars.get_contextvars()
    locale = translation.get_language(), timezone.get_current_timezone_name()
    append_log_line(
        f"{job.name} {job.timeout} {int(job.priority)} {locale} {shop.get()} {fields} {region}"
    )
