"""Tasks and value types that stored jobs reference by import path."""

import contextvars
import dataclasses
import enum
import os
import signal

from django.conf import settings
from django.tasks import task

import ordoq_django as ordoq
from tests.project.tasks import append_log_line, record, wait_for_file

# The fixtures in tests/compatibility contain the paths of `shop`, `Colour`, `Point` and `show`.
shop = contextvars.ContextVar("shop", default=None)


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Point:
    x: object
    y: object = 0


@ordoq.ordoq_task
def show(*args, **kwargs):
    append_log_line(f"{args} {kwargs}")


@ordoq.ordoq_task
def fail_until_repaired(label):
    if not (settings.PROJECT_DIRECTORY / "repaired").exists():
        raise ValueError(f"{label}\0\ud800")
    append_log_line(f"ran {label}")


@task
def fail_django_task_until_repaired():
    fail_until_repaired("job")


@task(takes_context=True)
def double_number(context, number):
    return [context.task_result.id, number * 2]


@task
def compute_power_of_ten(exponent):
    return 10**exponent


@ordoq.ordoq_task
def raise_value_error(argument):
    raise ValueError


@ordoq.ordoq_task
def mutate_arguments(order, row):
    original_arguments = f"{order} {row.pk}"
    order["items"].pop()
    if not (settings.PROJECT_DIRECTORY / "repaired").exists():
        row.pk = None
        raise ValueError
    append_log_line(original_arguments)


@ordoq.ordoq_task
def wait_for_child_jobs():
    delayed_child = record.using(store="always", delay=2).enqueue("child")
    append_log_line("parent started")
    delayed_child.result()
    record.using(store="always").enqueue("child", sleep_seconds=0.1).result()
    append_log_line("ran parent")


def log_failure(error, row, actions):
    append_log_line(f"hook {type(error).__name__} {row} {actions} {shop.get()}")


@ordoq.ordoq_task(on_failure=log_failure)
def run_attempt_action(row, actions):
    """Perform the element of `actions` that corresponds to the current attempt number."""
    action = actions[ordoq.current_job().attempts - 1]
    append_log_line(f"{action} {ordoq.current_job().retries_left}")
    if action == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "hang":
        ordoq.sleep(60)
    raise {"snooze": ordoq.Retry(0.5), "os_error": OSError(), "value_error": ValueError()}[action]


@ordoq.ordoq_task(on_duplicate="replace")
def increment_counter(number):
    append_log_line(f"ran {number}")
    if number < 2:
        wait_for_file(f"go{number}")
        increment_counter.using(name="counter", delay=1).enqueue(number + 1)
