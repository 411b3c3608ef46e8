"""The results of the `django.tasks` tasks of this process, bounded in count and size."""

from collections import deque
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from django.tasks import Task, TaskResult, TaskResultStatus, task_backends
from django.tasks.base import TaskError
from django.utils.json import normalize_json
from django.utils.module_loading import import_string

from .._internals.django import set_return_value
from ..core.errors import JobNotFound
from ..core.forks import PerProcess
from ..ipc.messages import Message

MAX_COUNT = 1000
MAX_BYTES = 32 * 1024 * 1024
MAX_RESULT_BYTES = 4 * 1024 * 1024

_TIME_FIELDS = ("enqueued_at", "started_at", "last_attempted_at", "finished_at")
_READY, _RUNNING = TaskResultStatus.READY, TaskResultStatus.RUNNING
_SCALARS = frozenset((int, str, float, bool, type(None)))


def copy_json(value: Any) -> Any:
    """Return `normalize_json(value)` for a list or dict, using a shallow copy if it is flat."""
    items = value.values() if type(value) is dict else value
    return value.copy() if _SCALARS.issuperset(map(type, items)) else normalize_json(value)


def estimate_size(value: object) -> int:
    try:
        return len(ascii(value))
    except ValueError:  # An integer exceeds Python's limit for string conversion.
        return MAX_RESULT_BYTES + 1


@dataclass(slots=True)
class TaskRecord:
    """The current, mutable state of a task. Each `TaskResult` is a snapshot of it."""

    task: Task[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    enqueued_at: datetime
    id: str = ""
    is_running: bool = False
    # This is separate from `is_running`, so that a late attempt cannot overwrite a final status.
    outcome: TaskResultStatus | None = None
    started_at: datetime | None = None
    last_attempted_at: datetime | None = None
    finished_at: datetime | None = None
    errors: list[TaskError] = field(default_factory=list)
    worker_ids: list[str] = field(default_factory=list)
    return_value: Any = None
    is_evicted: bool = False
    json_size: int = 0  # The size of the arguments and the return value.
    # After forwarding, this is the target's alias and the result id in that backend.
    moved_to: tuple[str, str] | None = None

    @property
    def status(self) -> TaskResultStatus:
        return self.outcome or (_RUNNING if self.is_running else _READY)

    def get_current_time(self) -> datetime:
        # This equals `timezone.now()`, but avoids reading the settings.
        return datetime.now(self.enqueued_at.tzinfo)

    def build_result(self) -> TaskResult[..., Any]:
        result: TaskResult[..., Any] = TaskResult(
            task=self.task,
            id=self.id,
            # `status` is read first and written last, so no other field is older than it.
            status=self.status,
            enqueued_at=self.enqueued_at,
            started_at=self.started_at,
            finished_at=self.finished_at,
            last_attempted_at=self.last_attempted_at,
            args=self.args,
            kwargs=self.kwargs,
            backend=self.task.backend,
            errors=self.errors.copy(),
            worker_ids=self.worker_ids.copy(),
        )
        if self.return_value is not None:
            set_return_value(result, normalize_json(self.return_value))
        return result

    def get_size(self) -> int:
        traceback_size = sum([len(error.traceback) for error in self.errors]) if self.errors else 0
        return self.json_size + traceback_size

    def dump(self) -> Message:
        task = self.task
        return {
            "status": self.status,
            "task": task.module_path,
            "options": {
                "priority": task.priority,
                "backend": task.backend,
                "queue_name": task.queue_name,
                "takes_context": task.takes_context,
            },
            "run_after": _format_datetime(task.run_after),
            "times": {name: _format_datetime(getattr(self, name)) for name in _TIME_FIELDS},
            "errors": [asdict(error) for error in self.errors],
            "plain": {
                name: getattr(self, name)
                for name in ("id", "args", "kwargs", "worker_ids", "return_value", "moved_to")
            },
        }

    @classmethod
    def load(cls, data: Message) -> TaskRecord:
        imported = import_string(data["task"])
        task = task_backends[data["options"]["backend"]].task_class(
            func=getattr(imported, "func", imported),
            run_after=_parse_datetime(data["run_after"]),
            **data["options"],
        )
        return cls(
            task=task,
            outcome=TaskResultStatus(data["status"]),
            errors=[TaskError(**error) for error in data["errors"]],
            **{name: _parse_datetime(text) for name, text in data["times"].items()},  # type: ignore[arg-type]
            **data["plain"],
        )


def _format_datetime(value: datetime | None) -> str | None:
    return value.isoformat() if value else None


def _parse_datetime(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


class ResultCache:
    def __init__(self) -> None:
        # The queue's capacity bounds the number of active records.
        self.records: dict[str, TaskRecord] = {}
        # Each item is a record and its size, oldest first.
        self._finished: deque[tuple[TaskRecord, int]] = deque()
        self._total_bytes = 0

    def get_record(self, result_id: str) -> TaskRecord:
        try:
            return self.records[result_id]
        except KeyError:
            raise JobNotFound(
                f"The result is not retained. Each process keeps its last {MAX_COUNT:,} results, "
                f"up to {MAX_BYTES >> 20} MB in total and {MAX_RESULT_BYTES >> 20} MB each."
            ) from None

    def add_active(self, record: TaskRecord) -> None:
        self.records[record.id] = record
        # The job finished and was evicted before `enqueue()` returned.
        if record.is_evicted:
            self.records.pop(record.id, None)

    def add_finished(self, record: TaskRecord) -> None:
        """Add `record` and evict the oldest results. Call this under the queue's lock."""
        size = record.get_size()
        if size > MAX_RESULT_BYTES:
            self._evict_record(record)
            return
        self.records[record.id] = record
        self._finished.append((record, size))
        self._total_bytes += size
        while len(self._finished) > MAX_COUNT or self._total_bytes > MAX_BYTES:
            oldest, size = self._finished.popleft()
            self._total_bytes -= size
            self._evict_record(oldest)

    def _evict_record(self, record: TaskRecord) -> None:
        record.is_evicted = True
        self.records.pop(record.id, None)


results = PerProcess(ResultCache)
