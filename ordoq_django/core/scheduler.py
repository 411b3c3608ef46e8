"""The state machine of a job, from its admission to its terminal state.

The scheduler is a plain data structure. It owns no thread or lock, receives the time as `now`, and
never calls user code. Worker threads, eager mode and the test helper all drive it.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from . import events, history
from .admission import Admission
from .blocked_jobs import BlockedJobs
from .callbacks import build_callback_job
from .effects import SideEffects
from .errors import InvalidJob, JobTimedOut, StackFrame
from .event_emitter import NO_DETAILS, EventEmitter
from .events import COMPLETED
from .names import NameIndex
from .policy import Limits, Priority, get_priority_name
from .pools import Pool
from .presets import PresetRegistry, PresetState
from .records import (
    ASYNC,
    CALLBACK,
    EXTERNAL,
    NO_CONTEXT,
    NO_KWARGS,
    STORE,
    TASK,
    Attempt,
    Event,
    Failure,
    JobRecord,
    JobState,
    Kind,
    Outcome,
    Progress,
    Snooze,
    StartDenied,
    Success,
    remove_item,
)
from .retries import Fail, classify_timeout

# Cached, because an enum attribute lookup is slow relative to the hot paths that use these.
QUEUED, RUNNING, SUCCEEDED = JobState.QUEUED, JobState.RUNNING, JobState.SUCCEEDED

_DENIED_START_DELAY = 1.0  # Seconds before a job is retried after the store denied its start.


class Scheduler:
    """An active job is in a pool, in `blocked_jobs`, or with the forwarder."""

    def __init__(
        self,
        limits: Limits,
        clock: Callable[[], float],
        dispatch_event: Callable[[Event], object],
        is_follow_up: Callable[[], bool],
        capture_stack: Callable[[Attempt], Sequence[StackFrame]],
    ) -> None:
        self.limits = limits
        self._capture_stack = capture_stack
        self.effects = effects = SideEffects()
        self.admission = admission = Admission(
            limits.max_queued, clock, is_follow_up, lambda: self.callbacks.backlog
        )
        self.preset_states = PresetRegistry(limits, effects)
        self.blocked_jobs = BlockedJobs(effects)
        self._names = NameIndex(
            admission, self._dequeue_job, self._requeue_job, self._cancel_superseded_job
        )
        self.event_emitter = EventEmitter(
            admission, effects, dispatch_event, self.count_running, self._update_dispatch_hold
        )
        create_pool = partial(
            Pool, limits, effects, admission, self.preset_states, self.event_emitter
        )
        self.tasks = create_pool(TASK, self._apply_outcome)
        self.async_tasks = create_pool(ASYNC, self._apply_outcome)
        self.external_jobs = create_pool(EXTERNAL, self._apply_outcome)
        self.callbacks: Pool = create_pool(CALLBACK, self._apply_callback_outcome)
        self.tasks.pair_with(self.async_tasks)
        self.task_pools = self.tasks, self.async_tasks
        self.pools: dict[Kind, Pool] = {
            pool.kind: pool for pool in (*self.task_pools, self.external_jobs, self.callbacks)
        }
        # `Forwarder` adds its own queue to `call_queues`, and replaces `try_forward_job`.
        self.call_queues = [self.event_emitter.reports]
        self.try_forward_job: Callable[[JobRecord, float], bool] = lambda job, now: False

        self.history: history.History = deque(maxlen=history.MAX_LENGTH)
        self.retried = 0
        self.dispatching = False
        self.paused = False
        self.is_releasing_to_store = False  # Waiting jobs that have a row are released.
        # A job ended outside a worker, so no worker will release its references.
        self._has_unreleased_references = False
        self._update_dispatch_hold(0.0)

    def reconfigure(self, limits: Limits, now: float) -> None:
        self.limits = limits
        self.admission.max_queued = limits.max_queued
        self.admission.update_limits()
        self.preset_states.reconfigure(limits)
        for pool in self.pools.values():
            pool.reconfigure(limits)
        self.effects.wake_timer(now)

    # Queries

    def list_attempts(self) -> list[Attempt]:
        """Return the running attempts, excluding those of callbacks."""
        return [*self.tasks.running, *self.async_tasks.running, *self.external_jobs.running]

    def count_running(self) -> int:
        return len(self.tasks.running) + len(self.async_tasks.running)

    def list_live_jobs(self) -> list[JobRecord]:
        """Return the active jobs in admission order."""
        jobs = self.admission.waiting.copy() | self.admission.outbound.copy()
        jobs |= {attempt.job.sequence_number: attempt.job for attempt in self.list_attempts()}
        return [jobs[number] for number in sorted(jobs) if jobs[number].state is not None]

    def find_job(self, sequence_number: int) -> JobRecord | None:
        for attempt in self.list_attempts():
            if attempt.job.sequence_number == sequence_number:
                return attempt.job
        admission = self.admission
        return admission.waiting.get(sequence_number) or admission.outbound.get(sequence_number)

    def get_pool(self, job: JobRecord) -> Pool:
        return self.pools[job.spec.pool]

    def is_idle(self) -> bool:
        return not (
            self.admission.waiting
            or self.admission.outbound
            or any(pool.backlog for pool in self.pools.values())
            or any(call_queue.backlog for call_queue in self.call_queues)
        )

    @property
    def is_stopped(self) -> bool:
        return not self.dispatching or self.paused or bool(self.admission.gate)

    def is_paused(self, job: JobRecord) -> bool:
        if job.spec.kind != TASK:
            return False
        return self.is_stopped or self.preset_states.get(job.spec.preset).paused

    # Waiting jobs

    def schedule_job(self, job: JobRecord, now: float) -> None:
        """Queue, block, forward or release `job`, which must be registered with `admission`."""
        spec = job.spec
        if job.pending_commits:
            self.blocked_jobs.add(job, JobState.UNCOMMITTED)
        elif job.name and job.needs_unique_key and not self._names.acquire_name(job, now):
            if job.is_terminal:
                return
            self.blocked_jobs.add(job, JobState.DELAYED)  # Until its duplicate finishes.
        elif self.is_releasing_to_store and self._should_release_to_store(job, now):
            return self.finish_as_released(job, now)
        elif job.locked:
            self.blocked_jobs.add(job, JobState.LOCKED)
        elif spec.forwarding_target is not None and self.try_forward_job(job, now):
            return
        elif job.ready_at > now or (self.admission.finished and spec.kind == TASK):
            self.blocked_jobs.add_until_due(job)
        else:
            job.state = QUEUED
            if self.pools[spec.pool].ready_queue.add(job):
                self.pools[spec.pool].handle_new_head(job, now)
            return
        # The enqueuer may have seen the queue open just before the drain aborted all jobs.
        is_after_shutdown = self.admission.finished and spec.kind == TASK
        if is_after_shutdown and job.sequence_number not in self.admission.outbound:
            self.drop_job(job, "the queue shut down", now)

    def _dequeue_job(self, job: JobRecord) -> None:
        """Remove a waiting job from the structure in which `schedule_job()` put it."""
        if job.state is not QUEUED:
            self.blocked_jobs.remove(job)
        elif not job.is_being_forwarded:
            self.get_pool(job).ready_queue.remove(job)

    def _requeue_job(self, job: JobRecord, now: float, due_at: float | None = None) -> None:
        """Schedule `job` behind the jobs that are due by `due_at`, or by its own due time."""
        job.queue_sequence = next(self.admission.sequence_numbers)
        job.ready_at = max(job.ready_at if due_at is None else due_at, now)
        self.schedule_job(job, now)

    def release_hold(self, job: JobRecord, hold: object, now: float) -> None:
        """Remove `hold`, such as a committed transaction, from `pending_commits`. Idempotent."""
        if hold in job.pending_commits and not job.is_terminal and job.state is not None:
            self._dequeue_job(job)
            job.pending_commits = remove_item(job.pending_commits, hold)
            self._requeue_job(job, now)
            if job.blocked_duplicates and not job.pending_commits:
                self._names.requeue_duplicates(job, now)

    def reschedule_earlier(self, job: JobRecord, due_at: float, now: float) -> None:
        """Move a delayed retry forward to `due_at`."""
        job.attempt = None
        # A queue without a timer leaves a job delayed after its due time.
        is_delayed = job.ready_at > now or job in self.blocked_jobs.delayed
        if is_delayed and job.sequence_number not in self.admission.outbound:
            self._dequeue_job(job)
            self._requeue_job(job, now, due_at)

    def can_release_to_store(self, job: JobRecord) -> bool:
        if job.persistence is None or not job.persistence.has_row or job.pending_commits:
            return False
        # A running attempt may use the whole shutdown timeout, so keep any job that it waits for.
        return self.admission.finished or not self.tasks.is_awaited(job)

    def _should_release_to_store(self, job: JobRecord, now: float) -> bool:
        """Exclude a newly enqueued ready job, because its enqueuer may be about to wait for it."""
        is_waiting_or_retrying = self.admission.finished or job.attempts > 0 or job.ready_at > now
        return self.can_release_to_store(job) and (
            job.locked or (is_waiting_or_retrying and not job.spec.forwarding_target)
        )

    # Attempts

    def touch_attempt(
        self, attempt: Attempt, timeout: float | None, progress: Progress | None, now: float
    ) -> None:
        if attempt in self.get_pool(attempt.job).running:
            if timeout is not None:
                attempt.touched_timeout = min(timeout, self.limits.max_timeout)
            attempt.job.progress = progress or attempt.job.progress
            self.move_deadline(attempt, now + attempt.timeout - attempt.deadline, now)

    def move_deadline(self, attempt: Attempt, seconds: float, now: float) -> None:
        attempt.deadline += seconds
        self.effects.wake_timer(attempt.deadline)

    def _apply_outcome(
        self, attempt: Attempt, outcome: Outcome, preset_state: PresetState, now: float
    ) -> None:
        """Apply `outcome` after the attempt's function has returned and its slot is free."""
        job = attempt.job
        if attempt.interruption is not None:
            self._apply_late_outcome(attempt, outcome, now)
        elif type(outcome) is Success:
            if outcome.has_listeners or job.observers or job.name or job.spec.has_callbacks:
                self._complete_job(attempt, outcome, now)
            else:  # There is nothing to notify or release, and no other thread has new work.
                job.result_value, job.state = outcome.value, SUCCEEDED
                return self._finalize_job(job, COMPLETED, preset_state, None, attempt, now)
        elif isinstance(outcome, StartDenied):
            self._handle_denied_start(job, preset_state, outcome.retry_after, now)
        elif isinstance(outcome, Snooze):
            self._snooze_job(attempt, outcome.delay, now)
        elif isinstance(outcome, Failure):
            job.attempt, job.denied_start_count = None, 0
            self._handle_failure(attempt, outcome, now)
        self.effects.needs_wakeup = True

    def _complete_job(self, attempt: Attempt, success: Success, now: float) -> None:
        self.finish_job(
            attempt.job, COMPLETED, success.value, now, attempt, has_listeners=success.has_listeners
        )

    def _apply_late_outcome(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        """Handle the return of an attempt that had timed out or been cancelled."""
        job = attempt.job
        is_superseded = job.attempts > attempt.number or job.is_being_forwarded
        if job.is_terminal or is_superseded:
            return
        # An interrupted function may return after only cleaning up, which is not a result.
        result = None if attempt.was_interrupted else outcome
        if isinstance(result, Success):
            self._dequeue_job(job)
            self._complete_job(attempt, result, now)
        elif isinstance(result, Failure) and isinstance(result.error, Fail):
            self._dequeue_job(job)
            self._handle_failure(attempt, result, now)
        elif job.attempt is attempt:  # The retry was waiting for this attempt to return.
            self.reschedule_earlier(job, attempt.retry_at, now)

    def _handle_denied_start(
        self, job: JobRecord, preset_state: PresetState, retry_after: float | None, now: float
    ) -> None:
        job.attempt, job.attempts = None, job.attempts - 1
        self.admission.mark_local(job)
        self.event_emitter.emit_job_event(events.START_DENIED, job, now, has_listeners=False)
        if retry_after is None:
            job.denied_start_count += 1
            self._requeue_job(job, now, now + _DENIED_START_DELAY)
        elif job.spec.kind == EXTERNAL:
            self._requeue_job(job, now, now + retry_after)
        else:
            self.preset_states.throttle(preset_state, now + retry_after, now)
            self.schedule_job(job, now)  # The job keeps its queue position.

    def _snooze_job(self, attempt: Attempt, delay: float, now: float) -> None:
        job = attempt.job
        job.attempt = job.progress = None
        job.denied_start_count = 0
        job.deferrals += 1
        details = {"delay": round(delay, 3)}
        self.event_emitter.emit_job_event(events.DEFERRED, job, now, attempt, details=details)
        if job.spec.kind == EXTERNAL:  # The engine that stores the job also delays it.
            self.admission.mark_for_forwarding(job)
        else:
            self.admission.mark_local(job)
        self._requeue_job(job, now, now + delay)

    def _handle_failure(self, attempt: Attempt, failure: Failure, now: float) -> None:
        job, delay = attempt.job, failure.retry_after
        self.set_error(job, failure.error)
        if delay is None:
            event = events.EXHAUSTED if failure.is_exhausted else events.FAILED
            return self.finish_job(job, event, job.error, now, attempt)
        if self.admission.finished and not (
            job.spec.forwarding_target or self.can_release_to_store(job)
        ):
            return self.finish_job(job, events.RETRY_FAILED, job.error, now, attempt)
        details = {"delay": round(delay, 3)}
        self.event_emitter.emit_job_event(events.RETRYING, job, now, attempt, job.error, details)
        self.retried += 1
        self.admission.mark_local(job)
        job.priority, job.progress = int(Priority.RETRY), None
        attempt.retry_at = now + delay
        if job.attempt is not None:
            # The timed-out attempt is still running, and the retry should not overlap it.
            delay = max(delay, job.spec.timeout)
        self._requeue_job(job, now, now + delay)

    def _abandon_attempt(self, attempt: Attempt, reason: str, now: float) -> None:
        job, pool = attempt.job, self.get_pool(attempt.job)
        pool.abandon_attempt(attempt, reason, now)
        if pool.kind == CALLBACK:
            self.event_emitter.emit_stuck_thread_event(CALLBACK, len(pool.stuck), now)
        elif pool.kind != ASYNC and len(pool.stuck) == self.limits.max_stuck + 1:
            cause = "more threads are stuck than ORDOQ_MAX_STUCK replaces, so the pool shrinks"
            details = {"reason": cause, "stuck": len(pool.stuck)}
            if not self.admission.finished:
                self.event_emitter.emit_job_event(events.DEGRADED, job, now, details=details)

    # Ending a job

    def stop_job(self, job: JobRecord, reason: str, now: float) -> Attempt | None:
        """Dequeue a waiting job, or abandon and return the attempt of a running job."""
        if job.state is not RUNNING:
            self._dequeue_job(job)
            return None
        assert job.attempt is not None
        self._abandon_attempt(job.attempt, reason, now)
        return job.attempt

    def cancel(self, job: JobRecord, reason: str, now: float) -> bool:
        if job.state is None or job.is_terminal or job.is_being_forwarded:
            return False
        attempt = self.stop_job(job, reason, now)
        self.finish_job(job, events.CANCELLED, reason, now, attempt, details={"reason": reason})
        return True

    def _cancel_superseded_job(self, job: JobRecord, now: float) -> None:
        reason = "it was replaced by another job with the same name"
        self.finish_job(job, events.CANCELLED, reason, now, details={"reason": reason})

    def roll_back_job(self, job: JobRecord, hold: object, now: float) -> None:
        if hold in job.pending_commits:
            self.cancel(job, "its transaction was rolled back", now)

    def drop_job(self, job: JobRecord, reason: str, now: float) -> None:
        """End a job that cannot finish before shutdown."""
        was_awaiting_retry = job.error is not None and not job.is_being_forwarded
        attempt = self.stop_job(job, reason, now)
        if attempt is None and was_awaiting_retry:
            self.finish_job(job, events.RETRY_FAILED, job.error, now, details={"reason": reason})
        else:
            self.set_error(job, None)
            details = {"reason": reason, "started": attempt is not None, "state": str(job.state)}
            self.finish_job(job, events.DROPPED, reason, now, attempt, details=details)

    def release_to_store(self, job: JobRecord, reason: str, now: float) -> None:
        if job.state is not None and not job.is_terminal:
            self.stop_job(job, reason, now)
            self.finish_as_released(job, now)

    def finish_as_released(self, job: JobRecord, now: float) -> None:
        self.finish_job(job, events.HANDED_OFF, STORE, now, details={"backend": STORE})

    def withdraw_job(self, job: JobRecord, now: float) -> None:
        """Discard a job whose `enqueue()` raised, unless the job was already scheduled."""
        if job.state is None:
            job.result_value, job.state = "its enqueue() raised", JobState.CANCELLED
            self._has_unreleased_references = True
            if hasattr(job, "sequence_number"):
                self._release_admission(job, now)
            self._detach_job(job)
            self._clear_references(job)

    def set_error(self, job: JobRecord, error: BaseException | None) -> None:
        self.effects.defer_release(job.error)
        job.error = error

    def finish_job(
        self,
        job: JobRecord,
        event: str,
        value: object,
        now: float,
        attempt: Attempt | None = None,
        *,
        details: Mapping[str, object] = NO_DETAILS,
        has_listeners: bool = True,
    ) -> None:
        """End `job` with the terminal `event`. It must already have left its queue and its slot."""
        self._release_admission(job, now)
        self._has_unreleased_references |= attempt is None
        job.result_value, job.state = value, events.TERMINAL_EVENTS[event]
        if job.spec.has_callbacks:
            self._enqueue_callback(job, event, now)
        error = job.error if event in events.FAILURE_EVENTS else None
        if has_listeners or job.observers:
            self.event_emitter.emit_job_event(
                event, job, now, attempt, error, details, has_listeners=has_listeners
            )
        preset_state = self.get_pool(job).get_preset_state(job.spec.preset)
        error_name = None if error is None else type(error).__name__
        self._detach_job(job)
        self._finalize_job(job, event, preset_state, error_name, attempt, now)

    def _release_admission(self, job: JobRecord, now: float) -> None:
        self.admission.release_capacity(job)
        if job.blocked_duplicates:
            self._names.requeue_duplicates(job, now)

    def _finalize_job(
        self,
        job: JobRecord,
        event: str,
        preset_state: PresetState,
        error_name: str | None,
        attempt: Attempt | None,
        now: float,
    ) -> None:
        """Record the job's terminal state. Every scheduled job leaves the queue through here."""
        preset_state.terminal_counts[event] += 1
        self.history.append(
            (
                job.sequence_number,
                job.state,
                job.attempts,
                job.progress,
                error_name,
                None if attempt is None else attempt.wait_seconds,
                None if attempt is None else now - attempt.started_at,
            )
        )
        self._clear_references(job)

    def _detach_job(self, job: JobRecord) -> None:
        job.pending_commits = job.observers = ()
        job.persistence = None  # This references the job, and is one of its observers.

    def _clear_references(self, job: JobRecord) -> None:
        effects = self.effects
        effects.deferred_references = effects.deferred_references, job, job.args, job.kwargs
        # The attempt references the job, so clearing it breaks a reference cycle.
        job.args, job.kwargs, job.attempt = (), NO_KWARGS, None
        if job.context is not NO_CONTEXT or job.propagated or job.originals:
            effects.defer_release((job.context, job.propagated, job.originals))
            job.context, job.propagated, job.originals = NO_CONTEXT, None, None
        if job.error is not None:
            self.set_error(job, None)

    def delegate_reference_release(self, now: float) -> None:
        """Pass `deferred_references` to the report thread, so finalizers cannot block the timer."""
        if self._has_unreleased_references:
            self.event_emitter.reports.add(list.clear, [self.effects.deferred_references], now)
            self.effects.deferred_references, self._has_unreleased_references = None, False

    # Callbacks

    def _enqueue_callback(self, job: JobRecord, event: str, now: float) -> None:
        job.callback = callback = build_callback_job(job, event, self.limits.timeout, now)
        if callback is not None:
            number = next(self.admission.sequence_numbers)
            callback.sequence_number = callback.queue_sequence = number
            self.schedule_job(callback, now)

    def _apply_callback_outcome(
        self, attempt: Attempt, outcome: Outcome, preset_state: PresetState, now: float
    ) -> None:
        self.effects.needs_wakeup = True
        if not attempt.job.is_terminal:  # A callback that timed out is already terminal.
            error = outcome.error if isinstance(outcome, Failure) else None
            self.finish_callback(attempt.job, error, now)

    def finish_callback(self, callback: JobRecord, error: BaseException | None, now: float) -> None:
        callback.state = SUCCEEDED if error is None else JobState.FAILED
        if error is not None:
            self.event_emitter.emit_job_event(events.CALLBACK_FAILED, callback, now, error=error)
        elif callback.observers:
            self.event_emitter.emit_job_event(COMPLETED, callback, now, has_listeners=False)
        self._detach_job(callback)
        self._clear_references(callback)

    # Timers

    def advance_time(self, now: float, *, emits_promotion_events: bool = True) -> None:
        """Process the timeouts, delayed jobs, rate limits and promotions that are due at `now`."""
        self.expire_attempts(now)
        for call_queue in self.call_queues:
            self.event_emitter.expire_calls(call_queue, now)
        while job := self.blocked_jobs.pop_due_job(now):
            job.attempt = None
            self.schedule_job(job, now)
        self.preset_states.unthrottle_due_presets(now)
        self._promote_jobs(now, emits_promotion_events)
        due_at = min(
            self.get_next_due_time(),
            self._get_next_promotion_time(),
            *[attempt.deadline for pool in self.pools.values() for attempt in pool.running],
            *[call.deadline for call_queue in self.call_queues for call in call_queue.running],
        )
        self.effects.reset_timer(due_at, now)
        self._update_dispatch_hold(now)

    def get_next_due_time(self) -> float:
        delayed, throttled = self.blocked_jobs.delayed.peek(), self.preset_states.throttled.peek()
        return min(delayed[0][0] if delayed else math.inf, throttled[0] if throttled else math.inf)

    def expire_attempts(self, now: float) -> None:
        running = [attempt for pool in self.pools.values() for attempt in pool.running]
        overdue = [attempt for attempt in running if attempt.deadline <= now]
        overdue.sort(key=lambda attempt: (attempt.deadline, attempt.job.sequence_number))
        for attempt in overdue:
            job = attempt.job
            subject = "callback" if job.spec.is_callback else "task"
            message = f"{subject} timeout after {attempt.timeout:g}s{job.spec.timeout_advice}"
            error = JobTimedOut(message)
            # Capture the stack before the interruption starts to unwind it.
            error.stack = self._capture_stack(attempt)
            self._abandon_attempt(attempt, message, now)
            if job.spec.is_callback:
                self.finish_callback(job, error, now)
            else:
                self.event_emitter.emit_job_event(events.TIMEOUT_TRIGGERED, job, now)
                self._handle_failure(attempt, classify_timeout(attempt, error), now)

    def _get_next_promotion_time(self) -> float:
        return min(pool.ready_queue.get_next_promotion_time() for pool in self.task_pools)

    def _promote_jobs(self, now: float, emits_events: bool) -> None:
        for pool in self.task_pools:
            for job, previous_priority in list(pool.ready_queue.promote_jobs(now)):
                if emits_events:
                    details = {
                        "from": get_priority_name(previous_priority),
                        "to": get_priority_name(job.priority),
                    }
                    self.event_emitter.emit_job_event(events.PROMOTED, job, now, details=details)

    # Control

    def _update_dispatch_hold(self, now: float) -> None:
        is_held = self.is_stopped
        if now < (hold_deadline := self.event_emitter.get_dispatch_hold_deadline()):
            is_held = True
            self.effects.wake_timer(hold_deadline)
        for pool in self.task_pools:
            pool.set_held(is_held)

    def set_dispatching(self, dispatching: bool, now: float) -> None:
        self.dispatching = dispatching
        self._update_dispatch_hold(now)

    def set_lock(self, job: JobRecord, locked: bool, now: float) -> None:
        if job.state is RUNNING or job.is_being_forwarded:
            raise InvalidJob(
                f"The job named {job.name!r} has already started, and only a waiting job can be "
                "locked or unlocked. Use cancel() to stop it."
            )
        self._dequeue_job(job)
        job.locked = locked
        self.event_emitter.emit_job_event(events.LOCK_CHANGED, job, now, has_listeners=False)
        # `ready_at` and `queue_sequence` are unchanged, so the job keeps its queue position.
        self.schedule_job(job, now)
        self._promote_jobs(now, emits_events=True)
        self.effects.wake_timer(self._get_next_promotion_time())

    def set_paused(self, preset: str | None, paused: bool, now: float) -> None:
        if preset is not None:
            return self.preset_states.get(preset).set_paused(paused)
        self.paused = paused
        self._update_dispatch_hold(now)
        if not paused:
            for preset_state in self.preset_states:
                preset_state.set_paused(False)

    def set_gate(self, source: str, reason: str | None, now: float) -> None:
        was_closed = bool(self.admission.gate)
        self.admission.set_gate(source, reason)
        self._update_dispatch_hold(now)
        if reason is not None and not was_closed:
            self.event_emitter.emit_queue_event("gate.closed", {"reason": reason}, now)
        elif was_closed and not self.admission.gate:
            self.event_emitter.emit_queue_event("gate.opened", NO_DETAILS, now)
