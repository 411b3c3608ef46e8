"""Builds the result of a `django.tasks` task from its row in the store."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.tasks import Task, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask

from ..core.errors import InvalidJob
from ..core.records import JobState
from ..serialization.arguments import load_arguments
from ..serialization.class_paths import convert_to_import_path, get_import_path
from ..store.payload import read_envelope
from ..store.persistence_records import ACTIVE_STATES, RUNNING
from .results import TaskRecord
lazy from ..models import StoredJob


def build_task_record(task: Task[..., Any], row: StoredJob) -> TaskRecord:
    envelope = read_envelope(row) if row.payload else None
    args, kwargs = load_arguments(envelope.arguments) if envelope else ((), {})
    # A row written by the previous release has no metadata, so default to the closest columns.
    metadata: dict[str, Any] = {
        "enqueued_at": row.saved_at,
        "started_at": row.started_at,
        "last_attempted_at": row.started_at,
    }
    if envelope and envelope.task_reference:
        metadata |= envelope.task_reference
    # The previous release also does not update the metadata when it runs a job.
    stored_metadata = json.loads(row.task_metadata or "{}")
    metadata |= {name: value for name, value in stored_metadata.items() if value is not None}
    record = TaskRecord(
        _restore_options(task, metadata),
        list(args),
        kwargs,
        _convert_to_datetime(metadata["enqueued_at"]),
        row.id,
    )
    if row.attempts and metadata["started_at"] is not None:
        record.started_at = _convert_to_datetime(metadata["started_at"])
        record.last_attempted_at = _convert_to_datetime(metadata["last_attempted_at"])
    record.is_running, record.worker_ids = row.state == RUNNING, [""] * row.attempts
    record.errors = [
        TaskError(
            exception_class_path=_get_exception_path(error["type"]),
            traceback=error["traceback"] or error["error"],
        )
        for error in row.load_errors()
    ]
    if row.state not in ACTIVE_STATES:
        _restore_outcome(record, row, metadata.get("result_error"))
    return record


def _get_exception_path(stored_path: str) -> str:
    # The previous release stores a bare class name for an unreadable job.
    return convert_to_import_path(stored_path) if "." in stored_path else "builtins.RuntimeError"


def _restore_options(task: Task[..., Any], metadata: dict[str, Any]) -> Task[..., Any]:
    options = {name: metadata.get(name, getattr(task, name)) for name in ("priority", "queue_name")}
    if metadata.get("run_after") is not None:
        options["run_after"] = _convert_to_datetime(metadata["run_after"])
    if any(getattr(task, name) != value for name, value in options.items()):
        with suppress(InvalidTask):  # The task's queue has been removed from the settings.
            return task.using(**options)
    return task


def _restore_outcome(record: TaskRecord, row: StoredJob, result_error: str | None) -> None:
    record.finished_at = _convert_to_datetime(row.ended_at or row.saved_at)
    record.outcome = TaskResultStatus.FAILED
    if result_error is not None:
        message = f"The task ran, but its return value could not be stored: {result_error}."
        record.errors.append(
            TaskError(exception_class_path=get_import_path(InvalidJob), traceback=message)
        )
    elif row.state == JobState.SUCCEEDED:
        record.outcome = TaskResultStatus.SUCCESSFUL
        record.return_value = json.loads(row.result or "null")


def _convert_to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC if settings.USE_TZ else None)
