"""The store's tables. Their rows are a stored format: see docs/store.md before changing one."""

import json
from typing import Any, ClassVar

from django.db import models


class StoredJob(models.Model):
    """A persisted job. Times are epoch seconds, independent of `USE_TZ` and `TIME_ZONE`."""

    id = models.CharField(primary_key=True, max_length=64)
    version = models.PositiveSmallIntegerField()  # The format version of `payload`.
    task = models.CharField(max_length=255)
    preset = models.CharField(max_length=255)
    dedicated = models.BooleanField(default=False)
    payload = models.TextField()  # JSON. Empty once the job cannot run again.

    state = models.CharField(max_length=10)
    owner = models.CharField(max_length=32, default="")  # A `Lease.owner`, or empty.
    priority = models.SmallIntegerField()
    # The value of `priority` before a retry changed it.
    original_priority = models.SmallIntegerField(null=True)
    locked = models.BooleanField(default=False)
    attempts = models.IntegerField(default=0)
    deferrals = models.IntegerField(default=0)  # The attempts that ended in `Retry`.
    retries = models.IntegerField(default=0)
    has_on_failure = models.BooleanField(default=False)

    name = models.CharField(max_length=200, null=True)  # Truncated, for display only.
    name_hash = models.CharField(max_length=64, null=True, db_index=True)
    # This is set only while the job is active.
    unique_name_hash = models.CharField(max_length=64, null=True, unique=True)
    # The enqueue time of a job that replaces others with the same name. Such a job sets
    # `unique_name_hash` only while it runs.
    replaces_at = models.FloatField(null=True)

    saved_at = models.FloatField()
    due_at = models.FloatField()
    # The time from which a process other than the enqueuer may claim the job.
    available_at = models.FloatField()
    started_at = models.FloatField(null=True)  # The start of the last attempt.
    ended_at = models.FloatField(null=True)

    errors = models.TextField(default="[]")  # JSON: one object per failed attempt.
    # Why the last process that claimed this waiting job could not load it.
    load_error = models.CharField(max_length=255, null=True)
    result = models.TextField(null=True)  # JSON, for a `django.tasks` task.
    # JSON: the other fields of the `TaskResult`.
    task_metadata = models.TextField(null=True)

    class Meta:
        db_table = "ordoq_job"
        verbose_name = "job"
        default_permissions = ("view", "change", "delete")
        indexes: ClassVar = [
            models.Index(
                fields=["owner", "state", "dedicated", "available_at"], name="ordoq_by_age"
            ),
            models.Index(
                fields=["owner", "state", "dedicated", "priority", "available_at"],
                name="ordoq_by_priority",
            ),
            # This index serves pruning, and the operator's job lists and their filters.
            models.Index(
                fields=["state", "ended_at", "due_at", "task", "preset"], name="ordoq_by_end"
            ),
        ]

    def __str__(self) -> str:
        return f"{self.task} {self.id}"

    def load_errors(self) -> list[dict[str, Any]]:
        try:
            return [error for error in json.loads(self.errors) if isinstance(error, dict)]
        except ValueError, TypeError, RecursionError:
            return []


class Lease(models.Model):
    """The lease of a process that owns jobs. Changing those jobs also updates or locks this row."""

    owner = models.CharField(primary_key=True, max_length=32)
    host = models.CharField(max_length=64, default="")
    expires_at = models.FloatField()  # On the database's clock.
    # Another process has changed one of the owner's jobs.
    has_news = models.BooleanField(default=False)
    # The owner may not know that rows saved at or after this time were committed, so it may have
    # run their jobs without updating them.
    unconfirmed_from = models.FloatField(null=True)

    class Meta:
        db_table = "ordoq_lease"
        default_permissions = ()


class Schedule(models.Model):
    task = models.CharField(primary_key=True, max_length=255)
    timetable = models.CharField(max_length=255)
    cursor = models.FloatField()  # Occurrences up to this time have been handled.
    last_job_id = models.CharField(max_length=64, default="")
    last_fired_at = models.FloatField(null=True)
    # The time zone of a cron expression.
    timezone = models.CharField(max_length=255, null=True)
    removed = models.BooleanField(db_default=False)  # A server has started without this schedule.
    # Until this time on the database's clock, the last job's function may still be executing.
    executing_until = models.FloatField(null=True)

    class Meta:
        db_table = "ordoq_schedule"
        default_permissions = ()


class Turn(models.Model):
    """The rate limit state of a preset: the earliest time at which its next job may start."""

    preset_hash = models.CharField(primary_key=True, max_length=64)
    due_at = models.BigIntegerField(default=0)  # In microseconds, on the database's clock.

    class Meta:
        db_table = "ordoq_turn"
        default_permissions = ()


class Controls(models.Model):
    """The single row that stores the deployment-wide pause and gate state."""

    id = models.SmallIntegerField(primary_key=True)
    paused = models.BooleanField(default=False)
    paused_presets = models.TextField(default="[]")  # JSON.
    gate = models.TextField(null=True)  # JSON: the reason that the gate is closed.

    class Meta:
        db_table = "ordoq_controls"
        default_permissions = ()
