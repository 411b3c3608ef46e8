"""The known state of one job's row, and the column values that make the row match the job."""

import json
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, cast

from ..core import events
from ..core.errors import JobCancelled
from ..core.policy import Priority
from ..core.records import TASK, Event, JobRecord, JobState
from ..serialization.class_paths import get_stored_path
from ..serialization.envelope import JobInputs, get_job_inputs
from ..telemetry.tracebacks import attach_timeout_traceback, describe_error
from . import payload
from .clock import Clock
lazy from ..models import StoredJob

type Columns = dict[str, Any]

WAITING, RUNNING = "waiting", "running"
ACTIVE_STATES = (WAITING, RUNNING)
TRACKED_COLUMNS = (
    "owner",
    "state",
    "attempts",
    "deferrals",
    "due_at",
    "locked",
    "priority",
    "errors",
    "task_metadata",
)

MAX_ERRORS = 20
_MAX_TRACEBACK_LENGTH = 20_000
_MAX_RESULT_BYTES = 4 * 1024 * 1024


class Change(NamedTuple):
    """An update that sets the same `columns` on every row in `ids`."""

    ids: Sequence[str]
    columns: Columns
    is_unclaimed: bool


def build_error_record(
    attempt: int, timestamp: float, error_type: str, message: str, traceback_text: str = ""
) -> dict[str, object]:
    return {
        "attempt": attempt,
        "at": timestamp,
        "type": error_type,
        "error": message,
        "traceback": traceback_text,
    }


class MetadataSource(Protocol):
    def get_metadata(self) -> dict[str, object]:
        """Return the `TaskResult` values that have no column, as JSON, running no user code."""


def find_metadata_source(job: JobRecord) -> MetadataSource | None:
    """Return the first observer of a `django.tasks` job, or None for any other job."""
    observers = () if job.spec.task_reference is None else job.observers
    return cast(MetadataSource, observers[0]) if observers else None


def dump_task_metadata(source: MetadataSource | None, **extra: object) -> str | None:
    return None if source is None else json.dumps(source.get_metadata() | extra)


