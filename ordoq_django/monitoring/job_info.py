"""The description of a job, whichever source has the job, and the criteria for listing jobs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple, Self

from ..core.job import JobSnapshot
from ..core.policy import get_priority_name
from ..core.records import JobRecord, JobState
from ..core.text import truncate_text
from ..store.persistence_records import WAITING
from ..telemetry.tracebacks import describe_error
lazy from ..models import StoredJob

# Rows, messages, filters and pages all spell `JobState.QUEUED` as "waiting".
ACTIVE_FILTER_STATES = (WAITING, "delayed", "running")
FILTER_STATES = (*ACTIVE_FILTER_STATES, "failed", "succeeded", "cancelled", "handed_off")
MAX_LISTED = 100
_MAX_ERROR_LENGTH = 300


class JobFilter(NamedTuple):
    """Criteria for selecting jobs. An empty field matches every job."""

    state: str = ""  # One of `FILTER_STATES`.
    task: str = ""
    preset: str = ""
    search: str = ""  # A job's id, or its name.


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A job without its arguments or result. The field names are documented JSON keys."""

    id: str
    task: str
    name: str | None
    preset: str
    owner: str  # The origin of the process that has the job, or empty.
    saved_at: float | None = None
    due_at: float
    started_at: float | None
    ended_at: float | None = None
    state: JobState
    priority: str
    attempts: int
    retries: int
    error: str  # The last attempt's exception, why the job cannot be loaded, or empty.
    errors: Sequence[Mapping[str, object]] = ()  # For a row, one item per failed attempt.

    @classmethod
    def from_record(cls, job: JobRecord) -> Self:
        clock_offset = time.time() - job.queue.clock()
        # Read each of these once, because a worker can reset it concurrently.
        attempt, error = job.attempt, job.error
        return cls(
            id=job.id,
            task=job.spec.path,
            name=job.name and truncate_text(job.name, 200),
            preset=job.spec.preset,
            owner=job.queue.ids.origin,
            due_at=job.ready_at + clock_offset,
            started_at=None if attempt is None else attempt.started_at + clock_offset,
            state=job.state or JobState.QUEUED,
            priority=get_priority_name(job.priority),
            attempts=job.attempts,
            retries=job.spec.retries,
            error="" if error is None else truncate_text(describe_error(error), _MAX_ERROR_LENGTH),
        )

    @classmethod
    def from_row(cls, row: StoredJob) -> Self:
        state = _parse_state(row.state)
        if state is JobState.QUEUED and row.locked:
            state = JobState.LOCKED
        elif state is JobState.QUEUED and row.due_at > time.time():
            state = JobState.DELAYED
        errors = row.load_errors()
        error = str(errors[-1].get("error", "")) if errors else ""
        if row.load_error and row.state == WAITING:
            error = f"Cannot be loaded: {row.load_error}"
        columns = ("id", "task", "name", "preset", "owner", "attempts", "retries")
        time_columns = ("saved_at", "due_at", "started_at", "ended_at")
        return cls(
            **{name: getattr(row, name) for name in (*columns, *time_columns)},
            state=state,
            priority=get_priority_name(row.priority),
            error=truncate_text(error, _MAX_ERROR_LENGTH),
            errors=errors,
        )

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Read the result of `to_dict()`, ignoring any keys that a later release has added."""
        values = {field.name: data[field.name] for field in fields(cls)}
        values["state"] = _parse_state(data["state"])
        return cls(**values)

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {"state": self.state_label}

    def to_snapshot(self) -> JobSnapshot:
        error_type = None
        if self.errors and (self.ended_at is None or self.state is JobState.FAILED):
            error_type = str(self.errors[-1].get("type")).rpartition(".")[2]
        return JobSnapshot(self.id, self.state, self.attempts, None, error_type)

    @property
    def state_label(self) -> str:
        return WAITING if self.state is JobState.QUEUED else str(self.state)


class JobList(NamedTuple):
    jobs: Sequence[JobInfo] = ()  # At most `MAX_LISTED`.
    total: int = 0  # The number of matching jobs.

    def to_dict(self) -> dict[str, object]:
        return {"count": self.total, "jobs": [job.to_dict() for job in self.jobs]}


def merge_job_lists(job_lists: Sequence[JobList]) -> JobList:
    jobs = [job for job_list in job_lists for job in job_list.jobs]
    return JobList(jobs[:MAX_LISTED], sum(job_list.total for job_list in job_lists))


def _parse_state(label: str) -> JobState:
    return JobState.QUEUED if label == WAITING else JobState(label)
