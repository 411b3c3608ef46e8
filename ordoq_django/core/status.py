"""Queue snapshots, taken under the lock in a time independent of the backlog size."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from . import events
from .blocked_jobs import QueueDepthKey
from .calls import Call
from .ready_queue import PriorityBucket
from .records import Attempt, JobState
from .scheduler import Scheduler


class QueueState(StrEnum):
    CREATED = "created"
    RUNNING = "running"
    CLOSED = "closed"


@dataclass(frozen=True, slots=True)
class Stats:
    """A snapshot of one process's queue. The fields from `completed` on are cumulative."""

    state: QueueState
    gate: str | None  # The reason why dispatch is blocked, such as that given to `close_gate()`.
    paused: bool
    degraded: bool
    workers: int
    capacity: int
    queued: int  # All waiting jobs, including `uncommitted`, `delayed` and `locked`.
    uncommitted: int
    delayed: int
    locked: int
    in_flight: int
    async_in_flight: int  # The part of `in_flight` that runs on the event loop.
    stuck: int
    # Queued or running:
    callbacks: int
    hand_offs: int
    reports: int
    completed: int
    failed: int
    cancelled: int
    dropped: int
    handed_off: int
    retried: int
    rejected: int
    unreported: int


class PresetUsage(NamedTuple):
    in_flight: int
    paused: bool
    terminal_counts: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class Status:
    """Raw data for the status pages. It is copied unprocessed, because the lock is held."""

    now: float
    stats: Stats
    problems: Sequence[str]  # The reasons why the queue is degraded.
    rejections: Mapping[str, int]
    depth: Counter[QueueDepthKey]
    presets: Mapping[str, PresetUsage]
    oldest_ready_at: float | None
    running: Sequence[Attempt]
    stuck: Sequence[Attempt]
    stuck_calls: Sequence[tuple[str, Call]]  # Each with the name of its `CallQueue`.
    history: Sequence[tuple[Any, ...]]  # Rows for `history.read_entries()`.


def list_task_buckets(scheduler: Scheduler) -> list[PriorityBucket]:
    return [bucket for pool in scheduler.task_pools for bucket in pool.ready_queue]


def has_too_many_stuck_coroutines(scheduler: Scheduler) -> bool:
    """`async_workers` is added to `max_stuck`, because all attempts can time out at once."""
    limits = scheduler.limits
    return len(scheduler.async_tasks.stuck) > limits.async_workers + limits.max_stuck


def count_stuck(scheduler: Scheduler) -> int:
    stuck_call_count = sum([len(call_queue.stuck) for call_queue in scheduler.call_queues])
    return stuck_call_count + sum([len(pool.stuck) for pool in scheduler.pools.values()])


def _count_lost_workers(scheduler: Scheduler) -> int:
    return max(len(scheduler.tasks.stuck) - scheduler.limits.max_stuck, 0)


def _list_problems(scheduler: Scheduler, thread_start_error: str | None) -> list[str]:
    problems = [thread_start_error] if thread_start_error else []
    if _count_lost_workers(scheduler):
        problems.append(f"{len(scheduler.tasks.stuck)} threads are stuck")
    if has_too_many_stuck_coroutines(scheduler):
        problems.append(f"{len(scheduler.async_tasks.stuck)} async attempts are stuck")
    stuck_counts = Counter(
        preset_state for pool in scheduler.task_pools for preset_state in pool.stuck.values()
    )
    for preset_state, stuck in stuck_counts.items():
        if stuck >= preset_state.concurrency and any(
            bucket.preset_state is preset_state for bucket in list_task_buckets(scheduler)
        ):
            problems.append(f"jobs of the preset {preset_state.preset} wait for stuck threads")
    stuck_by_activity = {"callback": len(scheduler.callbacks.stuck)}
    stuck_by_activity |= {calls.name: len(calls.stuck) for calls in scheduler.call_queues}
    for activity, stuck_count in stuck_by_activity.items():
        if stuck_count:
            problems.append(f"{stuck_count} thread(s) stuck in a {activity}")
    if scheduler.event_emitter.is_full:
        problems.append("log handlers or receivers cannot keep up")
    return problems


def build_stats(
    scheduler: Scheduler, state: QueueState, rejected: int, thread_start_error: str | None
) -> Stats:
    limits, gate = scheduler.limits, scheduler.admission.gate
    call_counts = {call_queue.name: call_queue.backlog for call_queue in scheduler.call_queues}
    terminal_counts = scheduler.preset_states.sum_terminal_counts()
    pools, blocked_jobs = (*scheduler.task_pools, scheduler.external_jobs), scheduler.blocked_jobs
    return Stats(
        state=state,
        gate="; ".join(gate.values()) if gate else None,
        paused=scheduler.paused,
        degraded=bool(_list_problems(scheduler, thread_start_error)),
        workers=max(limits.workers - _count_lost_workers(scheduler), 0),
        capacity=limits.max_queued,
        queued=blocked_jobs.counts.total() + sum([pool.ready_queue.size for pool in pools]),
        uncommitted=blocked_jobs.count(JobState.UNCOMMITTED),
        delayed=blocked_jobs.count(JobState.DELAYED),
        locked=blocked_jobs.count(JobState.LOCKED),
        in_flight=sum([len(pool.running) - len(pool.donations) for pool in pools]),
        async_in_flight=len(scheduler.async_tasks.running) - len(scheduler.async_tasks.donations),
        stuck=count_stuck(scheduler),
        callbacks=scheduler.callbacks.backlog,
        hand_offs=call_counts["hand-off"],
        reports=call_counts["report"],
        completed=terminal_counts[events.COMPLETED],
        failed=terminal_counts[events.FAILED]
        + terminal_counts[events.EXHAUSTED]
        + terminal_counts[events.RETRY_FAILED],
        cancelled=terminal_counts[events.CANCELLED],
        dropped=terminal_counts[events.DROPPED],
        handed_off=terminal_counts[events.HANDED_OFF],
        retried=scheduler.retried,
        rejected=rejected,
        unreported=scheduler.event_emitter.unreported,
    )


def build_status(
    scheduler: Scheduler,
    stats: Stats,
    rejections: Mapping[str, int],
    thread_start_error: str | None,
    now: float,
) -> Status:
    buckets = list_task_buckets(scheduler)
    depth = scheduler.blocked_jobs.counts.copy()
    for bucket in buckets:
        preset = bucket.preset_state.preset
        depth[QueueDepthKey(JobState.QUEUED, preset, bucket.priority)] += bucket.size
    return Status(
        now=now,
        stats=stats,
        problems=_list_problems(scheduler, thread_start_error),
        rejections=rejections,
        depth=depth,
        presets={
            preset_state.preset: PresetUsage(
                preset_state.running, preset_state.paused, preset_state.terminal_counts.copy()
            )
            for preset_state in scheduler.preset_states
        },
        oldest_ready_at=min([bucket.ready_at for bucket in buckets], default=None),
        running=scheduler.list_attempts(),
        stuck=[attempt for pool in scheduler.pools.values() for attempt in pool.stuck],
        stuck_calls=[(calls.name, call) for calls in scheduler.call_queues for call in calls.stuck],
        history=list(scheduler.history),
    )
