"""The scheduler operations that are available to the store."""

from collections.abc import Callable, Sequence
from functools import partial

from . import events
from .errors import ProcessDied
from .monitor import Monitor
from .ports import EventDispatcher, JobStore
from .records import STORE, JobRecord, JobState, QueueProtocol
from .scheduler import Scheduler
from .status import list_task_buckets


class SchedulerStoreAdapter:
    def __init__(
        self,
        queue: QueueProtocol,
        scheduler: Scheduler,
        monitor: Monitor,
        dispatcher: EventDispatcher,
        store: JobStore,
    ) -> None:
        self._queue = queue
        self._scheduler = scheduler
        self._admission = scheduler.admission
        self._monitor = monitor
        self._dispatcher = dispatcher
        self._store = scheduler.event_emitter.store = store
        scheduler.admission.has_store = True
        monitor.on_arrival = store.notify_new_jobs

    def list_active_jobs(self) -> list[JobRecord]:
        """Return the active jobs, unordered, and notify the store when others may arrive."""

        def collect_jobs(now: float) -> list[JobRecord]:
            self._monitor.on_arrival = self._store.notify_new_jobs
            waiting, outbound = self._admission.waiting.copy(), self._admission.outbound.copy()
            running = [attempt.job for attempt in self._scheduler.list_attempts()]
            return [*running, *waiting.values(), *outbound.values()]

        return self._monitor.apply_change(collect_jobs)

    def list_executing_jobs(self) -> list[JobRecord]:
        """Return the jobs whose function has not returned, including those that timed out."""
        pools = self._scheduler.task_pools
        return self.call_locked(
            lambda: [attempt.job for pool in pools for attempt in (*pool.running, *pool.stuck)]
        )

    def call_locked[T](self, func: Callable[[], T]) -> T:
        """Call `func` under the lock, so that no job changes during the call."""
        return self._monitor.apply_change(lambda now: func())

    def generate_id(self) -> str:
        return self._queue.ids.format_id(next(self._admission.sequence_numbers))

    def find_name_holder(self, name: str) -> JobRecord | None:
        return self._admission.names.get(name)

    def raise_if_gate_closed(self) -> None:
        self._admission.check_gate()

    def resume_jobs(self, jobs: Sequence[JobRecord]) -> None:
        has_listeners = self._dispatcher.is_info_enabled()

        def resume_jobs(now: float) -> None:
            for job in jobs:
                self._resume_job(job, has_listeners, now)

        self._monitor.run_command(resume_jobs)
        self._queue.dispatch()

    def _resume_job(self, job: JobRecord, has_listeners: bool, now: float) -> None:
        scheduler = self._scheduler
        self._admission.readmit_job(job)
        scheduler.event_emitter.emit_job_event(
            events.RESUMED, job, now, has_listeners=has_listeners, is_observed=False
        )
        if job.has_attempts_left:
            scheduler.schedule_job(job, now)
        else:  # The job was released so that a process that can call its `on_failure` claims it.
            scheduler.set_error(job, ProcessDied())
            scheduler.finish_job(job, events.FAILED, job.error, now)

    def disown_job(self, job: JobRecord) -> None:
        self._monitor.run_command(
            self._scheduler.release_to_store, job, "another process has claimed it"
        )

    def apply_stored_cancel(self, job: JobRecord) -> None:
        reason = "it was cancelled or replaced through the store"
        self._monitor.run_command(self._scheduler.cancel, job, reason)

    def apply_stored_lock(self, job: JobRecord, locked: bool) -> None:
        def apply_lock(now: float) -> None:
            if job.state is JobState.RUNNING:
                # The job has requested a start, which the store is about to deny.
                job.locked = locked
            elif job.state is not None and not (job.is_terminal or job.is_being_forwarded):
                self._scheduler.set_lock(job, locked, now)

        self._monitor.run_command(apply_lock)

    def emit_release_event(self, job: JobRecord) -> None:
        """Emit `task.handed_off` for a job that was stored without being admitted locally."""
        emit_event = partial(self._scheduler.event_emitter.emit_job_event, is_observed=False)
        self._monitor.post_command(
            partial(emit_event, details={"backend": STORE}), events.HANDED_OFF, job
        )

    @property
    def accepts_jobs(self) -> bool:
        return not (self._admission.closed or self._scheduler.is_stopped)

    def has_runnable_jobs(self) -> bool:
        """Return True if any job is running, can start, or only waits for a rate limit."""
        scheduler = self._scheduler

        def has_work() -> bool:
            preset_states = [bucket.preset_state for bucket in list_task_buckets(scheduler)]
            is_rate_limited = any(
                preset_state.is_throttled and not preset_state.paused
                for preset_state in preset_states
            )
            pools = scheduler.pools.values()
            has_calls = any(call_queue.backlog for call_queue in scheduler.call_queues)
            has_jobs = any(pool.running or pool.has_ready_work() for pool in pools)
            return is_rate_limited or has_calls or has_jobs

        return self.call_locked(has_work)
