"""Builds the job that calls a finished job's `callback` or `on_failure`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import events
from .policy import Priority
from .records import CALLBACK, JobRecord, PersistenceRecord, TaskSpec


def build_callback_job(job: JobRecord, event: str, timeout: float, now: float) -> JobRecord | None:
    """Return a job that runs in the context of `job` and is logged with its id, or None."""
    func: Callable[..., object]
    args: tuple[object, ...]
    if job.spec.callback is not None and event is events.COMPLETED:
        # The callback references neither the arguments nor the result.
        func, args, kwargs = job.spec.callback, (job.id,), {}
    elif job.spec.on_failure is not None and event in (events.FAILED, events.EXHAUSTED):
        func = job.spec.on_failure
        job_args, kwargs = job.originals or (job.args, job.kwargs)
        args = (job.error, *job_args)
        if job.persistence is not None:
            func = partial(_call_after_persisting, job.persistence, func)
    else:
        return None
    spec = TaskSpec(
        kind=CALLBACK,
        func=func,
        path=job.spec.path,
        preset=job.spec.preset,
        priority=int(Priority.IMMEDIATE),
        timeout=timeout,
    )
    callback = JobRecord(job.queue, spec, args, now)
    callback.kwargs, callback.cached_id = kwargs, job.id
    callback.context, callback.propagated = job.context, job.propagated
    return callback


def _call_after_persisting(
    persistence: PersistenceRecord, hook: Callable[..., object], /, *args: Any, **kwargs: Any
) -> Any:
    # Persist the failure first, or the hook would run again after the process is killed.
    persistence.can_start()
    return hook(*args, **kwargs)
