"""One executor's slots, its ready queue, and the attempts that hold or donate the slots."""

from collections.abc import Callable
from dataclasses import dataclass

from . import events
from .admission import Admission
from .effects import SideEffects
from .errors import InvalidJob
from .event_emitter import EventEmitter
from .policy import MAX_WAITING_ATTEMPTS, Limits
from .presets import PresetRegistry, PresetState
from .ready_queue import ReadyQueue
from .records import ASYNC, CALLBACK, TASK, Attempt, JobRecord, JobState, Kind, Outcome

_RUNNING = JobState.RUNNING  # An enum attribute lookup is slow relative to starting a job.


@dataclass(frozen=True, slots=True, eq=False)
class SlotDonation:
    """The slot that an attempt releases while it waits for the queue."""

    attempt: Attempt
    awaited: JobRecord | None  # None if the attempt waits for queue capacity.


class Pool:
    """The `WorkSource` of one kind of job. Every method runs under the lock."""

    def __init__(
        self,
        limits: Limits,
        effects: SideEffects,
        admission: Admission,
        presets: PresetRegistry,
        event_emitter: EventEmitter,
        kind: Kind,
        apply_outcome: Callable[[Attempt, Outcome, PresetState, float], None],
    ) -> None:
        self.kind = kind
        self._effects = effects
        self._waiting_jobs = admission.waiting
        self._presets = presets
        self._event_emitter = event_emitter
        self._apply_outcome = apply_outcome
        self.get_preset_state = presets.get if kind in (TASK, ASYNC) else lambda _: presets.other
        self.ready_queue = ReadyQueue(limits, self.get_preset_state)
        self.running: dict[Attempt, PresetState] = {}
        self.stuck: dict[Attempt, PresetState] = {}  # Abandoned attempts that have not returned.
        # An async attempt can wait for several jobs at once.
        self.donations: dict[Attempt, dict[SlotDonation, None]] = {}
        # The sync and async task pools share presets and wait for each other's jobs.
        self.sibling: Pool | None = None
        self.all_donations = self.donations  # Includes the sibling's donations.
        # Set by an executor that can interrupt an attempt from outside its function.
        self.on_abandon: Callable[[Attempt, float], None] | None = None
        self._is_held = False
        self.capacity = 0  # Maximum running attempts: slots plus donations, or 0 if held.
        self.is_enabled = kind == TASK  # Other pools need no thread before their first job.
        self.reconfigure(limits)

    @property
    def backlog(self) -> int:
        return self.ready_queue.size + len(self.running)

    def pair_with(self, sibling: Pool) -> None:
        self.sibling, sibling.sibling = sibling, self
        self.all_donations = sibling.all_donations = {}

    def _get_running_preset(self, attempt: Attempt) -> PresetState:
        pool = self if attempt in self.running or self.sibling is None else self.sibling
        return pool.running[attempt]

    def reconfigure(self, limits: Limits) -> None:
        self._slots = {ASYNC: limits.async_workers, CALLBACK: 1}.get(self.kind, limits.workers)
        self.ready_queue.reconfigure(limits)
        self.set_held(self._is_held)

    def set_held(self, is_held: bool) -> None:
        """Hold or release the pool. No job starts while it is held."""
        self._is_held = is_held
        self.capacity = 0 if is_held else self._slots + len(self.donations)

    def find_next_job(self) -> JobRecord | None:
        """Return the next job that can start now, or None."""
        if len(self.running) >= self.capacity:
            return None
        if not self.all_donations:
            return self.ready_queue.peek()
        if (awaited := self._find_awaited_job()) is not None:
            return awaited
        next_job = self.ready_queue.peek()
        return None if next_job is None or self._has_too_many_waiting_jobs(next_job) else next_job

    def has_ready_work(self) -> bool:
        return self.find_next_job() is not None

    def _should_yield_to_sibling(self, job: JobRecord) -> bool:
        """Return True if the sibling's next job has the same preset and precedes `job`."""
        sibling = self.sibling
        if sibling is None or sibling.stuck or self.all_donations:
            return False
        sibling_job = sibling.find_next_job()
        if sibling_job is None or sibling_job.bucket.preset_state is not job.bucket.preset_state:
            return False
        return bool(sibling_job.bucket.get_position() < job.bucket.get_position())

    def count_required_threads(self, max_stuck: int) -> int:
        return self._slots + len(self.donations) + min(len(self.stuck), max_stuck)

    def handle_new_head(self, job: JobRecord, now: float) -> None:
        """Have the timer promote `job`, which heads its bucket, or start the pool's threads."""
        wake_at = job.ready_at + job.bucket.promotion_delay if self.is_enabled else now
        self.is_enabled = True
        self._effects.wake_timer(wake_at)

    # Attempts

    def start_next(self, now: float, thread: int, job: JobRecord | None = None) -> Attempt | None:
        """Start the next job, if any can start. An explicit `job` needs no free slot."""
        if job is None:
            if len(self.running) >= self.capacity:
                return None
            job = self.find_next_job() if self.all_donations else self.ready_queue.peek()
            if job is None:
                return None
            if job.bucket.preset_state.is_contended:
                self._effects.needs_wakeup = True  # The sibling must recheck, whichever goes first.
                if self._should_yield_to_sibling(job):
                    return None
        job.state = _RUNNING
        job.attempt = attempt = Attempt(job, now, thread)
        self.running[attempt] = preset_state = self.ready_queue.start_job(job)
        self._waiting_jobs.pop(job.sequence_number, None)
        if attempt.deadline < self._effects.wake_at:
            self._effects.wake_timer(attempt.deadline)
        if job.observers:
            self._event_emitter.emit_job_event(
                events.STARTED, job, now, attempt, has_listeners=False
            )
        if (rate := job.spec.rate) is not None and job.spec.kind == TASK:
            permit_time = rate.get_permit_time(preset_state.next_permit_at, now)
            self._presets.throttle(preset_state, permit_time + rate.interval, now)
        return attempt

    def finish(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        if self.donations:
            self._reclaim_all_slots(attempt)
        preset_state = self.running.pop(attempt, None) or self.stuck.pop(attempt)
        preset_state.running -= 1
        if preset_state.is_contended:
            preset_state.update_limit()
            self._effects.needs_wakeup = True
        self._apply_outcome(attempt, outcome, preset_state, now)

    def abandon_attempt(self, attempt: Attempt, reason: str, now: float) -> None:
        """Interrupt `attempt` and free its slot, whether or not its function ever returns."""
        self._reclaim_all_slots(attempt)
        self.stuck[attempt] = self.running.pop(attempt)
        attempt.interruption = reason
        for callback in attempt.on_interrupt:
            callback()
        if self.on_abandon is not None:
            self.on_abandon(attempt, now)
        self._effects.wake_timer(now)  # The timer starts a replacement thread.

    # Slot donation

    def is_awaited(self, job: JobRecord) -> bool:
        donations = self.all_donations.values()
        return any(donation.awaited is job for group in donations for donation in group)

    def _find_awaited_job(self) -> JobRecord | None:
        """Return a startable job for which a slot was donated.

        Such a job goes first. Otherwise every queued parent job would start and wait, each on its
        own thread, before the first child started.
        """
        for donations in self.all_donations.values():
            job = next(iter(donations)).awaited
            if job is not None and job.spec.pool == self.kind and getattr(job, "bucket", None):
                preset_state: PresetState = job.bucket.preset_state
                is_below_limit = preset_state.running < preset_state.limit
                if (
                    is_below_limit
                    or preset_state.running - self._count_donors(job, preset_state)
                    < preset_state.limit
                ):
                    return job
        return None

    def _count_donors(self, job: JobRecord, preset_state: PresetState) -> int:
        """Count the attempts of `preset_state` that wait for `job`, directly or transitively."""
        chain, donors = {job}, set[Attempt]()
        # Iterate newest first, because a child starts waiting after its parent.
        for attempt, donations in reversed(self.all_donations.items()):
            if any(donation.awaited in chain for donation in donations):
                chain.add(attempt.job)
                donors.add(attempt)
        return sum(self._get_running_preset(attempt) is preset_state for attempt in donors)

    def _has_too_many_waiting_jobs(self, job: JobRecord) -> bool:
        """Return True if waiting jobs of the same task use half of `MAX_WAITING_ATTEMPTS`."""
        count = sum(
            attempt.job.spec.path == job.spec.path and next(iter(donations)).awaited is not None
            for attempt, donations in self.donations.items()
        )
        return count >= MAX_WAITING_ATTEMPTS // 2

    def can_resume_attempt(self, attempt: Attempt) -> bool:
        """Return True if an attempt that donated its slot can resume within its preset's limit."""
        preset_state = self.running.get(attempt)
        if preset_state is None or preset_state.running < preset_state.concurrency:
            return True
        waiting = [*map(self._get_running_preset, self.all_donations)].count(preset_state)
        return preset_state.running - waiting < preset_state.concurrency

    def donate_slot(self, donation: SlotDonation, now: float) -> None:
        attempt = donation.attempt
        if attempt not in self.running:
            return
        if attempt not in self.donations and len(self.donations) >= MAX_WAITING_ATTEMPTS:
            raise InvalidJob(
                f"{MAX_WAITING_ATTEMPTS} jobs are already waiting for the queue, each occupying a "
                "thread. Return from this job, and continue in the other job or its callback."
            )
        donations = self.all_donations[attempt] = self.donations.setdefault(attempt, {})
        donations[donation] = None
        self._apply_donation_change(donation, 1)
        self._effects.wake_timer(now)  # The timer starts a thread for the donated slot.

    def reclaim_slot(self, donation: SlotDonation) -> None:
        donations = self.donations.get(donation.attempt, {})
        if donation in donations:
            del donations[donation]
            if not donations:
                del self.donations[donation.attempt]
                self.all_donations.pop(donation.attempt, None)
            self._apply_donation_change(donation, -1)

    def _reclaim_all_slots(self, attempt: Attempt) -> None:
        for donation in list(self.donations.get(attempt, ())):
            self.reclaim_slot(donation)

    def _apply_donation_change(self, donation: SlotDonation, delta: int) -> None:
        self._effects.needs_wakeup = True
        self.set_held(self._is_held)
        if donation.awaited is None:
            preset_state = self.running[donation.attempt]
            preset_state.donated_slot_count += delta
            preset_state.update_limit()
