"""Ordoq's exceptions. `DuplicateName` is in `job.py`, because it references a `Job`."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple


class OrdoqError(Exception):
    """Base class of Ordoq's errors. `code` is stable and safe to use as a metric tag."""

    code: ClassVar[str] = "error"


class Overloaded(OrdoqError):
    """The queue is at capacity."""

    code = "overloaded"


class GateClosed(OrdoqError):
    """The gate was closed, manually or by the health check."""

    code = "gate_closed"


class ShuttingDown(OrdoqError):
    """The queue is draining or has drained."""

    code = "shutting_down"


class InvalidJob(OrdoqError):
    """The call is invalid. The message says what to change."""

    code = "invalid_job"


class JobNotFound(OrdoqError):
    """No job has the given id or name."""

    code = "job_not_found"


class SourceUnavailable(OrdoqError):
    """The store or a process could not be queried. The API reports this as `JobNotFound`."""

    code = "source_unavailable"


class DrainTimeout(OrdoqError):
    """The drain reached its deadline with unfinished work."""

    code = "drain_timeout"


class StackFrame(NamedTuple):
    file: str
    number: int
    function: str
    module: str


class JobTimedOut(OrdoqError):
    """The job's last attempt exceeded its timeout."""

    code = "timeout"
    stack: Sequence[StackFrame] = ()  # The task's stack trace at the timeout, outermost first.


class ProcessDied(OrdoqError):
    """The job's process exited, or lost its lease, during the job's last attempt."""

    code = "process_died"

    def __init__(
        self,
        message: str = "The process died or lost its lease while the job may have been running.",
    ) -> None:
        super().__init__(message)


class JobCancelled(OrdoqError):
    """The job was cancelled, rolled back or dropped."""

    code = "cancelled"


class SerializationError(Exception):
    """A value cannot be stored. The message is a clause that the caller completes."""


class JobInterrupted(BaseException):
    """Raised once inside a task whose attempt timed out or was cancelled.

    It derives from `BaseException`, so that `except Exception` in the task does not catch it.
    """


class Terminated(SystemExit):
    """SIGTERM, converted to a normal exit so that the queue can drain."""
