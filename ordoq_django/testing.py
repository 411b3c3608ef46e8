"""Test helpers that hold jobs, inspect them, run them and advance a virtual clock."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, cast

from django.utils import timezone

from .core import values
from .core.events import TERMINAL_EVENTS
from .core.inline import ManualQueue
from .core.job import Job
from .core.queue import is_in_event_loop
from .core.records import JobState
from .execution.definition import get_signature
from .lifecycle import current

__all__ = ["Held", "HeldJobs", "hold_jobs"]
__unittest = True  # unittest and pytest leave this module's frames out of a failure's traceback.
__tracebackhide__ = True

_MAX_ATTEMPTS = 100_000


@dataclass(frozen=True)
class Held:
    """A waiting job. `task` is the dotted path of its function."""

    job: Job[Any]
    task: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        return f"{_format_call(self.task, self.args, self.kwargs)}  [{self.job.state}]"


@dataclass
class _VirtualSchedule:
    task: Any
    offset: float  # Wall-clock time minus virtual time.
    next_occurrence: float  # A wall-clock timestamp.
    last_job: Job[Any] | None = None

    @property
    def due_at(self) -> float:
        return self.next_occurrence - self.offset

    def fire_occurrence(self) -> None:
        if self.last_job is None or self.last_job.state in TERMINAL_EVENTS.values():
            self.last_job = self.task.enqueue()
        self.next_occurrence = self.task.trigger.get_next_occurrence(self.next_occurrence)


class HeldJobs:
    """Drives the real scheduler on a virtual clock. Jobs run only when a `run` method is called."""

    def __init__(self, queue: ManualQueue) -> None:
        self._queue = queue
        self._waiting_at_exit: list[Held] | None = None
        self._schedules: list[_VirtualSchedule] = []

    @property
    def waiting(self) -> list[Held]:
        """The jobs that have not ended, in the order in which they were enqueued."""
        if self._waiting_at_exit is not None:
            return self._waiting_at_exit
        return [
            Held(job, path, args, dict(kwargs))
            for job, path, args, kwargs in self._queue.list_held_jobs()
        ]

    def assert_enqueued(self, task: Any, /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Return the first waiting job of `task` whose arguments match `args` and `kwargs`."""
        for held in self._find_matching_jobs(task, args, kwargs):
            return held.job
        expected = (
            _format_call(_get_task_path(task), args, kwargs)
            if args or kwargs
            else _get_task_path(task)
        )
        raise AssertionError(f"{expected} was not enqueued. {self._format_waiting_jobs()}")

    def assert_not_enqueued(self, task: Any = None, /, *args: Any, **kwargs: Any) -> None:
        """Fail if a matching job is waiting or, without `task`, if any job is waiting."""
        if found := self.waiting if task is None else self._find_matching_jobs(task, args, kwargs):
            raise AssertionError(f"{found[0].task} was enqueued. {self._format_waiting_jobs()}")

    def advance(self, seconds: float | timedelta | str) -> None:
        """Advance the clock. Delayed jobs become due and old jobs are promoted, but none runs."""
        self._advance_to(
            self._queue.clock() + values.parse_value("advance()", values.parse_duration, seconds)
        )

    def start_schedule(self, task: Any, *, now: datetime) -> None:
        """Enqueue `task` on its schedule as the clock advances. The schedule starts at `now`."""
        if getattr(task, "trigger", None) is None:
            raise TypeError(f"task must have 'cron' or 'every', got {task!r}.")
        start = (now if timezone.is_aware(now) else timezone.make_aware(now)).timestamp()
        offset = start - self._queue.clock()
        self._schedules.append(
            _VirtualSchedule(task, offset, task.trigger.get_next_occurrence(start))
        )

    def _advance_to(self, timestamp: float) -> None:
        while self._schedules:
            schedule = min(self._schedules, key=lambda schedule: schedule.due_at)
            # Allow for the float precision of wall-clock timestamps.
            if schedule.due_at > timestamp + 1e-6:
                break
            self._queue.advance_to(schedule.due_at)
            schedule.fire_occurrence()
        self._queue.advance_to(timestamp)

    def run_next(self) -> Job[Any] | None:
        """Run one attempt of the next job. If the job fails permanently, raise its error."""
        if self._waiting_at_exit is not None:
            raise RuntimeError("The hold_jobs() block has ended, which cancelled its jobs.")
        if is_in_event_loop():
            raise RuntimeError("In an async test, use `await sync_to_async(jobs.run)()`.")
        job = self._queue.run_next()
        if job is not None and job.state is JobState.FAILED:
            job.result()
        return job

    def run(self) -> list[Job[Any]]:
        """Run all due jobs and the jobs they enqueue. Return the job of each attempt, in order."""
        return self._run_jobs(skip_ahead=False)

    def run_all(self) -> list[Job[Any]]:
        """Like `run()`, but advance the clock through delays and backoff until no job remains."""
        return self._run_jobs(skip_ahead=True)

    def _run_jobs(self, *, skip_ahead: bool) -> list[Job[Any]]:
        executed: list[Job[Any]] = []
        while len(executed) < _MAX_ATTEMPTS:
            if job := self.run_next():
                executed.append(job)
            elif skip_ahead and (due_at := self._queue.get_next_due_time()) < math.inf:
                self._advance_to(due_at)
            else:
                return executed
        raise AssertionError(
            f"Jobs are still due after {_MAX_ATTEMPTS:,} attempts. If {executed[-1]!r} "
            "enqueues itself, step through it with run_next() and advance()."
        )

    def _find_matching_jobs(
        self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Held]:
        instance = (task.__self__,) if hasattr(task, "__self__") else ()
        path, expected = _get_task_path(task), _bind_arguments(task, (*instance, *args), kwargs)

        def has_expected_arguments(held: Held) -> bool:
            actual = _bind_arguments(task, held.args, held.kwargs, with_defaults=True)
            return all(name in actual and value == actual[name] for name, value in expected.items())

        return [held for held in self.waiting if held.task == path and has_expected_arguments(held)]

    def _format_waiting_jobs(self) -> str:
        waiting = self.waiting
        lines = "".join(f"\n  {held}" for held in waiting[:50])
        return f"Found {len(waiting)} waiting:{lines}" if waiting else "No job is waiting."


@contextmanager
def hold_jobs() -> Iterator[HeldJobs]:
    """Hold the jobs that are enqueued in this block, and cancel the remaining ones on exit."""
    with current.use_manual_runtime() as runtime:
        jobs = HeldJobs(cast(ManualQueue, runtime.queue))
        try:
            yield jobs
        finally:
            # Keep the list for assertions after the block.
            jobs._waiting_at_exit = jobs.waiting  # noqa: SLF001


def _get_task_path(task: Any) -> str:
    """Return the dotted path of an `@ordoq_task` or a `django.tasks` task."""
    path = getattr(task, "module_path", None) or getattr(task, "path", None)
    if not isinstance(path, str):
        raise TypeError(f"task must be an Ordoq or Django task, got {task!r}.")
    return path


def _bind_arguments(
    task: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, with_defaults: bool = False
) -> dict[str, Any]:
    """Map parameter names to values, so that positional and keyword calls compare equal."""
    signature = get_signature(task.func)
    context = (None,) if getattr(task, "takes_context", False) else ()
    # An unknown keyword raises `TypeError`.
    bound = signature.bind_partial(*context, *args, **kwargs)
    if with_defaults:
        bound.apply_defaults()
    arguments = dict(bound.arguments)
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= arguments.pop(parameter.name, {})
    return arguments


def _format_call(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    arguments = (*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items()))
    return f"{path}({', '.join(arguments)})"
