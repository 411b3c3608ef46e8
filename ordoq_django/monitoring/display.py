"""Formats status reports and jobs as tables, which the commands and the admin pages share."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from django.utils import timezone

from ..core.ids import parse_pid
from ..core.policy import Priority
from ..core.text import escape_unprintable, escape_unprintable_lines
from .job_info import JobInfo, JobList
from .protocol import Action
from .status import PresetStatus, ProcessStatus, StatusReport, StoreStatus, Totals

type Severity = Literal["", "warning", "error"]

_MAX_ROWS = 20
_FAILURE_EVENTS = ("failed", "exhausted", "retry_failed", "dropped")


@dataclass(frozen=True)
class Row:
    cells: Mapping[str, object]  # By column heading. A leading ">" aligns the column to the right.
    severity: Severity = ""
    note: str = ""  # A line of text below the row.
    action: Action | None = None  # The action of the row's button.
    target: str = ""  # The job, preset or schedule that `action` applies to.
    job_id: str = ""  # The id of the job that the row links to.


class Table:
    def __init__(
        self, title: str, rows: Iterable[Row], total: int = 0, max_rows: int | None = _MAX_ROWS
    ) -> None:
        """Keep the first `max_rows` of `rows`. `total` counts any rows omitted by the caller."""
        all_rows = list(rows)
        total = max(total, len(all_rows))
        self.title = title
        self.rows = all_rows[:max_rows]
        self.columns = list(all_rows[0].cells) if all_rows else []
        is_truncated = total > len(self.rows)
        self.caption = f"{title} ({len(self.rows)} of {total:,})" if is_truncated else title


def format_timestamp(timestamp: object) -> str:
    try:
        zone = timezone.get_current_timezone()
        return f"{datetime.fromtimestamp(timestamp, zone):%Y-%m-%d %H:%M:%S}"  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError, OSError:  # `timestamp` is None or out of range.
        return "-"


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for limit, unit_seconds, unit in ((1, 0.001, "ms"), (180, 1, "s"), (3 * 3600, 60, "m")):
        if seconds < limit:
            value = seconds / unit_seconds
            return f"{round(value, 1 if value < 10 else None):g}{unit}"
    return f"{seconds / 3600:.0f}h"


def _format_age(timestamp: float | None) -> str:
    return _format_duration(max(round(time.time() - (timestamp or 0)), 1))


def _format_count(value: int) -> str:
    return f"{value:,}" if value < 1_000_000 else f"{value / 1e6:,.1f}M"


def _format_named_counts(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{_format_count(jobs)} {name}" for name, jobs in counts if jobs) or "-"


def build_tables(status: StatusReport) -> list[Table]:
    """Return the non-empty tables for `status`."""
    totals, store = status.totals, status.store
    tables = (
        Table("Presets", _build_preset_rows(status), max_rows=None),
        Table("Schedules", _build_schedule_rows(store), max_rows=None),
        Table("Processes on this host", _build_process_rows(status), max_rows=None),
        Table("Processes with persisted jobs", _build_owner_rows(store), max_rows=None),
        Table("Running", _build_running_rows(status), totals["in_flight"]),
        Table("Stuck threads", _build_stuck_rows(status), totals["stuck"]),
        Table("Failed jobs", _build_stored_failure_rows(store), store.counts["failed"])
        if store.failures
        else Table(
            "Recent failures", _build_failure_rows(status), totals["failed"] + totals["dropped"]
        ),
        Table("Waiting", _build_waiting_rows(status)),
        Table("Persisted and unclaimed", _build_unclaimed_rows(store)),
        Table("Rejected", _build_rejection_rows(totals)),
        Table("Times of the last 1,000 jobs", _build_timing_rows(status)),
    )
    return [table for table in tables if table.rows]


def _build_preset_rows(status: StatusReport) -> Iterator[Row]:
    processes, store = status.processes, status.store
    for name, preset in status.totals["presets"].items():
        paused_count = sum(
            process["paused"] or (name in process["presets"] and process["presets"][name]["paused"])
            for process in processes
        )
        is_preset_paused = preset["paused"] or name in store.paused_presets
        action: Action | None = Action.RESUME if is_preset_paused else Action.PAUSE
        notes = []
        if 0 < paused_count < len(processes):
            notes.append(f"paused in {paused_count} of {len(processes)} processes")
        elif paused_count or is_preset_paused or store.paused:
            notes.append("paused")
            # Resuming one preset does not end a pause of the whole queue.
            action = Action.RESUME if is_preset_paused else None
        severity: Severity = "warning" if notes else ""
        for key in ("rate", "backend", "fallback"):
            if preset[key]:
                notes.append(f"{key}: {preset[key]}")
        if forwarded_count := preset["ended"].get("handed_off"):
            notes.append(f"{_format_count(forwarded_count)} handed off")
        cells = _build_preset_cells(name, preset, len(processes))
        yield Row(cells, severity, ", ".join(notes), action, name)


def _build_preset_cells(name: str, preset: PresetStatus, process_count: int) -> dict[str, object]:
    ended = preset["ended"]
    limit = (preset["concurrency"] or 0) * max(process_count, 1)
    return {
        "preset": name,
        "priority": preset["priority"],
        ">timeout": f"{preset['timeout']:g}s",
        ">retry": preset["retry"],
        ">busy": f"{preset['in_flight']}/{limit}" if limit else preset["in_flight"],
        ">waiting": _format_count(preset["queued"]),
        ">done": _format_count(ended["completed"]),
        ">failed": _format_count(sum(ended[event] for event in _FAILURE_EVENTS)),
        ">cancelled": _format_count(ended["cancelled"]),
    }


def _build_schedule_rows(store: StoreStatus) -> Iterator[Row]:
    for schedule in store.schedules:
        cells = {
            "task": schedule.task,
            "last run": format_timestamp(schedule.last_run_at),
            "next run": format_timestamp(schedule.next_run_at),
        }
        note = schedule.timetable
        note += ", overdue" if schedule.is_overdue else ""
        note += f", last job: {schedule.last_state}" if schedule.last_state else ""
        has_problem = schedule.is_overdue or schedule.last_state == "failed"
        severity: Severity = "warning" if has_problem else ""
        yield Row(cells, severity, note, Action.RUN, schedule.task, schedule.last_job_id or "")


def _build_process_rows(status: StatusReport) -> Iterator[Row]:
    total_cells = _build_count_cells(status.totals)
    for pid in status.unresponsive_pids:
        yield Row({"pid": pid, "state": "unresponsive", **dict.fromkeys(total_cells, "-")}, "error")
    for process in status.processes:
        state, severity = _get_process_state(process)
        notes = list(process["problems"])
        if process["gate"] is not None:
            notes.append(f"gate closed: {process['gate']}")
        cells = {"pid": process["pid"], "state": state, **_build_count_cells(process)}
        yield Row(cells, severity, "; ".join(notes))
    if len(status.processes) + len(status.unresponsive_pids) > 1:
        yield Row({"pid": "total", "state": "", **total_cells})


def _build_count_cells(counts: Totals) -> dict[str, str]:
    async_count = counts["async_in_flight"]
    busy_threads = f"{counts['in_flight'] - async_count}/{counts['workers']}"
    return {
        ">busy": f"{busy_threads}+{async_count}" if async_count else busy_threads,
        ">waiting": _format_count(counts["queued"]),
        ">oldest": _format_duration(counts["oldest_wait"]),
        ">stuck": _format_count(counts["stuck"]),
        ">done": _format_count(counts["completed"]),
        ">failed": _format_count(counts["failed"] + counts["dropped"]),
        ">rejected": _format_count(counts["rejected"]),
    }


def _get_process_state(process: ProcessStatus) -> tuple[str, Severity]:
    if process["degraded"]:
        return "degraded", "error"
    if process["gate"] is not None:
        return "gated", "error"
    if process["queued"] >= process["capacity"]:
        return "full", "error"
    if process["paused"]:
        return "paused", "warning"
    return process["state"], "" if process["state"] == "running" else "warning"


def _build_owner_rows(store: StoreStatus) -> Iterator[Row]:
    for owner in store.hosts:
        cells = {
            "host": owner.host,
            "pid": parse_pid(owner.origin),
            ">running": _format_count(owner.running),
            ">waiting": _format_count(owner.waiting),
        }
        yield Row(cells) if owner.lease_left > 0 else Row(cells, "warning", "its lease has expired")


def _build_running_rows(status: StatusReport) -> Iterator[Row]:
    jobs = [(process["pid"], job) for process in status.processes for job in process["running"]]
    for pid, job in sorted(jobs, key=lambda item: -item[1]["elapsed"]):
        progress = "-"
        if job["progress"] is not None:
            done, total = job["progress"]
            progress = f"{done:,}/{total:,} ({done / total:.0%})" if total else f"{done:,}"
        cells = {
            "pid": pid,
            "task": job["task"],
            ">elapsed": _format_duration(job["elapsed"]),
            ">timeout": f"{job['timeout']:g}s",
            "progress": progress,
        }
        note = f"{job['id']}  {job['name']}" if job["name"] else job["id"]
        yield Row(cells, "", note, Action.CANCEL, job["id"], job["id"])


def _build_stuck_rows(status: StatusReport) -> Iterator[Row]:
    jobs = [(process, job) for process in status.processes for job in process["stuck_threads"]]
    for process, job in sorted(jobs, key=lambda item: -item[1]["elapsed"]):
        elapsed = _format_duration(job["elapsed"])
        cells = {"pid": process["pid"], "task": job["task"], ">elapsed": elapsed}
        yield Row(cells, "error", job["at"] or "")


def _build_stored_failure_rows(store: StoreStatus) -> Iterator[Row]:
    for job in store.failures:
        cells = {"task": job.task, ">ago": _format_age(job.at)}
        action = Action.RETRY if job.can_retry else Action.DISCARD
        yield Row(cells, "", f"{job.id}  {job.error}", action, job.id, job.id)


def _build_failure_rows(status: StatusReport) -> Iterator[Row]:
    jobs = [(process, job) for process in status.processes for job in process["recent_failures"]]
    for process, job in sorted(jobs, key=lambda item: -item[1]["at"]):
        age = _format_age(job["at"])
        cells = {"pid": process["pid"], ">ago": age, "task": job["task"], "event": job["event"]}
        note = f"{job['job_name']}: {job['error']}" if "job_name" in job else job["error"]
        yield Row(cells, note=note)


def _build_waiting_rows(status: StatusReport) -> Iterator[Row]:
    sources: list[tuple[object, Totals]] = [
        (process["pid"], process) for process in status.processes if process["queued"]
    ]
    if len(sources) > 1:
        sources.append(("total", status.totals))
    for label, counts in sources:
        depths = sorted(counts["by_priority"].items(), key=lambda item: _parse_priority(item[0]))
        blocked = [(state, counts[state]) for state in ("delayed", "locked", "uncommitted")]
        presets = [(name, preset["queued"]) for name, preset in counts["presets"].items()]
        cells = {
            "pid": label,
            "by priority": _format_named_counts(depths),
            "blocked": _format_named_counts(blocked),
        }
        yield Row(cells, note=f"by preset: {_format_named_counts(presets)}")


def _parse_priority(name: str) -> int:
    return int(name) if name.isdigit() else Priority[name.upper()]


def _build_unclaimed_rows(store: StoreStatus) -> Iterator[Row]:
    for group in store.groups:
        job_count = _format_count(group.jobs) + ("+" if group.is_partial else "")
        severity: Severity = "error" if group.is_overdue else "" if group.is_known else "warning"
        note = "" if group.is_known else "this release cannot run these jobs"
        yield Row({"task": group.task, "preset": group.preset, ">jobs": job_count}, severity, note)


def _build_rejection_rows(totals: Totals) -> Iterator[Row]:
    for code, job_count in totals["refusals"].items():
        yield Row({"reason": code, ">jobs": _format_count(job_count)}, "warning")


def _build_timing_rows(status: StatusReport) -> Iterator[Row]:
    for process in status.processes:
        cells = {
            f">{phase} {percentile}": _format_duration(seconds)
            for phase, times in (("wait", process["wait_time"]), ("run", process["run_time"]))
            for percentile, seconds in (times or {}).items()
        }
        if cells:
            yield Row({"pid": process["pid"], **cells})


# Job lists and job details


def build_job_table(title: str, job_list: JobList) -> Table:
    rows = []
    for job in job_list.jobs:
        cells = {
            "task": job.task,
            "state": job.state_label,
            ">attempts": job.attempts,
            "due or ended": format_timestamp(job.ended_at or job.due_at),
        }
        note = "  ".join(filter(None, (job.id, job.name, job.error)))
        rows.append(Row(cells, "", note, None if job.ended_at else Action.CANCEL, job.id, job.id))
    return Table(title, rows, job_list.total, max_rows=None)


def build_job_details(job: JobInfo) -> list[tuple[str, str]]:
    """Return the label and the escaped text of each field of `job` that has a value."""
    details = {
        "id": job.id,
        "task": job.task,
        "name": job.name,
        "state": job.state_label,
        "preset": job.preset,
        "priority": job.priority,
        "attempts": str(job.attempts),
        "retries allowed": str(job.retries),
        "process": job.owner and parse_pid(job.owner),
        "persisted": job.saved_at and format_timestamp(job.saved_at),
        "due": format_timestamp(job.due_at),
        "last started": job.started_at and format_timestamp(job.started_at),
        "ended": job.ended_at and format_timestamp(job.ended_at),
        "last error": None if job.errors else job.error,
    }
    return [(label, escape_unprintable(str(value))) for label, value in details.items() if value]


def build_attempt_list(job: JobInfo) -> list[tuple[str, list[str]]]:
    """Return a heading and traceback lines per failed attempt, with unprintables escaped."""
    attempts = []
    for error in job.errors:
        heading = f"Attempt {error.get('attempt')} failed at {format_timestamp(error.get('at'))}"
        lines = escape_unprintable_lines(error.get("traceback") or error.get("error"))
        attempts.append((escape_unprintable(heading), lines))
    return attempts
