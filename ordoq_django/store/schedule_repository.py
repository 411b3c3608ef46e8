"""The queries on `ordoq_schedule`. All times are on the database's clock."""

from collections.abc import Collection
from typing import Any

from django.db.models import F, QuerySet

from ..config.triggers import Trigger
from ..execution.definition import TaskDefinition
from ..models import Schedule
from .clock import DatabaseTime
from .persistence_records import ACTIVE_STATES, WAITING, Columns
from .repository import JobRepository


class ScheduleRepository:
    def __init__(self, job_repository: JobRepository) -> None:
        self._job_repository = job_repository
        self._schedules = Schedule.objects.using(job_repository.alias)

    def fetch_all(self) -> dict[str, Schedule]:
        return self._schedules.in_bulk()

    def find_key(self, task: TaskDefinition) -> str:
        """Return the key of the row of `task`.

        A renamed task keeps its old row, so that two releases do not both fire an occurrence.
        """
        aliases = self._schedules.filter(pk__in=task.aliases).order_by("-cursor")
        return (aliases.values_list("pk", flat=True).first() if task.aliases else None) or task.path

    def fetch_or_create(self, path: str, trigger: Trigger) -> tuple[Schedule, float]:
        """Return the row of the task at `path`, and the current time."""
        query: Any = self._schedules.annotate(now=DatabaseTime()).filter(pk=path)
        if (row := query.first()) is None:
            defaults = _get_definition_columns(trigger) | {"cursor": DatabaseTime()}
            self._schedules.get_or_create(pk=path, defaults=defaults)
            row = query.get()
        return row, row.now

    def update_definition(self, path: str, trigger: Trigger, cursor: float | None) -> bool:
        """Store `trigger`, and `cursor` unless it is None. Return False if the row is locked."""
        columns = _get_definition_columns(trigger) | {"removed": False}
        if cursor is not None:
            columns["cursor"] = cursor
        return self._try_update(self._schedules.filter(pk=path), columns)

    def set_cursor(self, path: str, cursor: float) -> bool:
        return self._try_update(self._schedules.filter(pk=path), {"cursor": cursor})

    def correct_due_time(self, job_id: str, now: float, max_delay: float) -> None:
        """Make a job due if an incorrect clock has put it more than `max_delay` in the future.

        A job that raised `Retry` may have asked for any delay, so it is left unchanged.
        """
        jobs = self._job_repository.jobs.filter(
            pk=job_id, state=WAITING, owner="", deferrals=0, due_at__gt=now + max_delay
        )
        jobs.update(due_at=now, available_at=now)

    def mark_others_removed(self, paths: Collection[str]) -> None:
        other_schedules = self._schedules.filter(removed=False).exclude(pk__in=paths)
        self._try_update(other_schedules, {"removed": True})

    def set_executing(self, job_ids: Collection[str], seconds: float | None) -> bool:
        """Block the schedules of `job_ids` for `seconds`, or unblock them if `seconds` is None."""
        until = None if seconds is None else DatabaseTime() + seconds
        schedules = self._schedules.filter(last_job_id__in=job_ids)
        return self._try_update(schedules, {"executing_until": until})

    def _try_update(self, schedules: QuerySet[Schedule], columns: Columns) -> bool:
        """Return False if a locked row was skipped. Waiting for it would block the heartbeat."""
        if not (row_count := schedules.count()):
            return True
        with self._job_repository.atomic():
            paths = list(self._job_repository.lock_rows(schedules).values_list("pk", flat=True))
            return schedules.filter(pk__in=paths).update(**columns) >= row_count

    def insert_job(
        self, path: str, job_row: Columns, now: float, occurrence: float | None
    ) -> bool | None:
        """Insert the job for `occurrence`, or for a manual run if `occurrence` is None.

        Return False if the previous job has not ended, and None if another process has locked the
        schedule's row or has already handled `occurrence`.
        """
        job_repository, schedule = self._job_repository, self._schedules.filter(pk=path)
        # The cursor is not compared for equality, because the database may round returned floats.
        pending = schedule if occurrence is None else schedule.filter(cursor__lt=occurrence)
        # Advance to `now`, not `occurrence`, so that only one missed occurrence runs after
        # downtime.
        cursor = F("cursor") if occurrence is None else now
        with job_repository.atomic():
            row = job_repository.lock_rows(pending).first()
            if row is None or not pending.update(cursor=cursor, removed=False):
                return None
            is_executing = row.executing_until is not None and row.executing_until > now
            if (
                is_executing
                or job_repository.jobs.filter(pk=row.last_job_id, state__in=ACTIVE_STATES).exists()
            ):
                return False
            job_repository.insert_jobs([job_row])
            schedule.update(last_job_id=job_row["id"], last_fired_at=now)
        return True


def _get_definition_columns(trigger: Trigger) -> Columns:
    return {"timetable": str(trigger), "timezone": trigger.zone_name}
