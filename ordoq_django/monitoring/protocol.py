"""The operations that every source of jobs implements."""

from enum import StrEnum
from typing import NamedTuple, Protocol

from ..core.errors import JobNotFound, OrdoqError
from ..core.job import JobSnapshot
from .job_info import JobFilter, JobList

DEFAULT_GATE_REASON = "closed on request"


class Action(StrEnum):
    """The values are the arguments of `ordoq_control` and the socket's operation names."""

    PAUSE = "pause"
    RESUME = "resume"
    CANCEL = "cancel"
    LOCK = "lock"
    UNLOCK = "unlock"
    CLOSE_GATE = "close-gate"
    OPEN_GATE = "open-gate"
    RETRY = "retry"
    DISCARD = "discard"
    RUN = "run"

    def format_summary(self, target: str | None = None, jobs: str = "the job") -> str:
        """Describe the completed action. `jobs` describes the jobs that it changed, if any."""
        match self:
            case Action.PAUSE | Action.RESUME:
                return f"{self}d {f'the preset {target}' if target else 'every preset'}"
            case Action.CLOSE_GATE:
                return f"closed the gate: {target}" if target else "closed the gate"
            case Action.OPEN_GATE:
                return "opened the gate"
            case Action.RUN:
                return f"enqueued {jobs}"
        past_tense = {Action.CANCEL: "cancelled", Action.RETRY: "retried"}.get(self, f"{self}ed")
        return f"{past_tense} {jobs}"


ACTIVE_JOB_ACTIONS = (Action.CANCEL, Action.LOCK, Action.UNLOCK)
STORE_ACTIONS = (Action.RETRY, Action.DISCARD, Action.RUN)  # No process implements these.


class ActionResult(NamedTuple):
    """The result of an action in one process, or in the store."""

    source: int | str  # A pid, or `STORE`.
    text: str  # For display only.
    changed: bool = False
    error: OrdoqError | None = None
    is_overridden: bool = False  # Another pause, or the health check, still blocks dispatch.

    @property
    def is_failure(self) -> bool:
        return self.error is not None and not isinstance(self.error, JobNotFound)


class JobSource(Protocol):
    """Methods raise `JobNotFound` for an absent job, and `SourceUnavailable` for an outage."""

    def look_up_job(self, job_id: str) -> JobSnapshot: ...

    def list_jobs(self, job_filter: JobFilter) -> JobList: ...

    def apply_action(self, action: Action, target: str | None) -> list[ActionResult]:
        """Apply `action` to `target`: a job's id or name, a preset, a task or a gate's reason."""
