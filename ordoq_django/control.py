"""Functions that inspect and control this process's queue. All are thread-safe."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from .config.options import parse_name
from .core import values
from .core.errors import DrainTimeout, InvalidJob, JobNotFound, SourceUnavailable
from .core.job import Job, JobSnapshot
from .core.status import QueueState, Stats
from .lifecycle import current
from .monitoring.protocol import DEFAULT_GATE_REASON, Action


def start() -> None:
    """Start a queue that `ORDOQ_AUTOSTART = False` left in the `created` state."""
    if not current.start_queue():
        raise InvalidJob(f"start() can be called only once, and the queue is already {state()}.")


def state() -> QueueState:
    """Return `created`, `running` or `closed`, without acquiring a lock."""
    return current.get_runtime().queue.state


def stats() -> Stats:
    return current.get_runtime().queue.get_stats()


def wait_idle(timeout: float | timedelta | None = None) -> bool:
    """Wait until every admitted job has ended, and return whether they all did."""
    return current.get_runtime().queue.wait_idle(
        values.parse_optional_timeout("wait_idle()", timeout)
    )


def drain(timeout: float | timedelta | None = None, *, finish_queued: bool = True) -> None:
    """Close the queue permanently, and run the admitted jobs until `timeout` expires.

    `timeout` defaults to `ORDOQ_SHUTDOWN_TIMEOUT`. If it expires, the remaining jobs are persisted
    or logged as dropped, and `DrainTimeout` is raised.
    """
    runtime = current.get_runtime()
    seconds = runtime.config.limits.shutdown_timeout
    if timeout is not None:
        seconds = values.parse_value("drain()", values.parse_duration, timeout)
    if not runtime.queue.drain(seconds, finish_queued=finish_queued).run():
        raise DrainTimeout(
            f"drain() timed out after {seconds:g}s. Each unfinished job was persisted, or logged "
            "as dropped."
        )


def lookup(job_id: str | Job[Any]) -> JobSnapshot:
    """Return a snapshot of a job.

    The job must be persisted, or be active or among the last 1,000 finished in a process on this
    host.
    """
    try:
        return current.get_runtime().job_service.look_up_job(_get_job_id(job_id))
    except SourceUnavailable as error:
        raise JobNotFound(str(error)) from error.__cause__


def cancel(id_or_name: str | Job[Any]) -> bool:
    """Cancel a waiting or running job. Return False if the job has already ended.

    This finds jobs in this process, jobs on this host by id, and persisted jobs on any host.
    """
    if isinstance(id_or_name, Job):
        return id_or_name.cancel()
    return _apply_by_name(Action.CANCEL, id_or_name)


def retry(job_id: str | Job[Any]) -> None:
    """Run a stored job in the `failed` state again, with its retry count reset."""
    _apply_action(Action.RETRY, _get_job_id(job_id))


def discard(job_id: str | Job[Any]) -> None:
    """Delete a stored job in the `failed` state."""
    _apply_action(Action.DISCARD, _get_job_id(job_id))


def lock(name: str) -> None:
    """Prevent the job named `name` from starting. The job keeps its queue position."""
    _apply_by_name(Action.LOCK, name)


def unlock(name: str) -> None:
    _apply_by_name(Action.UNLOCK, name)


def close_gate(reason: str = DEFAULT_GATE_REASON) -> None:
    """Reject new jobs and start no waiting jobs. Running attempts finish."""
    _apply_action(Action.CLOSE_GATE, str(reason))


def open_gate() -> None:
    """Undo `close_gate()`. A failing `ORDOQ_HEALTH_GATE` still keeps the gate closed."""
    _apply_action(Action.OPEN_GATE, None)


def pause(preset: str | None = None) -> None:
    """Stop starting the jobs of `preset`, or of all presets. New jobs are still admitted."""
    _apply_to_preset(Action.PAUSE, preset)


def resume(preset: str | None = None) -> None:
    """Undo `pause(preset)` or, with no preset, every pause."""
    _apply_to_preset(Action.RESUME, preset)


def _get_job_id(job: str | Job[Any]) -> str:
    return job.id if isinstance(job, Job) else str(job)


def _apply_to_preset(action: Action, preset: str | None) -> None:
    if preset is not None:
        preset = values.parse_value("A preset's name", parse_name, preset)
        current.get_runtime().warn_if_misspelled(preset)
    _apply_action(action, preset)


def _apply_by_name(action: Action, raw_name: object) -> bool:
    name = values.parse_value(f"{action}()", parse_name, raw_name)
    tenant_name = current.get_runtime().enqueuer.context_capturer.qualify_with_tenant(name)
    if tenant_name != name:
        with suppress(JobNotFound):
            return _apply_action(action, tenant_name)
    return _apply_action(action, name)


def _apply_action(action: Action, target: str | None) -> bool:
    try:
        return current.get_runtime().job_service.apply_action(action, target)
    except SourceUnavailable as error:
        raise JobNotFound(str(error)) from error.__cause__