class PersistenceRecord:
    """Observes a job for the store. Methods run under the queue's lock unless stated otherwise."""

    def __init__(
        self,
        job: JobRecord,
        on_change: Callable[[PersistenceRecord], None],
        request_start: Callable[[PersistenceRecord], bool],
        clock: Clock,
    ) -> None:
        self.job = job
        self._clock = clock
        # The row is known to exist, so the job can be released to another process.
        self.has_row = False
        # The row is uncommitted, so other processes cannot see it yet.
        self.is_in_transaction = False
        self.is_disowned = False  # Another process now owns the row.
        self.is_unstorable = False
        self.is_requesting_start = False  # A worker is waiting for permission to start the job.
        self.failed_insert_count = 0
        self._may_be_marked_running = False
        # This is set if the job failed before it was persisted.
        self.last_inputs: JobInputs | None = None
        self.written_columns: Columns = {}
        self.errors: list[dict[str, object]] = []
        self._unformatted_errors: list[tuple[int, BaseException]] = []
        self._due_times: tuple[float, float] = (
            job.ready_at,
            payload.get_due_timestamp(job, self._clock.time()),
        )
        # The source is saved now because `job.observers` is cleared when the job ends.
        self._metadata_source = find_metadata_source(job)
        self._on_change = on_change
        self._request_start = request_start

    def attach_to_job(self) -> None:
        job = self.job
        if not job.is_terminal:
            job.persistence = self
            job.observers += (self,)

    def adopt_row(self, row: StoredJob) -> None:
        """Initialize this record from `row`, from which the job was rebuilt."""
        self.job.may_have_row = self.has_row = True
        self.written_columns = {name: getattr(row, name) for name in TRACKED_COLUMNS}
        self.errors, self._due_times = row.load_errors(), (self.job.ready_at, row.due_at)

    def can_start(self) -> bool:
        """Return True if the job may start.

        This is called outside the lock, on the thread that is about to run or forward the job.
        """
        # A replacing job needs a row, or it could run concurrently with a job of the same name in
        # another process.
        needs_row = self.job.replaces_at is not None and not self.is_unstorable
        return not (self.job.may_have_row or needs_row) or self._request_start(self)

    def handle_event(self, event: Event) -> None:
        job = self.job
        if event.name is events.STARTED:  # `can_start()` follows, and writes the row.
            return
        if event.name is events.START_DENIED and not self._may_be_marked_running:
            return
        error = event.error
        if event.name is events.DROPPED and error is None:
            error = JobCancelled(f"The job was dropped: {job.result_value}.")
        is_repeat = event.name is events.RETRY_FAILED and event.run_seconds is None
        if error is not None and not is_repeat:
            self._unformatted_errors = [
                *self._unformatted_errors[1 - MAX_ERRORS :],
                (event.attempts, error),
            ]
        if event.name in events.FAILURE_EVENTS and not self.has_row:
            self.last_inputs = get_job_inputs(job)
        self._on_change(self)

    def format_errors(self) -> None:
        """Format pending errors. Call this outside the lock, since formatting runs user code."""
        unformatted, self._unformatted_errors = self._unformatted_errors, []
        for attempt, error in unformatted:
            traceback_text = ""
            with suppress(Exception):
                traceback_text = "".join(
                    traceback.format_exception(attach_timeout_traceback(error))
                )
            path = get_stored_path(type(error))
            self.errors.append(
                build_error_record(
                    attempt,
                    self._clock.time(),
                    path,
                    describe_error(error),
                    traceback_text[-_MAX_TRACEBACK_LENGTH:],
                )
            )
        del self.errors[:-MAX_ERRORS]

    @property
    def is_released(self) -> bool:
        return self.job.is_released_to_store

    @property
    def is_awaiting_name(self) -> bool:
        """True while a replacing job is waiting to start.

        Its row is marked as running only by the statement that acquires its unique name.
        """
        job = self.job
        return (
            self.is_requesting_start
            and job.replaces_at is not None
            and job.state is JobState.RUNNING
        )

    def build_columns(self, owner: str) -> Columns:
        """Return the column values that match the job's current state."""
        job = self.job
        if job.ready_at != self._due_times[0]:
            self._due_times = job.ready_at, payload.get_due_timestamp(job, self._clock.time())
        # A priority that results from promotion is not persisted.
        is_retry = job.attempts and job.priority == Priority.RETRY
        is_sending = job.is_sending and not job.is_terminal
        attempts = job.attempts + 1 if is_sending else job.attempts
        columns: Columns = {"attempts": attempts, "owner": owner}
        columns["deferrals"] = job.deferrals
        if self._metadata_source is not None:
            columns["task_metadata"] = dump_task_metadata(self._metadata_source)
        if self.errors:
            columns["errors"] = json.dumps(self.errors)
        self._may_be_marked_running = job.state is JobState.RUNNING or is_sending
        if self.is_awaiting_name:
            return columns | {
                "state": WAITING,
                "attempts": job.attempts - 1,
                "unique_name_hash": None,
            }
        if self._may_be_marked_running:
            return columns | {"state": RUNNING, "locked": job.locked}
        if job.replaces_at is not None:
            columns["unique_name_hash"] = None
        if find_unpersisted_replacement(job) is not None:
            # The row becomes terminal in the write that persists the replacement job.
            self._on_change(self)
            return columns | {"state": WAITING}
        if not job.is_terminal or self.is_released:
            columns |= {"state": WAITING, "due_at": self._due_times[1], "locked": job.locked}
            columns |= {"priority": job.priority} if is_retry else {}
            return columns | {"owner": ""} if self.is_released else columns
        columns |= {"owner": "", "unique_name_hash": None, "state": str(job.state)}
        if job.state in (JobState.FAILED, JobState.DROPPED):
            return columns | {"state": str(JobState.FAILED)}
        return columns | {"payload": ""}

    def get_result_columns(self) -> Columns:
        """Return the columns for a `django.tasks` result. Call this outside the lock.

        The results of other tasks are not stored.
        """
        job, source = self.job, self._metadata_source
        if job.state is not JobState.SUCCEEDED or source is None or job.result_value is None:
            return {}
        try:
            text = json.dumps(job.result_value)
        except Exception as error:  # For example, an integer has too many digits.
            reason = describe_error(error)
        else:
            if len(text) <= _MAX_RESULT_BYTES:
                return {"result": text}
            reason = f"its size is {len(text):,} bytes, and the limit is {_MAX_RESULT_BYTES:,}"
        return {"task_metadata": dump_task_metadata(source, result_error=reason)}


def is_persistable(job: JobRecord) -> bool:
    return job.spec.kind == TASK and job.spec.store != "never"


def lacks_committed_row(job: JobRecord) -> bool:
    """Return True if `job` should have a row, and no insert is known to have been committed."""
    record = job.persistence
    if isinstance(record, PersistenceRecord) and (record.has_row or record.is_unstorable):
        return False
    return job.state is not None and not job.pending_commits and is_persistable(job)


def needs_persisting(job: JobRecord) -> bool:
    return not job.may_have_row and lacks_committed_row(job)


def find_unpersisted_replacement(job: JobRecord) -> JobRecord | None:
    """Return the active job that replaced `job`, if no replacement has a row yet.

    Until then, the row of `job` is the only persistent record of the work.
    """
    replacement = job
    while replacement.successor is not None:
        replacement = replacement.successor
        if replacement.may_have_row:
            return None
    is_active = replacement is not job and not replacement.is_terminal
    return replacement if is_active and needs_persisting(replacement) else None
