"""`get_result()`: finds a task's result in a process, in the store, or in a forwarding target."""

from collections.abc import Callable
from dataclasses import replace

from django.tasks import Task, TaskResultStatus, task_backends

from ..core.errors import JobNotFound, SourceUnavailable
from ..core.records import STORE, JobState
from ..execution import definition
from ..ipc.peers import Peers
from .backport import make_missing_result_error
from .results import TaskRecord, results
from .rows import build_task_record
lazy from ..models import StoredJob


def find_task_record(
    result_id: str, backend_alias: str, peers: Peers, get_row: Callable[..., StoredJob]
) -> TaskRecord:
    """Return the latest state of the task `result_id`, or raise `TaskResultDoesNotExist`."""

    def load_stored_record(*, unless_owned_by_enqueuer: bool = False) -> TaskRecord | None:
        try:
            row = get_row(result_id, unless_owned_by_enqueuer=unless_owned_by_enqueuer)
        except JobNotFound, SourceUnavailable:
            return None
        task = definition.find_any_task(row.task)
        if not isinstance(task, Task) or row.state == JobState.HANDED_OFF:
            return None
        return build_task_record(task.using(backend=backend_alias), row)

    record = results.get().records.get(result_id)
    # The job may have been rolled back.
    if record is not None and record.finished_at is None:
        peers.queue.flush_commands()
        peers.queue.run_deferred_jobs()
    try:
        record = record or TaskRecord.load(peers.send_to_issuer("result", result_id))
    except (JobNotFound, SourceUnavailable) as error:
        if record := load_stored_record():
            return record
        missing_error = make_missing_result_error(result_id)
        missing_error.add_note(str(error))
        raise missing_error from None
    if record.moved_to and record.moved_to[1] == STORE:
        return load_stored_record() or record
    if record.moved_to:
        return _fetch_forwarded_record(record, *record.moved_to)
    # The job may have been retried since it failed.
    if record.status == TaskResultStatus.FAILED:
        stored = load_stored_record(unless_owned_by_enqueuer=True)
        return stored if stored and stored.status != record.status else record
    return record


def _fetch_forwarded_record(record: TaskRecord, alias: str, result_id: str) -> TaskRecord:
    """Return `record`, updated with the result `result_id` from the backend `alias`."""
    if not task_backends[alias].supports_get_result:
        raise make_missing_result_error(record.id)
    target_result = task_backends[alias].get_result(result_id)
    is_successful = target_result.status == TaskResultStatus.SUCCESSFUL
    return replace(
        record,
        outcome=target_result.status,
        started_at=record.started_at or target_result.started_at,
        last_attempted_at=target_result.last_attempted_at,
        finished_at=target_result.finished_at,
        errors=[*record.errors, *target_result.errors],
        worker_ids=[*record.worker_ids, *target_result.worker_ids],
        return_value=target_result.return_value if is_successful else None,
    )
