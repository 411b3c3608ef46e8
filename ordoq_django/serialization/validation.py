"""Type checks for stored data, and the errors for malformed data and for missing code."""

from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Any


class MalformedDataError(ValueError):
    """No release wrote the data, so the job fails."""


class NotLoadableError(Exception):
    """The data refers to code that this release lacks, so the job waits for another release.

    The message is the same for every job that has the same cause.
    """


def expect_type(value: Any, expected: type | UnionType, subject: str) -> Any:
    """Return `value`, or raise `MalformedDataError` if it is not of the `expected` type."""
    if not isinstance(value, expected) or (type(value) is bool and not _accepts_bool(expected)):
        # The message omits `value`, because arguments are shown nowhere.
        name = expected.__name__ if isinstance(expected, type) else expected
        raise MalformedDataError(f"{subject} must be of type {name}, got {type(value).__name__}")
    return value


def _accepts_bool(expected: type | UnionType) -> bool:
    return expected is bool or bool in getattr(expected, "__args__", ())


def expect_fields(data: object, types: Mapping[str, Any], subject: str) -> Any:
    """Return `data` if it is a dict whose keys are in `types`, with values of those types."""
    for key, value in expect_type(data, dict, subject).items():
        if key not in types:
            raise MalformedDataError(f"{subject} has the unknown key {key[:80]!r}")
        expect_type(value, types[key], f"{key!r} of {subject}")
    return data


def expect_strings(items: Iterable[object], subject: str) -> None:
    for item in items:
        expect_type(item, str, f"each item of {subject}")
