"""Admission control, run by the enqueuing thread without the queue's lock.

A job is added to `waiting` in one atomic step, is then checked, and reserves its name in a second
atomic step. So two enqueuers cannot both take the last unit of capacity, and a drain cannot miss a
job whose enqueuer saw the queue open.
"""

import itertools
from collections.abc import Callable

from .errors import GateClosed, OrdoqError, Overloaded, ShuttingDown
from .job import DuplicateName, get_handle
from .records import EXTERNAL, JobRecord, TaskSpec


class Admission:
    def __init__(
        self,
        max_queued: int,
        clock: Callable[[], float],
        is_follow_up: Callable[[], bool],
        count_callbacks: Callable[[], int],
    ) -> None:
        self.max_queued = max_queued
        # Jobs without a name or special rules skip `check_job()` up to this `len(waiting)`.
        self.fast_admission_limit = max_queued
        self.sequence_numbers = itertools.count(1)
        # Enqueuers add to these three dicts without the lock, so iterate over a copy.
        self.waiting: dict[int, JobRecord] = {}  # Jobs to run locally, by sequence number.
        self.outbound: dict[int, JobRecord] = {}  # Jobs to forward, by sequence number.
        self.names: dict[str, JobRecord] = {}
        self.has_store = False
        # Modified under the lock:
        self.gate: frozendict[str, str] = frozendict()  # Gate source -> reason for closing.
        self.closed = False  # Only jobs enqueued by a job or callback are admitted.
        # A closed queue admits delayed jobs only if they are persistable.
        self.has_deadline = False
        self.finished = False  # No further job runs in this process.
        self._clock = clock
        self._is_follow_up = is_follow_up
        self._count_callbacks = count_callbacks

    def update_limits(self) -> None:
        """Recompute `fast_admission_limit` after `max_queued`, `closed` or `gate` changes."""
        self.fast_admission_limit = -1 if self.closed or self.gate else self.max_queued

    def close(self) -> None:
        self.closed = True
        self.update_limits()

    def set_gate(self, source: str, reason: str | None) -> None:
        """Set or clear the `reason` of `source`. The gate is open when no source has a reason."""
        reasons = self.gate | {source: reason}
        self.gate = frozendict({key: text for key, text in reasons.items() if text is not None})
        self.update_limits()

    def check_job(self, job: JobRecord) -> None:
        """Check a job that is already in `waiting`. On rejection, remove the job and raise."""
        try:
            self._check_limits(job)
        except OrdoqError:
            self.release_capacity(job)
            raise

    def _check_limits(self, job: JobRecord) -> None:
        spec = job.spec
        if spec.kind == EXTERNAL:  # The job was admitted when its backend stored it.
            return
        can_reject = not job.is_continuation
        is_closed_to_job = can_reject and self.closed and self._is_closed_to_job(job)
        if is_closed_to_job and spec.forwarding_target is None:
            raise ShuttingDown("The queue is shutting down and rejects new jobs.")
        if self.gate and can_reject:
            self.check_gate()
        exhausted_resource = self._get_exhausted_resource(spec, 1) if can_reject else None
        must_forward = is_closed_to_job or exhausted_resource or not spec.runs_locally
        if spec.forwarding_target is not None and must_forward:
            self.mark_for_forwarding(job)
            exhausted_resource = "hand-offs" if len(self.outbound) > self._max_outbound else None
        if job.name is not None and self._should_defer_name_check(job):
            job.needs_unique_key = True
            if exhausted_resource == "jobs" and job.name in self.names and spec.store != "always":
                # The job replaces a waiting duplicate, or is the one successor of a running one.
                exhausted_resource = None
        elif job.name is not None:
            # Reserve the name last, so `DuplicateName` never refers to a job that gets rejected.
            get_holder = self.names.get if exhausted_resource else self.names.setdefault
            if (holder := get_holder(job.name, job)) is not job:
                duplicate = DuplicateName(f"A job named {job.name!r} has not ended yet.")
                duplicate.job = get_handle(holder)
                raise duplicate
        if exhausted_resource:
            raise Overloaded(
                f"The queue is full of waiting {exhausted_resource} ({self.max_queued})."
            )

    def _is_closed_to_job(self, job: JobRecord) -> bool:
        if self.finished or not self._is_follow_up():
            return True
        is_delayed = self.has_deadline and job.ready_at > self._clock()
        return is_delayed and not self._is_persistable(job.spec)

    def _is_persistable(self, spec: TaskSpec) -> bool:
        return self.has_store and spec.store != "never" and spec.unserializable_reason is None

    def _should_defer_name_check(self, job: JobRecord) -> bool:
        """Return True if a duplicate name must be resolved later, by the scheduler.

        A job must not be superseded by an uncommitted job that can be rolled back separately.
        """
        if job.spec.on_duplicate != "ignore":
            return job.replaces_at is not None
        holder = self.names.get(job.name or "")
        if holder is None or not holder.pending_commits:
            return False
        return (holder.enqueued_by, holder.spec.on_commit) != (job.enqueued_by, job.spec.on_commit)

    def check_gate(self) -> None:
        if reasons := list(self.gate.values()):
            raise GateClosed(f"The gate is closed: {'; '.join(reasons)}")

    @property
    def _max_outbound(self) -> int:
        # The minimum keeps a small `max_queued`, set to force forwarding, from rejecting jobs.
        return max(self.max_queued, 10_000)

    def _get_exhausted_resource(self, spec: TaskSpec, own_job_count: int) -> str | None:
        # `store="always"` jobs can wait in the database, so they may use only half of `max_queued`.
        # The other half is reserved for jobs that would otherwise be rejected.
        is_stored = self.has_store and spec.store == "always"
        capacity = (self.max_queued + 1) // 2 if is_stored else self.max_queued
        if len(self.waiting) - own_job_count >= capacity:
            return "jobs"
        if spec.has_callbacks and self._count_callbacks() >= self.max_queued:
            return "callbacks"
        return None

    def should_retry_admission(self, spec: TaskSpec, is_follow_up: bool) -> bool:
        """Return True if a job rejected with `Overloaded` would now get a different result."""
        if spec.forwarding_target is not None and len(self.outbound) < self._max_outbound:
            return True
        is_closed_to_job = self.finished or (self.closed and not is_follow_up)
        return is_closed_to_job or bool(self.gate) or not self._get_exhausted_resource(spec, 0)

    def readmit_job(self, job: JobRecord) -> None:
        """Register a job loaded from the store, without checks: it passed them when enqueued."""
        job.sequence_number = job.queue_sequence = next(self.sequence_numbers)
        (self.waiting if job.spec.runs_locally else self.outbound)[job.sequence_number] = job
        if job.replaces_at is not None:
            job.needs_unique_key = True
        elif job.name is not None:
            self.names.setdefault(job.name, job)

    def mark_local(self, job: JobRecord) -> None:
        self.waiting[job.sequence_number] = job
        self.outbound.pop(job.sequence_number, None)

    def mark_for_forwarding(self, job: JobRecord) -> None:
        self.outbound[job.sequence_number] = job
        self.waiting.pop(job.sequence_number, None)

    def release_capacity(self, job: JobRecord) -> None:
        self.waiting.pop(job.sequence_number, None)
        self.outbound.pop(job.sequence_number, None)
        if job.name is not None and self.names.get(job.name) is job:
            del self.names[job.name]
