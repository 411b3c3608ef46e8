"""Handling of the jobs that remain when a queue stops. Every function runs under the lock."""

from . import events
from .errors import DrainTimeout
from .forwarder import Forwarder
from .policy import LAST_REPORT_TIMEOUT
from .records import Attempt, JobState
from .scheduler import Scheduler


def release_to_store(scheduler: Scheduler, is_start_window_over: bool, now: float) -> None:
    """Release the persisted jobs that are not yet runnable to the store.

    Runnable ones are also released if `is_start_window_over`, or if unpersisted jobs need the time.
    """
    waiting = [job for job in scheduler.list_live_jobs() if job.state is not JobState.RUNNING]
    waiting = [job for job in waiting if not job.is_being_forwarded]
    persisted_jobs = [job for job in waiting if scheduler.can_release_to_store(job)]
    runnable_jobs = [job for job in waiting if job.state is JobState.QUEUED]
    are_all_persisted = all(map(scheduler.can_release_to_store, runnable_jobs))
    scheduler.is_releasing_to_store |= is_start_window_over or not are_all_persisted
    for job in persisted_jobs:
        if scheduler.is_releasing_to_store or job.state is not JobState.QUEUED:
            scheduler.release_to_store(job, "", now)


def abort_remaining_jobs(
    scheduler: Scheduler,
    forwarder: Forwarder,
    reason: str,
    caller_attempt: Attempt | None,
    now: float,
) -> None:
    """Stop permanently. Forward or release the jobs that can run again, and drop the rest."""
    scheduler.admission.finished = scheduler.is_releasing_to_store = True
    scheduler.set_dispatching(False, now)
    scheduler.event_emitter.reports.shorten_timeout(LAST_REPORT_TIMEOUT, now)
    scheduler.effects.wake_timer(now)
    forwarder.forward_waiting_jobs(now)
    dropped_jobs = []
    for job in scheduler.list_live_jobs():
        if job.is_being_forwarded or (caller_attempt and job is caller_attempt.job):
            continue
        can_forward = job.spec.forwarding_target is not None and job.has_attempts_left
        if can_forward and job.state in (JobState.RUNNING, JobState.DELAYED):
            if attempt := scheduler.stop_job(job, reason, now):
                job.attempt = None
                details = {"reason": reason}
                scheduler.event_emitter.emit_job_event(
                    events.RETRYING, job, now, attempt, details=details
                )
            forwarder.forward_job(job, now)
        elif scheduler.can_release_to_store(job) and (
            job.state is not JobState.RUNNING or job.spec.retries or job.spec.on_failure
        ):
            if job.state is JobState.RUNNING and job.spec.retries:
                job.attempts -= 1  # An attempt that shutdown interrupts does not consume a retry.
            scheduler.release_to_store(job, reason, now)
        else:
            dropped_jobs.append(job)
    pool = scheduler.callbacks
    callbacks = [attempt.job for attempt in pool.running if attempt is not caller_attempt]
    callbacks += pool.ready_queue.list_jobs()
    scheduler.event_emitter.emit_drop_summary(dropped_jobs + callbacks, reason, now)
    for job in dropped_jobs:
        scheduler.drop_job(job, reason, now)
    for callback in callbacks:
        scheduler.stop_job(callback, reason, now)
        scheduler.finish_callback(callback, DrainTimeout(reason), now)


def abort_pending_forwards(scheduler: Scheduler, now: float) -> None:
    reason = "the hand-off did not finish in time"
    dropped_jobs = []
    for job in [job for job in scheduler.list_live_jobs() if job.is_being_forwarded]:
        # The backend may still accept a job that is being sent, which would then run twice.
        if scheduler.can_release_to_store(job) and (not job.is_sending or job.spec.retries):
            scheduler.release_to_store(job, reason, now)
        else:
            dropped_jobs.append(job)
    scheduler.event_emitter.emit_drop_summary(dropped_jobs, reason, now)
    for job in dropped_jobs:
        scheduler.drop_job(job, reason, now)


def cancel_all_jobs(scheduler: Scheduler, reason: str, now: float) -> None:
    scheduler.admission.close()
    scheduler.set_dispatching(False, now)
    for job in scheduler.list_live_jobs():
        scheduler.cancel(job, reason, now)
