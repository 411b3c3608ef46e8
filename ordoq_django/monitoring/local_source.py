"""The jobs in this process's queue."""

import os

from ..core.errors import InvalidJob
from ..core.job import JobSnapshot
from ..core.queue import Queue
from ..core.records import JobState
from .job_info import MAX_LISTED, JobFilter, JobInfo, JobList
from .protocol import DEFAULT_GATE_REASON, Action, ActionResult

# The "waiting" filter matches every other active state, such as `LOCKED`.
_FILTER_STATES: dict[JobState | None, str] = {
    JobState.RUNNING: "running",
    JobState.DELAYED: "delayed",
}


class LocalSource:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def look_up_job(self, job_id: str) -> JobSnapshot:
        return self._queue.lookup(job_id)

    def list_jobs(self, job_filter: JobFilter) -> JobList:
        """List the jobs that have no row. `DatabaseSource` lists the others."""
        jobs = [
            job
            for job in self._queue.list_live_jobs()
            if not ((record := job.persistence) and record.has_row)
            and job_filter.state in ("", _FILTER_STATES.get(job.state, "waiting"))
            and job_filter.task in ("", job.spec.path)
            and job_filter.preset in ("", job.spec.preset)
            and job_filter.search in ("", job.name, job.id)
        ]
        return JobList([JobInfo.from_record(job) for job in jobs[:MAX_LISTED]], len(jobs))

    def apply_action(self, action: Action, target: str | None) -> list[ActionResult]:
        queue = self._queue
        override = None
        match action:
            case Action.CANCEL if target:
                if not queue.cancel(target):
                    return [ActionResult(os.getpid(), "the job had already ended")]
            case Action.LOCK | Action.UNLOCK if target:
                queue.set_lock(target, action is Action.LOCK)
            case Action.PAUSE | Action.RESUME:
                queue.set_paused(target, action is Action.PAUSE)
                if action is Action.RESUME and queue.is_paused:
                    override = f"resumed the preset {target}, but the whole queue is still paused"
            case Action.CLOSE_GATE:
                queue.set_gate("manual", target or DEFAULT_GATE_REASON)
            case Action.OPEN_GATE:
                queue.set_gate("manual", None)
                if reason := queue.get_gate_reason("health"):
                    override = f"the health check keeps the gate closed: {reason}"
            case _:
                raise InvalidJob(f"A process cannot apply {action} to {target!r}.")
        text = override or action.format_summary(target)
        return [ActionResult(os.getpid(), text, changed=True, is_overridden=bool(override))]
