"""Finds the stored jobs that this release cannot load, without claiming them."""

from collections import defaultdict
from itertools import batched
from typing import NamedTuple

from django.db import transaction
from django.db.models import Count

from ..models import StoredJob
from ..serialization.validation import MalformedDataError, NotLoadableError
from .loader import JobLoader, describe_load_error
from .payload import VERSION
from .persistence_records import ACTIVE_STATES

MAX_CHECKED_JOBS = 10_000  # For each task, so that a large backlog does not delay `migrate`.
_BATCH_SIZE = 50  # A payload can have 25 MB.

# Later migrations add these columns, and the check should work before they are applied.
_NEWER_COLUMNS = {"original_priority": None, "task_metadata": None, "load_error": None}


class AuditReport(NamedTuple):
    ids_by_cause: dict[str, list[str]]
    sampled_tasks: list[str]  # These have more than `MAX_CHECKED_JOBS` jobs.


def find_unloadable_jobs(alias: str, loader: JobLoader) -> AuditReport:
    report = AuditReport(defaultdict(list), [])
    jobs = StoredJob.objects.using(alias).filter(state__in=ACTIVE_STATES).defer(*_NEWER_COLUMNS)
    with transaction.atomic(alias, savepoint=True):  # A missing table must not abort a transaction.
        job_counts = list(jobs.values_list("task").annotate(Count("pk")).order_by("task"))
    for task, job_count in job_counts:
        if job_count > MAX_CHECKED_JOBS:
            report.sampled_tasks.append(task)
        ids = list(jobs.filter(task=task).values_list("pk", flat=True)[:MAX_CHECKED_JOBS])
        for batch in batched(ids, _BATCH_SIZE, strict=False):
            for row in jobs.filter(pk__in=batch):
                vars(row).update(_NEWER_COLUMNS)
                if cause := _find_cause(row, loader):
                    report.ids_by_cause[cause].append(row.id)
    return report


def _find_cause(row: StoredJob, loader: JobLoader) -> str | None:
    try:
        if isinstance(row.version, int) and row.version > VERSION:
            raise NotLoadableError("a later release wrote it")
        loader.load_job(row)
    except (NotLoadableError, MalformedDataError) as error:
        return describe_load_error(row, error)
    return None
