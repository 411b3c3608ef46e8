"""The earlier of two releases."""

import enum

from ordoq_django import ordoq_task
from shop.context import request_id
from tests.project.tasks import append_log_line


class Tier(enum.Enum):
    BASIC = "basic"


def log_run(label):
    append_log_line(f"ran {label} old {request_id.get()}")


@ordoq_task
def send_receipt(label):
    log_run(label)


@ordoq_task
def notify(label, tier=Tier.BASIC):
    log_run(label)


def enqueue_jobs(prefix):
    request_id.set("present")
    send_receipt.using(delay=1).enqueue(f"{prefix}-renamed")
    notify.using(delay=1).enqueue(f"{prefix}-unchanged", Tier.BASIC)
