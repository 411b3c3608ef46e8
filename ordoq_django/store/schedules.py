"""Fires schedules. At each occurrence, the first server to advance the cursor inserts the job.

Occurrences are computed on the database's clock, so a host with an incorrect clock cannot move a
cursor.
"""

import math
from collections.abc import Callable

from django.db import DataError, Error

from ..config.triggers import Trigger
from ..core.queue import Queue
from ..core.retries import MAX_BACKOFF
from ..execution import discovery, schedule_registry
from ..execution.definition import TaskDefinition
from ..execution.schedule_registry import find_schedule_error, get_schedules
from ..telemetry.tracebacks import describe_error
from . import payload
from .clock import Clock
from .persistence_records import Columns
from .writer import build_job_row
lazy from ..models import Schedule
lazy from .schedule_repository import ScheduleRepository

_CONTENTION_RETRY_DELAY = 0.5  # This applies if another process locked the row.
_ERROR_RETRY_DELAY = 5.0
# A cursor more than this many seconds in the future was written with an incorrect clock.
_MAX_CURSOR_LEAD = 60.0
_MAX_CLOCK_DRIFT = 1.0
# During a deploy, a restarting server of the previous release marks a new schedule as removed.
# An occurrence missed by less than `_DEPLOY_GRACE_PERIOD` seconds therefore runs despite the mark.
_DEPLOY_GRACE_PERIOD = 600.0


def build_occurrence_row(task: TaskDefinition, job_id: str, due_at: float) -> Columns:
    """Return the row of an ordinary stored job, which any process can claim."""
    job = task.create_occurrence_job()
    job.cached_id = job_id
    row = build_job_row(job, payload.serialize_or_raise(job), due_at)
    return row | {"due_at": due_at, "available_at": due_at}


def has_trigger_changed(row: Schedule, trigger: Trigger) -> bool:
    """Compare `row` with `trigger`, ignoring the null `timezone` of the previous release's rows."""
    return row.timetable != str(trigger) or row.timezone not in (None, trigger.zone_name)


class ScheduleRunner:
    def __init__(self, queue: Queue, generate_id: Callable[[], str], clock: Clock) -> None:
        self._queue = queue
        self._generate_id = generate_id
        self._clock = clock
        self._clock_offset = clock.time() - clock.monotonic()
        # The monotonic time of the next check, by task path.
        self._deadlines: dict[str, float] = {}
        self._registry_revision: object = None  # The revision that `_deadlines` was built from.
        self._startup_paths: frozenset[str] | None = None
        self._synchronized_paths: set[str] = set()
        self._logged_errors: dict[str, str] = {}

    def get_next_deadline(self) -> float:
        return min(self._deadlines.values(), default=math.inf)

    def is_any_due(self) -> bool:
        offset = self._clock.time() - self._clock.monotonic()
        if abs(offset - self._clock_offset) > _MAX_CLOCK_DRIFT:
            # The wall clock was set or the host was suspended, so the deadlines are wrong.
            self._clock_offset = offset
            self._deadlines.clear()
            self._registry_revision = None
        return (
            self._registry_revision is not schedule_registry.revision
            or self.get_next_deadline() <= self._clock.monotonic()
        )

    def fire_due_schedules(self, repository: ScheduleRepository) -> bool:
        """Return True if a job was inserted."""
        revision = schedule_registry.revision
        schedules, has_fired = get_schedules(), False
        if self._startup_paths is None:
            if not discovery.has_import_errors:
                aliases = [alias for task in schedules.values() for alias in task.aliases]
                repository.mark_others_removed([*schedules, *aliases])
            self._startup_paths = frozenset(schedules)
        self._deadlines = {path: self._deadlines.get(path, -math.inf) for path in schedules}
        self._registry_revision = revision
        for path, task in schedules.items():
            if self._deadlines[path] <= self._clock.monotonic():
                try:
                    has_fired |= self._fire_if_due(repository, task)
                except Exception as error:
                    if isinstance(error, Error) and not isinstance(error, DataError):
                        raise  # A database outage affects every schedule.
                    self._set_delay(path, _ERROR_RETRY_DELAY)
                    self._log_error_once(path, find_schedule_error(task) or describe_error(error))
        return has_fired

    def _fire_if_due(self, repository: ScheduleRepository, task: TaskDefinition) -> bool:
        path, trigger = task.path, task.trigger
        assert trigger is not None
        row, now = repository.fetch_or_create(repository.find_key(task), trigger)
        if path not in self._synchronized_paths:
            if not self._synchronize_row(repository, row, trigger, now):
                self._set_delay(path, _CONTENTION_RETRY_DELAY)
                return False
            self._synchronized_paths.add(path)
            if message := find_schedule_error(task):
                self._log_error_once(path, message)
        if row.cursor > now + _MAX_CURSOR_LEAD:
            repository.set_cursor(row.task, now)
            self._set_delay(path, _CONTENTION_RETRY_DELAY)
            return False
        occurrence = trigger.get_next_occurrence(row.cursor)
        if occurrence > now:
            self._set_delay(path, occurrence - now)
            return False
        read_at = self._clock.monotonic()
        # Claims use the host's clock. Cap `due_at` so that a slow clock does not delay the job.
        due_at = min(occurrence, self._clock.time() + _MAX_CLOCK_DRIFT)
        job_row = build_occurrence_row(task, self._generate_id(), due_at) | {"saved_at": now}
        is_inserted = repository.insert_job(row.task, job_row, now, occurrence)
        if is_inserted is False:  # The previous job blocks the schedule until it has run.
            # A retry waits for its backoff, or for one timeout if the attempt is stuck.
            max_delay = max(MAX_BACKOFF, task.create_occurrence_job().spec.timeout)
            repository.correct_due_time(row.last_job_id, now, max_delay + _MAX_CURSOR_LEAD)
        delay = (
            _CONTENTION_RETRY_DELAY
            if is_inserted is None
            else trigger.get_next_occurrence(now) - now
        )
        self._deadlines[path] = read_at + delay
        return bool(is_inserted)

    def _synchronize_row(
        self, repository: ScheduleRepository, row: Schedule, trigger: Trigger, now: float
    ) -> bool:
        """Write `trigger` to `row`. Return False if the row is locked.

        This runs once per process, so that two releases do not repeatedly overwrite each other.
        """
        # A schedule that is imported after startup is marked as removed at every startup, so only a
        # schedule in `_startup_paths` counts as restored.
        is_restored = (
            row.removed
            and row.task in (self._startup_paths or ())
            and trigger.get_next_occurrence(row.cursor) < now - _DEPLOY_GRACE_PERIOD
        )
        is_changed = has_trigger_changed(row, trigger)
        if is_restored or is_changed:  # Earlier occurrences do not count as missed.
            row.cursor = now
            return repository.update_definition(row.task, trigger, now)
        if row.removed or row.timezone != trigger.zone_name:
            return repository.update_definition(row.task, trigger, None)
        return True

    def _set_delay(self, path: str, seconds: float) -> None:
        self._deadlines[path] = self._clock.monotonic() + seconds

    def _log_error_once(self, path: str, message: str) -> None:
        if self._logged_errors.get(path) != message:
            self._logged_errors[path] = message
            self._queue.emit_queue_event("schedule.failed", task=path, error=message)
