"""Resolves jobs that have the same name, once they can no longer be rolled back."""

from collections.abc import Callable

from .admission import Admission
from .records import JobRecord, JobState, remove_item


class NameIndex:
    """Manages `Admission.names` under the lock."""

    def __init__(
        self,
        admission: Admission,
        dequeue_job: Callable[[JobRecord], None],
        requeue_job: Callable[[JobRecord, float], None],
        cancel_superseded_job: Callable[[JobRecord, float], None],
    ) -> None:
        self._admission = admission
        self._dequeue_job = dequeue_job
        self._requeue_job = requeue_job
        self._cancel_superseded_job = cancel_superseded_job

    def acquire_name(self, job: JobRecord, now: float) -> bool:
        """Return True if `job` acquires its name. Otherwise it is superseded or must wait."""
        names, name = self._admission.names, job.name or ""
        holder = names.setdefault(name, job)
        if holder.blocked_duplicates:
            # Remove `job`, or finishing `holder` would schedule it a second time.
            holder.blocked_duplicates = remove_item(holder.blocked_duplicates, job)
        # Visit `blocked_duplicates` first, because superseding `holder` would requeue them.
        for duplicate in () if holder is job else (*holder.blocked_duplicates, holder):
            if duplicate.state is None or duplicate.pending_commits or duplicate.is_terminal:
                continue
            is_waiting = (
                duplicate.state is not JobState.RUNNING and not duplicate.is_being_forwarded
            )
            is_newer = is_waiting and (duplicate.replaces_at or 0) > (job.replaces_at or 0)
            if job.replaces_at is None or is_newer:
                self._supersede_job(job, duplicate, now)
                return False
            if is_waiting:
                self._dequeue_job(duplicate)
                job.locked |= duplicate.locked
                self._supersede_job(duplicate, job, now)
        if (holder := names.setdefault(name, job)) is job:
            job.needs_unique_key = False
            return True
        active_duplicates = [other for other in holder.blocked_duplicates if not other.is_terminal]
        holder.blocked_duplicates = (*active_duplicates, job)
        return False

    def _supersede_job(self, job: JobRecord, successor: JobRecord, now: float) -> None:
        job.successor = successor
        successor.original_sequence_number = min(
            job.original_sequence_number or job.sequence_number,
            successor.original_sequence_number or job.sequence_number,
        )
        self._cancel_superseded_job(job, now)

    def requeue_duplicates(self, holder: JobRecord, now: float) -> None:
        """Requeue the jobs that wait for the name of `holder`, which has committed or finished."""
        duplicates, holder.blocked_duplicates = holder.blocked_duplicates, ()
        # After the queue has stopped, the drain finalizes the blocked duplicates itself.
        for duplicate in () if self._admission.finished else duplicates:
            if duplicate.state is JobState.DELAYED and duplicate.needs_unique_key:
                self._dequeue_job(duplicate)
                self._requeue_job(duplicate, now)
