"""Sends jobs to other engines, and decides what becomes of a job whose send failed."""

from dataclasses import replace

from . import events
from .calls import Call, CallQueue
from .records import EXTERNAL, TASK, Failure, JobRecord, JobState, Outcome, Success
from .retries import compute_retry_delay
from .scheduler import Scheduler

FORWARD_TIMEOUT = 10.0


def _send_job(job: JobRecord) -> str | None:
    assert job.spec.forwarding_target is not None
    # Read these first, because finalizing the job clears them.
    persistence, propagated = job.persistence, job.propagated
    if job.is_terminal:  # The drain has dropped the job.
        return None
    job.is_sending = True  # Set before `can_start()`, so that a row being written records it.
    if persistence is not None and not persistence.can_start():
        raise ConnectionError(
            "The store did not confirm that the job is still owned by this process."
        )
    return job.spec.forwarding_target.send(job, propagated, job.ready_at - job.queue.clock())


class Forwarder:
    """Every method runs under the lock. An executor performs the sends in `calls`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.calls = CallQueue("hand-off", FORWARD_TIMEOUT, scheduler.effects, self._apply_outcome)
        self.is_forwarding_all = False  # Every waiting job that has a target is forwarded.
        self._scheduler = scheduler
        self._admission = scheduler.admission
        scheduler.call_queues.append(self.calls)
        scheduler.try_forward_job = self._try_forward_job

    def _try_forward_job(self, job: JobRecord, now: float) -> bool:
        is_due = job.error is not None if job.spec.kind == EXTERNAL else self.is_forwarding_all
        # `job.attempt` is set while a timed-out attempt has not returned.
        if job.sequence_number in self._admission.outbound or (is_due and job.attempt is None):
            self.forward_job(job, now)
            return True
        return False

    def forward_job(self, job: JobRecord, now: float) -> None:
        self._admission.mark_for_forwarding(job)
        job.state = JobState.QUEUED
        self.calls.add(_send_job, job, now)

    def forward_waiting_jobs(self, now: float) -> None:
        """Forward the current and future waiting jobs that have a forwarding target."""
        self.is_forwarding_all = True
        jobs = [
            job
            for job in self._admission.waiting.copy().values()
            if job.spec.forwarding_target is not None
            and job.spec.kind == TASK
            and job.state in (JobState.QUEUED, JobState.DELAYED)
        ]
        jobs.sort(key=lambda job: (job.state is JobState.DELAYED, job.priority, job.ready_at))
        for job in jobs:
            self._scheduler.stop_job(job, "", now)
            self.forward_job(job, now)

    def _apply_outcome(self, call: Call, outcome: Outcome, now: float) -> None:
        job: JobRecord = call.argument
        job.is_sending = False
        if job.is_terminal:  # The drain timed out and has reported the job as dropped.
            return
        assert job.spec.forwarding_target is not None
        scheduler = self._scheduler
        details: dict[str, object] = {"backend": job.spec.forwarding_target.alias}
        if isinstance(outcome, Success):
            details["result_id"] = outcome.value
            scheduler.finish_job(job, events.HANDED_OFF, outcome.value, now, details=details)
        elif isinstance(outcome, Failure) and not self._recover_job(
            job, outcome.error, details, now
        ):
            reason = "the hand-off failed"
            scheduler.set_error(job, outcome.error)
            drop_details = {"reason": reason, "started": False, **details}
            scheduler.finish_job(job, events.DROPPED, reason, now, details=drop_details)

    def _recover_job(
        self, job: JobRecord, error: BaseException, details: dict[str, object], now: float
    ) -> bool:
        """Run `job` locally, or persist it and retry the send. Return False if neither works."""
        spec, scheduler, admission = job.spec, self._scheduler, self._admission
        has_capacity = self.is_forwarding_all or len(admission.waiting) < admission.max_queued
        can_run_locally = spec.runs_locally and has_capacity and not admission.finished
        can_retry_send = admission.has_store and spec.store != "never"
        if admission.finished:
            can_retry_send = scheduler.can_release_to_store(job)
        if spec.kind != TASK or not (can_run_locally or can_retry_send):
            return False
        scheduler.event_emitter.emit_job_event(
            events.HAND_OFF_FAILED, job, now, error=error, details=details
        )
        if can_run_locally:
            job.spec = replace(spec, forwarding_target=None) if self.is_forwarding_all else spec
            admission.mark_local(job)
            scheduler.schedule_job(job, now)
        elif admission.finished:
            scheduler.finish_as_released(job, now)
        else:
            job.denied_start_count += 1
            job.ready_at = max(job.ready_at, now + compute_retry_delay(1.0, job.denied_start_count))
            scheduler.blocked_jobs.add_until_due(job)
        return True
