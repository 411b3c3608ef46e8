"""The types of a status report. Their field names are the keys of `ordoq_status --json`.

A process's status is a `TypedDict`, because it arrives as JSON and may have a later release's keys.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from operator import itemgetter
from typing import Any, NotRequired, TypedDict, cast

from ..core.records import Progress
from ..core.status import Stats

# The seconds after which a due job, a due occurrence or an expired lease is a problem.
OVERDUE_THRESHOLD = 30.0
RECENT_FAILURE_WINDOW = 3600.0
_STATS_COUNTERS = tuple(stat.name for stat in fields(Stats) if stat.type is int)


class PresetStatus(TypedDict):
    priority: str
    timeout: float
    retry: int
    concurrency: int | None
    backend: str | None
    fallback: str | None
    rate: str | None
    queued: int
    in_flight: int
    paused: bool
    ended: dict[str, int]  # Job counts by terminal event.


class AttemptStatus(TypedDict):
    id: str
    name: str | None
    task: str
    preset: str
    attempt: int
    elapsed: float
    timeout: float
    progress: Progress | None
    at: NotRequired[str | None]  # The code location of a stuck thread.


class RecentFailure(TypedDict):
    task: str
    job_name: NotRequired[str]
    event: str
    error: str
    at: float


class Totals(TypedDict):
    """The values that can be summed over processes. It also has the other counters of `Stats`."""

    workers: int
    capacity: int
    queued: int
    uncommitted: int
    delayed: int
    locked: int
    in_flight: int
    async_in_flight: int
    stuck: int
    completed: int
    failed: int
    dropped: int
    retried: int
    rejected: int
    oldest_wait: float | None
    by_priority: dict[str, int]
    refusals: dict[str, int]  # Rejected enqueues by error code.
    presets: dict[str, PresetStatus]


class ProcessStatus(Totals):
    pid: int
    origin: str
    slot: int  # The process index, which a replacement process reuses.
    responsive: bool
    state: str
    gate: str | None
    paused: bool
    degraded: bool
    problems: Sequence[str]
    store_problem: str | None
    running: list[AttemptStatus]
    stuck_threads: list[AttemptStatus]
    recent_failures: list[RecentFailure]
    wait_time: dict[str, float] | None  # Seconds by percentile.
    run_time: dict[str, float] | None


@dataclass
class OwnerStatus:
    """A process, on any host, that owns rows."""

    host: str
    origin: str
    lease_left: float  # In seconds. It is negative once the lease has expired.
    waiting: int = 0
    running: int = 0
    presets: list[str] = field(default_factory=list)


@dataclass
class UnclaimedGroup:
    """The waiting rows of one task and preset that no process owns."""

    task: str
    preset: str
    dedicated: bool
    version: int
    load_error: str | None  # Why the last process that claimed these jobs could not load them.
    jobs: int
    since: float | None  # The earliest `available_at` of an unlocked row.
    is_partial: bool  # `jobs` counts only a sample.
    is_known: bool = False  # This release can run the jobs.
    is_overdue: bool = False


@dataclass(frozen=True)
class StoredFailure:
    id: str
    task: str
    at: float
    error: str
    can_retry: bool


@dataclass(frozen=True)
class ScheduleStatus:
    task: str
    timetable: str
    last_run_at: float | None
    last_job_id: str | None
    last_state: str | None
    next_run_at: float

    @property
    def is_overdue(self) -> bool:
        return self.next_run_at < time.time() - OVERDUE_THRESHOLD


@dataclass(frozen=True)
class StoreStatus:
    problem: str | None = None  # If the store is unavailable, the other fields are empty.
    counts: Mapping[str, int] = field(default_factory=dict)
    failed_lately: int = 0  # The jobs that failed within `RECENT_FAILURE_WINDOW`.
    paused: bool = False
    paused_presets: Sequence[str] = ()
    gate: str | None = None
    hosts: Sequence[OwnerStatus] = ()
    groups: Sequence[UnclaimedGroup] = ()
    failures: Sequence[StoredFailure] = ()
    schedules: Sequence[ScheduleStatus] = ()


class StatusReport:
    def __init__(
        self,
        processes: Sequence[ProcessStatus] = (),
        unresponsive_pids: Sequence[int] = (),
        store: StoreStatus | None = None,
    ) -> None:
        self.processes = processes  # Only those that responded.
        self.unresponsive_pids = unresponsive_pids
        self.has_processes = bool(processes or unresponsive_pids)
        self.totals = _sum_statuses(processes)
        self.has_store = store is not None
        self.store = store or StoreStatus()

    def to_dict(self) -> dict[str, object]:
        unresponsive = [{"pid": pid, "responsive": False} for pid in self.unresponsive_pids]
        return {
            "version": 1,
            "processes": sorted([*self.processes, *unresponsive], key=itemgetter("pid")),
            "totals": self.totals,
            "store": asdict(self.store) if self.has_store else None,
        }


def _sum_statuses(processes: Sequence[ProcessStatus]) -> Totals:
    totals: dict[str, Any] = {
        name: sum(map(itemgetter(name), processes)) for name in _STATS_COUNTERS
    }
    waits = [process["oldest_wait"] for process in processes]
    totals["oldest_wait"] = max((wait for wait in waits if wait is not None), default=None)
    for key in ("by_priority", "refusals"):
        totals[key] = dict(sum((Counter(process[key]) for process in processes), Counter()))
    presets: dict[str, PresetStatus] = {}
    for process in processes:
        for name, preset in process["presets"].items():
            if (merged := presets.get(name)) is None:
                presets[name] = {**preset, "ended": preset["ended"].copy()}
                continue
            merged["queued"] += preset["queued"]
            merged["in_flight"] += preset["in_flight"]
            merged["paused"] |= preset["paused"]
            for event, job_count in preset["ended"].items():
                merged["ended"][event] = merged["ended"].get(event, 0) + job_count
    return cast(Totals, totals | {"presets": presets})
