"""Builds a job from a row, with the code and the options of this release."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from ..config.options import parse_stored_options
from ..config.resolution import Config
from ..context.propagation import ContextCapturer
from ..core.errors import InvalidJob
from ..core.policy import Priority
from ..core.records import JobRecord
from ..core.text import escape_unprintable, truncate_text
from ..execution import definition
from ..serialization.envelope import JobEnvelope, apply_envelope
from ..serialization.validation import MalformedDataError, NotLoadableError
from ..telemetry.tracebacks import describe_error
from . import payload
lazy from ..models import StoredJob


class JobLoader:
    """Loads one batch of rows. It caches each task's lookup, since a failed import is slow."""

    def __init__(self, config: Config, capturer: ContextCapturer) -> None:
        self._config = config
        self._capturer = capturer
        self._tasks: dict[Sequence[str], Any] = {}
        self._call_errors: dict[object, str | None] = {}

    def load_job(self, row: StoredJob) -> JobRecord:
        """Return the job of `row`, or raise `NotLoadableError` or `MalformedDataError`.

        This runs no query.
        """
        try:
            return self._build_job(row, payload.read_envelope(row))
        except NotLoadableError, MalformedDataError, MemoryError:
            raise
        except Exception as error:
            # The message may quote an argument, and arguments are shown nowhere.
            raise MalformedDataError(f"decoding a value raised {type(error).__name__}") from None

    def _build_job(self, row: StoredJob, envelope: JobEnvelope) -> JobRecord:
        options = parse_stored_options(envelope.options, self._config.limits.max_timeout)
        task = self._find_task((envelope.task, *envelope.aliases))
        try:
            job = _create_job(task, row, envelope, options)
            _allow_stored_attempt(job, row)
            apply_envelope(job, envelope, self._capturer)
            if reason := self._find_call_error(task, job):
                raise NotLoadableError(f"the arguments do not fit {reason}")
            if job.spec.forwarding_target is not None:
                job.spec.forwarding_target.prepare_job(job, False)
        except (InvalidJob, ImproperlyConfigured) as error:
            raise NotLoadableError(str(error).removesuffix(".")) from None
        if row.attempts and row.priority == Priority.RETRY:
            job.priority = row.priority
        job.replaces_at = row.replaces_at
        return job

    def _find_task(self, paths: Sequence[str]) -> Any:
        if paths not in self._tasks:
            try:
                self._tasks[paths] = definition.load_task(*paths)
            except NotLoadableError as error:
                self._tasks[paths] = error
        if isinstance(task := self._tasks[paths], NotLoadableError):
            raise task.with_traceback(None)
        return task

    def _find_call_error(self, task: Any, job: JobRecord) -> str | None:
        # Binding ignores the values. `_tasks` keeps `task` alive, so its id is not reused.
        key = id(task), len(job.args), *job.kwargs
        if key not in self._call_errors:
            self._call_errors[key] = definition.find_call_error(task, job.args, job.kwargs)
        return self._call_errors[key]


def _create_job(
    task: Any, row: StoredJob, envelope: JobEnvelope, options: dict[str, Any]
) -> JobRecord:
    if isinstance(task, definition.TaskDefinition):
        return task.resume(options)
    try:
        task = task.using(**envelope.task_reference or {})
        backend = task.get_backend()
    except Exception as error:  # The settings lack the task's backend or queue.
        raise NotLoadableError(describe_error(error)) from None
    if not hasattr(backend, "resume"):
        raise NotLoadableError(f"TASKS[{task.backend!r}] is not an Ordoq backend")
    job: JobRecord = backend.resume(task, row, options)
    return job


def _allow_stored_attempt(job: JobRecord, row: StoredJob) -> None:
    """Keep this release's options from cancelling an attempt that was already scheduled."""
    spec, failure_count = job.spec, row.attempts - row.deferrals
    if failure_count > row.retries:  # The process died in the last attempt that the row allowed.
        return
    if failure_count > spec.retries or spec.store == "never":
        store = "auto" if spec.store == "never" else spec.store
        job.spec = replace(spec, retries=max(failure_count, spec.retries), store=store)


def describe_load_error(row: StoredJob, error: Exception) -> str:
    """Return the value of `load_error`, which is equal for the jobs of a task with one cause."""
    text = f"{truncate_text(str(row.task), 80)}: {error}"
    return truncate_text(escape_unprintable(text), 255)
