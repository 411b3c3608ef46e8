"""The later release renames a task, adds an argument and an enum, and changes an import."""

import enum

from ordoq_django import ordoq_task
from shop import context
from tests.project.tasks import append_log_line


class Tier(enum.Enum):
    BASIC = "basic"
    GOLD = "gold"


class Channel(enum.Enum):
    SMS = "sms"


def log_run(label):
    append_log_line(f"ran {label} new {context.request_id.get()}")


@ordoq_task(aliases=["shop.tasks.send_receipt"])
def send_invoice(label):
    log_run(label)


@ordoq_task
def notify(label, tier=Tier.BASIC, is_urgent=False):
    log_run(label)


def enqueue_jobs(prefix):
    context.request_id.set("present")
    send_invoice.using(delay=1).enqueue(f"{prefix}-renamed")
    task = notify.using(delay=1)
    task.enqueue(f"{prefix}-unchanged", Tier.BASIC)
    task.enqueue(f"{prefix}-argument", is_urgent=True)
    task.enqueue(f"{prefix}-member", Tier.GOLD)
    task.enqueue(f"{prefix}-enum", Channel.SMS)
