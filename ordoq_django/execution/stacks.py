"""Captures the stack trace of a running attempt."""

from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any

from .._internals.python import get_frames_by_thread
from ..core.errors import StackFrame
from ..core.records import Attempt

_MAX_FRAMES = 100


def capture_stack(attempt: Attempt) -> list[StackFrame]:
    """Return the stack of `attempt`, outermost frame first. This runs under the queue's lock, and
    retains no frame object."""
    thread_id = attempt.thread
    is_blocking = getattr(attempt.coroutine, "cr_running", False)
    if attempt.job.spec.on_loop and not is_blocking:
        thread_id = attempt.sync_thread or 0
    frames = list(_iter_thread_frames(thread_id))[::-1]
    if attempt.coroutine is not None:
        # The thread is only waiting for the coroutine, unless it is running a `sync_to_async` call.
        sync_frames = list(
            takewhile(lambda frame: not _is_async_runtime_frame(frame), frames[::-1])
        )
        is_waiting = all(_get_module_name(frame) in ("threading", "queue") for frame in sync_frames)
        is_on_thread_stack = is_blocking and attempt.job.spec.on_loop
        coroutine_frames = [] if is_on_thread_stack else _iter_coroutine_frames(attempt.coroutine)
        frames = [*coroutine_frames, *([] if is_waiting else sync_frames[::-1])]
    return [
        StackFrame(
            frame.f_code.co_filename,
            frame.f_lineno or 0,
            frame.f_code.co_name,
            _get_module_name(frame),
        )
        for frame in frames[-_MAX_FRAMES:]
    ]


def _is_async_runtime_frame(frame: FrameType) -> bool:
    return _get_module_name(frame).startswith(("asgiref.", "asyncio.events", "asyncio.base_events"))


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _iter_thread_frames(thread_id: int) -> Iterator[FrameType]:
    frame = get_frames_by_thread().get(thread_id)
    while frame is not None and _get_module_name(frame) != "ordoq_django.execution.runner":
        # Skip Ordoq's frames: one of them may hold the result, which would be a reference cycle.
        if not _get_module_name(frame).startswith("ordoq_django."):
            yield frame
        frame = frame.f_back


def _iter_coroutine_frames(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await
