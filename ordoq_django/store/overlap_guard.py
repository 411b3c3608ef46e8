"""Blocks a schedule on every host while the function of its last job executes in this process.

The job's row is not sufficient: it is terminal after a timeout or a cancellation, although the
thread may still be running.
"""

import math
from collections.abc import Callable

from ..config.intervals import StoreIntervals
from ..execution import schedule_registry
from .clock import Clock
from .writer import StoreWriter
lazy from .schedule_repository import ScheduleRepository

_CHECK_INTERVAL = 0.5  # A stuck thread does not wake the store thread when it returns.


class OverlapGuard:
    def __init__(self, writer: StoreWriter, intervals: StoreIntervals, clock: Clock) -> None:
        self._writer = writer
        self._intervals = intervals
        self._clock = clock
        self._job_ids: set[str] = set()
        self._renew_at = math.inf

    @property
    def is_blocking(self) -> bool:
        return bool(self._job_ids)

    def get_next_deadline(self) -> float:
        return self._clock.monotonic() + _CHECK_INTERVAL if self._job_ids else math.inf

    def update_execution_leases(
        self, get_repository: Callable[[], ScheduleRepository], *, is_exiting: bool
    ) -> bool:
        """Return True if a query was executed. Call this before writing job rows."""
        if not schedule_registry.schedules_by_source:
            return False
        job_ids = set() if is_exiting else self._find_executing_job_ids()
        returned_ids = self._job_ids - job_ids
        is_cleared = not returned_ids or get_repository().set_executing(returned_ids, None)
        must_renew = bool(job_ids) and (
            not job_ids <= self._job_ids or self._clock.monotonic() >= self._renew_at
        )
        if must_renew:
            is_renewed = get_repository().set_executing(job_ids, self._intervals.lease)
            delay = self._intervals.heartbeat if is_renewed else 0.0
            self._renew_at = self._clock.monotonic() + delay
        self._job_ids = job_ids if is_cleared else job_ids | returned_ids
        return must_renew or bool(returned_ids)

    def _find_executing_job_ids(self) -> set[str]:
        paths = schedule_registry.get_schedules()
        return {
            job.id
            for job in self._writer.scheduler_adapter.list_executing_jobs()
            if job.spec.path in paths
            and (job.id in self._writer.records or job.id in self._job_ids)
        }
