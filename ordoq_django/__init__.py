"""Background jobs for Django, on a bounded priority queue inside the web process."""

from .control import (
    cancel,
    close_gate,
    drain,
    lock,
    lookup,
    open_gate,
    pause,
    resume,
    start,
    state,
    stats,
    unlock,
    wait_idle,
)
from .core.current import checkpoint, current_job, progress, remaining, sleep, touch
from .core.errors import (
    DrainTimeout,
    GateClosed,
    InvalidJob,
    JobCancelled,
    JobInterrupted,
    JobNotFound,
    JobTimedOut,
    OrdoqError,
    Overloaded,
    ShuttingDown,
)
from .core.job import DuplicateName, Job, JobSnapshot
from .core.policy import Priority
from .core.records import JobState
from .core.status import QueueState, Stats
from .task import Task, ordoq_task

__all__ = [
    "DrainTimeout",
    "DuplicateName",
    "GateClosed",
    "InvalidJob",
    "Job",
    "JobCancelled",
    "JobInterrupted",
    "JobNotFound",
    "JobSnapshot",
    "JobState",
    "JobTimedOut",
    "OrdoqError",
    "Overloaded",
    "Priority",
    "QueueState",
    "ShuttingDown",
    "Stats",
    "Task",
    "cancel",
    "checkpoint",
    "close_gate",
    "current_job",
    "drain",
    "lock",
    "lookup",
    "open_gate",
    "ordoq_task",
    "pause",
    "progress",
    "remaining",
    "resume",
    "sleep",
    "start",
    "state",
    "stats",
    "touch",
    "unlock",
    "wait_idle",
]
