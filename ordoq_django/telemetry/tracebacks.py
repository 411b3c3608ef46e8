"""Prepares exceptions for logging: limits their size and prevents log injection."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, TracebackType
from typing import cast

from ..core.errors import JobTimedOut, StackFrame
from ..core.text import escape_unprintable, format_value_safely, truncate_text

MAX_TEXT = 2000
_MAX_ERRORS = 20  # The limit for one exception chain or group.
_MAX_LINES = 300


def describe_error(error: BaseException) -> str:
    text = truncate_text(format_value_safely(error), MAX_TEXT)
    if isinstance(error, JobTimedOut):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def attach_timeout_traceback(error: BaseException) -> BaseException:
    """Return `error`, or for a timeout a copy whose traceback is the task's captured stack."""
    if not (isinstance(error, JobTimedOut) and error.stack):
        return error
    frames = None
    for entry in reversed(error.stack):
        frames = TracebackType(frames, _create_frame(entry), -1, entry.number)
    return JobTimedOut(*error.args).with_traceback(frames)


def _create_frame(entry: StackFrame) -> FrameType:
    """Return a synthetic frame for `entry`. The real frame would keep the job's arguments alive,
    and its line number has since changed."""

    def yield_once() -> Iterator[None]:
        yield

    code = yield_once.__code__.replace(
        co_filename=entry.file, co_name=entry.function, co_firstlineno=entry.number
    )
    return cast(FrameType, FunctionType(code, {"__name__": entry.module})().gi_frame)


def prepare_for_logging(error: BaseException) -> tuple[BaseException, str | None]:
    """Return the exception for a record's `exc_info`, and an `exc_text` if the default traceback
    text would be too long or unsafe."""
    related = list(islice(_iter_related_errors(error), _MAX_ERRORS + 1))
    texts = [
        format_value_safely(text)
        for related_error in related
        for text in (related_error, *_get_notes(related_error))
    ]
    if len(related) > _MAX_ERRORS or sum(map(len, texts)) > 10 * MAX_TEXT:
        return _create_proxy_error(error), _sanitize_traceback(error)
    return error, None if all(map(str.isprintable, texts)) else _sanitize_traceback(error)


def clear_internal_frames(error: BaseException) -> None:
    """Clear Ordoq's frames in the traceback of `error`. They reference the job, which references
    `error`, and that cycle would keep the task's arguments alive until garbage collection."""
    for related_error in islice(_iter_related_errors(error), _MAX_ERRORS):
        for frame, _ in traceback.walk_tb(related_error.__traceback__):
            if str(frame.f_globals.get("__name__")).startswith("ordoq_django."):
                with suppress(RuntimeError):  # The frame is still executing.
                    frame.clear()


def release_frames(error: BaseException) -> None:
    """Clear the frames of a database `error`. Django raises it in a reference cycle with its
    frames, which reference job arguments."""
    traceback.clear_frames(error.__traceback__)


def _iter_related_errors(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        related_error = pending.pop()
        if id(related_error) not in seen:
            seen.add(id(related_error))
            yield related_error
            pending += [
                linked_error
                for linked_error in (related_error.__cause__, related_error.__context__)
                if linked_error is not None
            ]
            if isinstance(related_error, BaseExceptionGroup):
                pending += related_error.exceptions


def _get_notes(error: BaseException) -> list[object]:
    notes = getattr(error, "__notes__", [])
    return notes if isinstance(notes, list) else [notes]


def _create_proxy_error(error: BaseException) -> BaseException:
    """Return an exception with the class name and traceback of `error` and a truncated message, for
    handlers that format `exc_info` themselves."""
    error_class = type(error)
    namespace = {"__module__": error_class.__module__, "__qualname__": error_class.__qualname__}
    proxy: BaseException = type(error_class.__name__, (Exception,), namespace)(
        truncate_text(format_value_safely(error), MAX_TEXT)
    )
    return proxy.with_traceback(error.__traceback__)


def _sanitize_traceback(error: BaseException) -> str:
    """Format `error` escaped and indented, so that it cannot forge log lines or terminal codes."""
    parts = [truncate_text(part, MAX_TEXT) for part in traceback.format_exception(error)]
    lines = "\n".join([part.rstrip("\n") for part in parts]).split("\n")
    # Keep both ends: the root cause is first, and `error` itself is last.
    if len(lines) > _MAX_LINES:
        half_count = _MAX_LINES // 2
        lines[half_count:-half_count] = [f"[{len(lines) - 2 * half_count:,} lines omitted]"]
    return "\n".join([f"  {escape_unprintable(line)}" for line in lines])
