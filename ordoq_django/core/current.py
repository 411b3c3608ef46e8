"""The current attempt, and the functions that a task calls while it runs."""

import threading
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from . import values
from .errors import JobInterrupted
from .job import Job, get_handle
from .records import Attempt

current_attempt: ContextVar[Attempt | None] = ContextVar("ordoq.attempt", default=None)


def get_remaining_seconds(attempt: Attempt) -> float:
    if attempt.interruption is not None:
        return 0.0
    return max(attempt.deadline - attempt.job.queue.clock(), 0.0)


def raise_if_interrupted(attempt: Attempt) -> None:
    """Raise `JobInterrupted`, once per attempt, after a timeout or cancellation."""
    if attempt.interrupt_delivered or get_remaining_seconds(attempt):
        return
    if attempt.interruption is None:
        attempt.job.queue.expire_attempts()  # The timer thread is late, or this queue has none.
    if attempt.interruption is not None:
        attempt.interrupt_delivered = attempt.was_interrupted = True
        raise JobInterrupted(attempt.interruption)


def current_job() -> Job[Any] | None:
    """Return the job that is running this code, or None outside a job."""
    attempt = current_attempt.get()
    return None if attempt is None or attempt.job.spec.is_callback else get_handle(attempt.job)


def remaining() -> float | None:
    """Return the seconds until the current attempt times out, or None outside a job."""
    attempt = current_attempt.get()
    return None if attempt is None else get_remaining_seconds(attempt)


def checkpoint() -> None:
    """Raise `JobInterrupted` if the current attempt has timed out or was cancelled."""
    if attempt := current_attempt.get():
        raise_if_interrupted(attempt)


def touch(seconds: float | timedelta | None = None) -> None:
    """Restart the attempt's timeout. `seconds` sets a new one, up to `ORDOQ_MAX_TIMEOUT`."""
    timeout = (
        None
        if seconds is None
        else values.parse_value("touch()", values.parse_positive_duration, seconds)
    )
    if attempt := current_attempt.get():
        raise_if_interrupted(attempt)
        attempt.job.queue.touch_attempt(attempt, timeout, None)


def progress(done: float, total: float | None = None) -> None:
    """Report progress to `lookup()` and the status pages, and restart the attempt's timeout."""
    progress_values = (
        values.parse_value("progress()", values.parse_number, done),
        None if total is None else values.parse_value("progress()", values.parse_number, total),
    )
    if attempt := current_attempt.get():
        raise_if_interrupted(attempt)
        attempt.job.queue.touch_attempt(attempt, None, progress_values)


def sleep(seconds: float | timedelta) -> None:
    """Sleep like `time.sleep()`, but raise `JobInterrupted` on a timeout or cancellation."""
    duration = values.parse_optional_timeout("sleep()", seconds)
    attempt = current_attempt.get()
    if attempt is None or attempt.interrupt_delivered:
        threading.Event().wait(duration)
    else:
        attempt.job.queue.sleep(duration)
