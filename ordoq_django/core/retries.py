"""Retry policy: whether a failed attempt is retried, and after what delay."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from . import values
from .errors import JobTimedOut
from .records import Attempt, Failure, Snooze

MAX_BACKOFF = 300.0
MAX_DEFERRALS = 100
_MAX_HEADER_DELAY = 7 * 86400.0
_JITTER = 1.25

# A separate generator, so that jitter neither consumes nor repeats an application's seeded
# sequence.
_jitter = random.SystemRandom()


class Retry(Exception):
    """Raise this in a task to run it again later, without failing or consuming a retry.

    `after` is a duration, an aware datetime or a `Retry-After` header. None uses the backoff delay.
    """

    def __init__(self, after: float | timedelta | datetime | str | None = None) -> None:
        self.after = values.parse_value("Retry(after=)", _parse_retry_after, after)
        super().__init__(self.after)

    def __str__(self) -> str:
        return f"the task raised Retry, which is allowed at most {MAX_DEFERRALS} times"


class Fail(Exception):
    """Raise this in a task to fail permanently, regardless of the remaining retries."""


def _parse_retry_after(value: object) -> float | None:
    if isinstance(value, str):
        return _parse_retry_after_header(value.strip())
    if due_at := values.get_aware_datetime(value):
        value = due_at.timestamp() - time.time()
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if value is None or (isinstance(value, (int, float)) and value < 0):
        return None  # The time is in the past, which clock skew can cause.
    try:
        return values.parse_duration(value)
    except values.ParseError:
        raise values.ParseError("a duration, an aware datetime or a Retry-After header") from None


def _parse_retry_after_header(text: str) -> float | None:
    """Parse a `Retry-After` header. Return None, meaning backoff, if it is invalid or past.

    A bad header must neither fail the job nor cause immediate retries against the server.
    """
    seconds = 0.0
    with suppress(values.ParseError):
        seconds = values.parse_duration(text.partition(",")[0])
    with suppress(ValueError, OverflowError):
        timestamp = parsedate_to_datetime(text)
        seconds = timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() - time.time()
    return min(seconds, _MAX_HEADER_DELAY) if seconds > 0 else None


def build_retry_fields(retry_on: Callable[[Any], object]) -> dict[str, Any]:
    """Evaluate `retry_on` for timeouts in advance, because they are classified under the lock."""
    return {
        "retry_on": retry_on,
        "retries_timeouts": _is_retryable(retry_on, JobTimedOut("timeout")),
    }


def _is_retryable(retry_on: Callable[[Any], object], error: BaseException) -> bool:
    try:
        return bool(retry_on(error))
    except BaseException as predicate_error:
        error.add_note(
            f"retry_on raised {type(predicate_error).__name__}, which is treated as True."
        )
        return True


def _iter_exceptions(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and all nested exceptions, since a `TaskGroup` wraps those of its tasks."""
    pending = [error]
    while pending:
        yield (exception := pending.pop())
        if isinstance(exception, BaseExceptionGroup):
            pending += exception.exceptions


def classify_exception(attempt: Attempt, error: BaseException) -> Failure | Snooze:
    """Return the outcome for `error`. This calls `retry_on`, so the lock must not be held."""
    job, spec, exceptions = attempt.job, attempt.job.spec, list(_iter_exceptions(error))
    if (
        spec.is_callback
        or attempt.interruption
        or any(isinstance(exception, Fail) for exception in exceptions)
    ):
        return Failure(error, None)
    leaves = [
        exception for exception in exceptions if not isinstance(exception, BaseExceptionGroup)
    ]
    requested_delays = [exception.after for exception in leaves if isinstance(exception, Retry)]
    if len(requested_delays) < len(leaves):
        is_retryable = spec.retry_on is None or any(
            _is_retryable(spec.retry_on, exception) for exception in exceptions
        )
        return _build_failure(attempt, error, is_retryable)
    delay = max(
        compute_retry_delay(spec.backoff or 1.0, job.deferrals + 1) if after is None else after
        for after in requested_delays
    )
    if job.deferrals < MAX_DEFERRALS:
        return Snooze(delay)
    return _build_failure(attempt, error, True, delay)


def classify_timeout(attempt: Attempt, error: JobTimedOut) -> Failure:
    return _build_failure(attempt, error, attempt.job.spec.retries_timeouts)


def _build_failure(
    attempt: Attempt, error: BaseException, is_retryable: bool, min_delay: float = 0
) -> Failure:
    spec, failure_count = attempt.job.spec, attempt.number - attempt.job.deferrals
    if not is_retryable or failure_count > spec.retries:
        return Failure(error, None, is_exhausted=is_retryable and spec.retries > 0)
    return Failure(error, max(compute_retry_delay(spec.backoff, failure_count), min_delay))


def compute_retry_delay(backoff: float, failure_count: int) -> float:
    """Return the seconds to wait before the retry that follows `failure_count` failures."""
    delay = math.ldexp(min(backoff, MAX_BACKOFF), min(failure_count - 1, 64))
    # Cap before applying jitter, or all retries after a long outage would be simultaneous.
    return min(delay, MAX_BACKOFF / _JITTER) * _jitter.uniform(1.0, _JITTER)
