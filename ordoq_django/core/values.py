"""Parsers for option, setting and environment variable values.

Each parser returns the value or raises `ParseError`, which `parse_value()` converts to an exception
with a complete message.
"""

import difflib
import math
import re
import reprlib
import threading
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from decimal import Decimal
from numbers import Real

from .errors import InvalidJob
from .policy import Priority, Rate

DEFAULT_RETRIES = 3

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for name in names.split()
}
_DURATION_PATTERN = re.compile(r"([0-9._]+) ?([a-z]+)")
_short_repr = reprlib.Repr()
_short_repr.maxstring = _short_repr.maxother = 80


class ParseError(Exception):
    def __init__(self, expected: str, advice: str = "") -> None:
        self.expected = expected
        self.advice = advice

    def format_message(self, subject: str, value: object) -> str:
        if subject.endswith("()"):
            subject += " argument"
        return f"{subject} must be {self.expected}, got {_short_repr.repr(value)}.{self.advice}"


def parse_value[T](
    subject: str, parser: Callable[[object], T], value: object, error: type[Exception] = InvalidJob
) -> T:
    try:
        return parser(value)
    except ParseError as parse_error:
        raise error(parse_error.format_message(subject, value)) from parse_error.__cause__


def suggest_name(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or an empty string."""
    by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(str(name)[:100].strip().lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""


def normalize_text(value: object) -> str:
    return value.strip().lower() if isinstance(value, str) else ""


def is_empty_value(value: object) -> bool:
    return value is None or (
        isinstance(value, str) and normalize_text(value) in ("", "none", "null")
    )


def make_optional_parser[T](parser: Callable[[object], T]) -> Callable[[object], T | None]:
    return lambda value: None if is_empty_value(value) else parser(value)


def _convert_to_float(value: object) -> float:
    """Return `value` as a float, or NaN, which fails every range check."""
    if isinstance(value, bool) or not isinstance(value, (int, float, str, Decimal, Real)):
        return math.nan
    try:
        return float(value)
    except ValueError, OverflowError:
        return math.nan


def make_integer_parser(low: int, high: int) -> Callable[[object], int]:
    def parse_integer(value: object) -> int:
        number = _convert_to_float(value)
        if not (low <= number <= high and number.is_integer()):
            raise ParseError(f"an integer from {low} to {high}")
        return int(number)

    return parse_integer


def parse_number(value: object) -> float:
    number = _convert_to_float(value)
    if not math.isfinite(number):
        raise ParseError("a finite number")
    return int(number) if number.is_integer() else number


def parse_bool(value: object) -> bool:
    text = str(int(value)) if isinstance(value, int) else normalize_text(value)
    if text not in _BOOLEANS:
        raise ParseError("True or False", suggest_name(value, ("true", "false")))
    return _BOOLEANS[text]


def parse_duration(value: object) -> float:
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str) and (match := _DURATION_PATTERN.fullmatch(normalize_text(value))):
        seconds = _convert_to_float(match[1]) * _UNITS.get(match[2], math.nan)
    else:
        seconds = _convert_to_float(value)
    if not 0 <= seconds < math.inf:
        raise ParseError(
            "a duration of zero or more: seconds, a timedelta, or a string such as '5m'"
        )
    return seconds


# Replaced by the configuration layer, which can read `USE_TZ`.
is_naive_time_local: Callable[[], bool] = lambda: False  # noqa: E731


def get_aware_datetime(value: object) -> datetime | None:
    """Return `value` as an aware datetime, or None if it is not an unambiguous time."""
    if not isinstance(value, datetime):
        return None
    if value.utcoffset() is not None:
        return value
    return value.astimezone() if is_naive_time_local() else None


def parse_positive_duration(value: object) -> float:
    try:
        if seconds := parse_duration(value):
            return seconds
    except ParseError:
        pass
    raise ParseError("a duration above zero: seconds, a timedelta, or a string such as '5m'")


_RATE_PATTERN = re.compile(r"([0-9._,]+) ?(?:/|per ) ?([0-9._]*) ?([a-z]+)")


def parse_rate(value: object) -> Rate:
    if match := _RATE_PATTERN.fullmatch(normalize_text(value)):
        count = _convert_to_float(re.sub(r",(?=\d{3})", "", match[1]))
        period = _convert_to_float(match[2] or 1) * _UNITS.get(match[3], math.nan)
        if 0 < count < math.inf and 0 < period < math.inf:
            return Rate.from_period(count, period)
    raise ParseError("a rate, such as '10/s', '600/m' or '5/10s'")


def parse_optional_timeout(subject: str, value: object) -> float | None:
    """Parse the timeout argument of the function `subject`. None means no limit."""
    if value is None or value == math.inf:
        return None
    return min(parse_value(subject, parse_duration, value), threading.TIMEOUT_MAX)


_PRIORITIES = {priority.name.lower(): int(priority) for priority in Priority}
_parse_priority_number = make_integer_parser(0, 100)


def parse_priority(value: object) -> int:
    name = normalize_text(value).removeprefix("priority.")
    if name in _PRIORITIES:
        return _PRIORITIES[name]
    try:
        return _parse_priority_number(value)
    except ParseError:
        expected = f"one of {', '.join(_PRIORITIES)}, or an integer from 0 to 100"
        raise ParseError(expected, suggest_name(value, _PRIORITIES)) from None


def parse_retries(value: object) -> int:
    try:
        return make_integer_parser(0, 1_000_000)(value)
    except ParseError:
        pass
    try:
        return DEFAULT_RETRIES if not is_empty_value(value) and parse_bool(value) else 0
    except ParseError:
        raise ParseError("True (3 retries), False, or a number of retries") from None
