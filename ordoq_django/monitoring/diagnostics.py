"""Finds problems in a status report, with a remedy for each. `--check` fails on any error."""

import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .job_info import JobFilter
from .protocol import Action
from .status import OVERDUE_THRESHOLD, RECENT_FAILURE_WINDOW, StatusReport, StoreStatus

_DEPLOY_ADVICE = "This release cannot run these jobs. Deploy one that can, or cancel them."
_START_PROCESS_ADVICE = "Start a server, or manage.py ordoq_worker."


class Diagnostic(NamedTuple):
    severity: Literal["warning", "error"]
    text: str
    advice: str = ""
    # The action, or the list of jobs, that is offered as the remedy.
    action: Action | None = None
    target: str = ""
    jobs: JobFilter | None = None


def collect_diagnostics(status: StatusReport) -> list[Diagnostic]:
    """Return the diagnostics for `status`, with errors before warnings."""
    diagnostics = [
        *_diagnose_processes(status),
        *_diagnose_gates_and_pauses(status),
        *_diagnose_failures(status),
        *_diagnose_store(status.store),
    ]
    return sorted(diagnostics, key=lambda diagnostic: diagnostic.severity)


def format_job_count(count: int) -> str:
    return "1 job" if count == 1 else f"{count:,} jobs"


def _diagnose_processes(status: StatusReport) -> Iterator[Diagnostic]:
    if not status.has_processes:
        yield Diagnostic("error", "no process is running")
    for pid in status.unresponsive_pids:
        yield Diagnostic("error", f"process {pid} is unresponsive", "If this persists, restart it.")
    for process in status.processes:
        subject = f"process {process['pid']}"
        if process["degraded"]:
            text = f"{subject} is degraded: {'; '.join(process['problems'])}"
            yield Diagnostic("error", text, "Add a timeout to the blocking calls, and restart it.")
        if process["queued"] >= process["capacity"]:
            text = f"{subject} has a full queue"
            advice = "New jobs are rejected. Cancel waiting jobs, or run more workers."
            yield Diagnostic("error", text, advice, jobs=JobFilter("waiting"))
        if problem := process["store_problem"]:
            text = f"{subject} cannot persist jobs: {problem}"
            yield Diagnostic("error", text, "Check the database.")


def _diagnose_gates_and_pauses(status: StatusReport) -> Iterator[Diagnostic]:
    processes, store = status.processes, status.store
    reasons = {store.gate, *(process["gate"] for process in processes)}
    for reason in sorted(reason for reason in reasons if reason is not None):
        text = f"the gate is closed: {reason}"
        yield Diagnostic("error", text, "New jobs are rejected.", Action.OPEN_GATE)
    paused_count = sum(process["paused"] for process in processes)
    if 0 < paused_count < len(processes):
        text = f"only {paused_count} of {len(processes)} processes are paused, so jobs still run"
        yield Diagnostic("warning", text, action=Action.RESUME)
    elif paused_count or store.paused:
        yield Diagnostic("warning", "every preset is paused", action=Action.RESUME)
    paused_presets = {name for name, preset in status.totals["presets"].items() if preset["paused"]}
    for name in sorted(paused_presets.union(store.paused_presets)):
        text = f"the preset {name} is paused"
        yield Diagnostic("warning", text, action=Action.RESUME, target=name)


def _diagnose_failures(status: StatusReport) -> Iterator[Diagnostic]:
    since = time.time() - RECENT_FAILURE_WINDOW
    failures = [failure for process in status.processes for failure in process["recent_failures"]]
    if status.store.failed_lately:
        text = f"{format_job_count(status.store.failed_lately)} failed in the last hour"
        yield Diagnostic("warning", text, jobs=JobFilter("failed"))
    elif not status.has_store and any(failure["at"] > since for failure in failures):
        yield Diagnostic("warning", "jobs failed in the last hour", "The newest are listed below.")


def _diagnose_store(store: StoreStatus) -> Iterator[Diagnostic]:
    if store.problem:
        yield Diagnostic("error", f"the store cannot persist jobs: {store.problem}")
    for group in store.groups:
        if group.load_error:
            text = f"{format_job_count(group.jobs)} cannot be loaded: {group.load_error}"
            severity: Literal["warning", "error"] = "error" if group.is_overdue else "warning"
            yield Diagnostic(severity, text, _DEPLOY_ADVICE, jobs=JobFilter("waiting", group.task))
        if group.load_error or not group.is_overdue:
            continue
        advice = _START_PROCESS_ADVICE
        if not group.is_known:
            advice = _DEPLOY_ADVICE
        elif group.dedicated:
            advice = f"Start manage.py ordoq_worker for the preset {group.preset}."
        text = f"jobs of {group.task} are overdue, and no worker is available"
        yield Diagnostic("error", text, advice, jobs=JobFilter("waiting", group.task))
    for owner in store.hosts:
        if owner.lease_left < -OVERDUE_THRESHOLD:
            jobs = format_job_count(owner.waiting + owner.running)
            text = f"a process on {owner.host} died, and no other process has claimed its {jobs}"
            yield Diagnostic("error", text, _START_PROCESS_ADVICE)
    for schedule in store.schedules:
        if schedule.is_overdue:
            text = f"the schedule of {schedule.task} is overdue"
            yield Diagnostic("error", text, "No server has fired it.", Action.RUN, schedule.task)
