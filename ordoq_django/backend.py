"""`OrdoqBackend`, which runs Django's `@task` functions on Ordoq's queue."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.tasks import Task, TaskResult, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.utils import timezone

from ._internals.django import set_result_id
from .context.propagation import PropagatedContext
from .core.errors import InvalidJob
from .core.records import JobRecord, JobState, TaskSpec
from .core.values import ParseError, suggest_name
from .django_tasks import rows
from .django_tasks.lookup import find_task_record
from .django_tasks.results import TaskRecord, copy_json, estimate_size, results
from .django_tasks.tracking import Tracker, run_attempt, task_enqueued
from .execution import definition
from .execution.enqueue import EnqueueOptions, Enqueuer
from .forwarding.arguments import normalize_arguments
from .forwarding.target import build_backend_task
from .lifecycle import current
from .lifecycle.runtime import Runtime
from .serialization.arguments import load_arguments
from .transaction_guard import raise_if_transaction_aborts
lazy from .models import StoredJob

_UNSTORABLE_JSON_PATTERN = re.compile(r"[\ud800-\udfff]|(?<!\\)(\\\\)*\\u0000")

# Django creates a backend instance per thread, so this cache is at module level.
_spec_cache: dict[object, tuple[Enqueuer, TaskSpec]] = {}


class OrdoqBackend(BaseTaskBackend):
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        if "QUEUES" not in params:
            self.queues |= current.get_config().presets.keys()
        self._last_validated_task: Task[..., Any] | None = None
        self._default_preset = self.options.get("PRESET", "default")
        if self._default_preset not in (preset_names := {"default", *current.get_config().presets}):
            error = ParseError(
                "a name in ORDOQ_PRESETS", suggest_name(self._default_preset, preset_names)
            )
            setting_name = f"TASKS[{alias!r}]['OPTIONS']['PRESET']"
            raise ImproperlyConfigured(error.format_message(setting_name, self._default_preset))

    def _get_preset(self, task: Task[..., Any]) -> str:
        return str(self._default_preset if task.queue_name == "default" else task.queue_name)

    def validate_task(self, task: Task[..., Any]) -> None:
        super().validate_task(task)
        # Django also calls this when a task is defined, which is when Celery's worker must register
        # it.
        config = current.get_config()
        for alias in set(filter(None, map(config.get_forwarding_alias, config.presets))):
            # An error here must reject only the jobs that are forwarded to `alias`.
            with suppress(Exception):
                _NativeForwardingTarget(alias, task).build_target_task(0)

    def enqueue(self, task: Task[..., Any], args: Any, kwargs: Any) -> TaskResult[Any, Any]:
        # Tasks are immutable, and validating one costs as much as running a job.
        if task is not self._last_validated_task:
            self.validate_task(task)
            self._last_validated_task = task
        runtime, result_cache = current.get_runtime(), results.get()
        record = TaskRecord(task, copy_json(list(args)), copy_json(dict(kwargs)), timezone.now())
        if args or kwargs:
            record.json_size = estimate_size((record.args, record.kwargs))
        result = record.build_result()  # Snapshot the record before a worker can change it.
        spec = _get_spec(runtime, task, self._get_preset(task))
        tracker = Tracker(type(self), record, result_cache)
        has_listeners = task_enqueued.has_listeners()
        # The job is held so that `task_enqueued` is sent before `task_started`.
        prepare = tracker.observe_and_hold_job if has_listeners else tracker.observe_job
        try:
            job = runtime.enqueuer.enqueue(
                spec,
                # Copy, so that the job cannot mutate the record.
                tuple(copy_json(record.args)),
                copy_json(record.kwargs),
                EnqueueOptions(None, _normalize_run_after(task.run_after), 0.0, prepare),
            )
            record.id = record.id or job.id
            set_result_id(result, record.id)
            if not (spec.store == "always" and job.state is JobState.HANDED_OFF):
                result_cache.add_active(record)
            if has_listeners:
                with raise_if_transaction_aborts("a receiver of task_enqueued"):
                    task_enqueued.send(type(self), result)
        finally:
            if has_listeners:
                tracker.release_job()
        return record.build_result() if runtime.queue.needs_dispatch else result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        runtime = current.get_runtime()
        get_row = runtime.job_service.database.get_row
        return find_task_record(str(result_id), self.alias, runtime.peers, get_row).build_result()

    def resume(self, task: Task[..., Any], row: StoredJob, options: dict[str, Any]) -> JobRecord:
        """Build a job from `row` and its stored `options`. The store then sets its arguments."""
        runtime = current.get_runtime()
        record = rows.build_task_record(task, row)
        preset = options.pop("preset", None) or self._get_preset(task)
        spec = _get_spec(runtime, task, preset, *options.items())
        job = JobRecord(runtime.queue, spec, (), 0.0)
        Tracker(type(self), record, results.get()).observe_job(job)
        return job


def _normalize_run_after(run_after: datetime | None) -> float | datetime:
    if run_after is None:
        return 0.0
    return run_after if timezone.is_aware(run_after) else run_after.astimezone()


def _get_spec(
    runtime: Runtime, task: Task[..., Any], preset: str, *options: tuple[str, Any]
) -> TaskSpec:
    key = (task.func, preset, task.priority, task.backend, task.queue_name, options)
    enqueuer, spec = _spec_cache.get(key, (None, None))
    if spec is None or enqueuer is not runtime.enqueuer:
        alias = runtime.config.get_forwarding_alias(preset)
        # Store only the values from `using()`. The code that runs the job supplies the others.
        declared = definition.find_any_task(task.module_path)
        task_reference = {"backend": task.backend} | {
            name: getattr(task, name)
            for name in ("queue_name", "priority")
            if getattr(task, name) != getattr(declared, name, None)
        }
        spec = runtime.resolve_spec(
            task.func,
            task.module_path,
            dict(options, preset=preset),
            precedence=int(task.priority),
            task_reference=task_reference,
            unserializable_reason=definition.find_import_error(task.module_path, task.func),
            forwarding_target=None if alias is None else _NativeForwardingTarget(alias, task),
        )
        spec = replace(spec, func=run_attempt)
        _spec_cache[key] = runtime.enqueuer, spec
    return spec


class _NativeForwardingTarget:
    """Forwards a `@task` directly. Any backend can run one, so no Ordoq payload is needed."""

    def __init__(self, alias: str, task: Task[..., Any]) -> None:
        self.alias = alias
        self._task = task

    def build_target_task(self, delay: float) -> Task[..., Any]:
        task, backend = self._task, task_backends[self.alias]
        return build_backend_task(
            backend, task.func, task.queue_name, task.priority, delay, task.takes_context
        )

    def prepare_job(self, job: JobRecord, delayed: bool) -> None:
        self.build_target_task(float(delayed))
        normalize_arguments(job)
        if _UNSTORABLE_JSON_PATTERN.search(json.dumps([job.args, job.kwargs], ensure_ascii=False)):
            raise InvalidJob(
                f"{job.spec.path} may be forwarded to a durable backend, and an argument contains "
                "a NUL or a lone surrogate, which a JSON column cannot store. Remove or encode it."
            )

    def send(self, job: JobRecord, propagated: PropagatedContext, delay: float) -> str:
        assert propagated.encoded_arguments is not None
        args, kwargs = load_arguments(propagated.encoded_arguments)
        return str(self.build_target_task(delay).enqueue(*args, **kwargs).id)
