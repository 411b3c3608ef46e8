"""The public handle and snapshot of a job."""

import time
from collections.abc import Generator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

from .errors import InvalidJob, JobCancelled, OrdoqError
from .policy import Priority
from .records import JobRecord, JobState, Progress
from .values import parse_optional_timeout


@dataclass(frozen=True, slots=True)
class JobSnapshot:
    """The result of `lookup()`. `error` is the class name of the last exception."""

    id: str
    state: JobState
    attempts: int
    progress: Progress | None
    error: str | None


class Job[R]:
    """The handle that `enqueue()` returns."""

    __slots__ = ("__weakref__", "_cached_record")

    def __init__(self, record: JobRecord) -> None:
        self._cached_record = record

    @property
    def _record(self) -> JobRecord:
        """The job's record or, if the job was superseded, that of its latest replacement."""
        record = self._cached_record
        if record.replaces_at is not None and record.state is not JobState.RUNNING:
            record.queue.flush_commands()  # A replacement may still be in the command queue.
        while record.successor is not None:
            self._cached_record = record = record.successor
        return record

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other._record is self._record

    def __hash__(self) -> int:
        return hash(self._cached_record.name or self._cached_record)

    @property
    def id(self) -> str:
        """The job's id, which is unguessable and unique across processes and restarts."""
        return self._record.id

    @property
    def name(self) -> str | None:
        return self._record.name

    @property
    def state(self) -> JobState:
        if self._cached_record.state is None or self._cached_record.pending_commits:
            # The job's admission or commit may still be in the command queue.
            self._cached_record.queue.flush_commands()
        return cast(JobState, self._record.state)

    @property
    def priority(self) -> int:
        """The current priority, which promotion and retries change."""
        priority = self._record.priority
        return Priority(priority) if priority <= Priority.LOW else priority

    @property
    def timeout(self) -> float:
        return self._record.spec.timeout

    @property
    def attempts(self) -> int:
        return self._record.attempts

    @property
    def retries_left(self) -> int:
        """The number of remaining retries. Inside a task, 0 means that a failure is final."""
        record = self._record
        used_retries = max(record.attempts - record.deferrals - 1, 0)
        return max(record.spec.retries - used_retries, 0)

    def cancel(self) -> bool:
        """Cancel the waiting or running job. Return False if it can no longer be cancelled."""
        return self._record.queue.cancel(self._record)

    def result(self, timeout: float | timedelta | None = None) -> R:
        """Wait for the job to finish, then return its value or raise its exception."""
        seconds = parse_optional_timeout("result()", timeout)
        started_at, remaining_seconds = time.monotonic(), seconds
        while not (record := self._record).is_terminal:
            if not record.queue.wait_for_job(record, remaining_seconds):
                raise TimeoutError(f"Job {self.id} is still {self.state} after {seconds:g}s.")
            remaining_seconds = seconds and max(started_at + seconds - time.monotonic(), 0)
        return self._get_result()

    def __await__(self) -> Generator[Any, None, R]:
        while not (record := self._record).is_terminal:
            yield from record.queue.await_terminal(record).__await__()
        return self._get_result()

    def _get_result(self) -> R:
        state, result_value = self._record.state, self._record.result_value
        if state is JobState.SUCCEEDED:
            return cast(R, result_value)
        if state is JobState.FAILED:
            if isinstance(result_value, Exception):
                raise result_value
            # Re-raising the task's `SystemExit` would terminate the caller of `result()`.
            raise RuntimeError(f"The task raised {type(result_value).__name__}.") from result_value
        if self._record.is_released_to_store:
            raise InvalidJob(
                f"Job {self.id} was released to the store, so it has no result in this process. "
                "Track it with lookup(), and have the task save its result."
            )
        if state is JobState.HANDED_OFF:
            raise InvalidJob(
                f"Job {self.id} was handed to a durable backend as {result_value}, so it has no "
                "result in this process. Have the task save its result."
            )
        raise JobCancelled(f"Job {self.id} was {state}: {result_value}.")

    def __repr__(self) -> str:
        return f"<Job {self.id} {self._record.spec.path} {self.state}>"


def get_handle(record: JobRecord) -> Job[Any]:
    return (record.handle and record.handle()) or Job(record)


class DuplicateName(OrdoqError):
    """A job with the same name has not finished. The `job` attribute is its handle."""

    code = "duplicate_name"
    job: Job[Any]
