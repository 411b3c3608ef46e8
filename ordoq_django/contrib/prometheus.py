"""A collector that covers all of the project's processes on this host, and its store.

REGISTRY.register(OrdoqCollector())
"""

from collections.abc import Iterable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ..lifecycle import current
from ..monitoring.status import ProcessStatus, StatusReport, StoreStatus

# Process metrics have a `worker` label, because a counter summed over processes would decrease
# whenever one restarts. Its value is the process index, which a replacement process reuses.
_FAMILIES = {
    "processes": ("gauge", "Live processes."),
    "workers": ("gauge", "Maximum number of concurrent attempts."),
    "capacity": ("gauge", "Maximum number of waiting jobs."),
    "stuck": ("gauge", "Threads that were interrupted and have not returned."),
    "delayed": ("gauge", "Waiting jobs that are not due yet."),
    "locked": ("gauge", "Waiting jobs that are locked."),
    "store_failing": ("gauge", "1 while the process cannot persist jobs."),
    "gate_closed": ("gauge", "1 while the gate is closed."),
    "oldest_wait_seconds": ("gauge", "Wait time of the oldest job that is due."),
    "queued": ("gauge", "Waiting jobs."),
    "in_flight": ("gauge", "Running attempts."),
    "jobs": ("counter", "Jobs that ended."),
    "retries": ("counter", "Attempts that were retried."),
    "rejected": ("counter", "Rejected enqueues."),
    "wait_seconds": ("summary", "Wait times of the last 1,000 jobs."),
    "run_seconds": ("summary", "Run times of the last 1,000 jobs."),
}
# These are the same on every host.
_STORE_FAMILIES = {
    "store_up": ("gauge", "1 while the store can be read."),
    "stored_jobs": ("gauge", "Jobs in the store."),
    "overdue_jobs": ("gauge", "Stored jobs for which no worker is available."),
    "schedule_last_run_timestamp_seconds": ("gauge", "Time of each schedule's last run."),
    "schedule_next_run_timestamp_seconds": ("gauge", "Time of each schedule's next run."),
}
_QUANTILES = {"p50": "0.5", "p95": "0.95", "max": "1"}

type _Sample = tuple[str, dict[str, str], float]  # A family's name, the labels and the value.


class OrdoqCollector(Collector):
    def describe(self) -> Iterable[Metric]:
        """Give the registry the metric names without querying any process."""
        return _build_metrics(StatusReport(store=StoreStatus()))

    def collect(self) -> Iterable[Metric]:
        return _build_metrics(current.get_runtime().job_service.get_status())


def _build_metrics(status: StatusReport) -> Iterable[Metric]:
    families = _FAMILIES | _STORE_FAMILIES if status.has_store else _FAMILIES
    metrics = {
        name: Metric(f"ordoq_{name}", help_text, metric_type)
        for name, (metric_type, help_text) in families.items()
    }
    for name, labels, value in _generate_samples(status):
        metric = metrics[name]
        suffix = "_total" if metric.type == "counter" else ""
        metric.add_sample(metric.name + suffix, labels, value)
    return metrics.values()


def _generate_samples(status: StatusReport) -> Iterator[_Sample]:
    # Keyed by label, because two series with the same labels would invalidate the scrape.
    processes = {str(process["slot"]): process for process in status.processes}
    yield "processes", {"state": "responsive"}, len(status.processes)
    yield "processes", {"state": "frozen"}, len(status.unresponsive_pids)
    for worker, process in processes.items():
        for name, labels, value in _generate_process_samples(process):
            yield name, {"worker": worker, **labels}, value
    if status.has_store:
        yield from _generate_store_samples(status.store)


def _generate_process_samples(process: ProcessStatus) -> Iterator[_Sample]:
    for key in ("workers", "capacity", "stuck", "delayed", "locked"):
        yield key, {}, process[key]
    yield "store_failing", {}, bool(process["store_problem"])
    yield "gate_closed", {}, process["gate"] is not None
    yield "oldest_wait_seconds", {}, process["oldest_wait"] or 0
    yield "retries", {}, process["retried"]
    for name, preset in process["presets"].items():
        yield "queued", {"preset": name}, preset["queued"]
        yield "in_flight", {"preset": name}, preset["in_flight"]
        for event, job_count in preset["ended"].items():
            yield "jobs", {"preset": name, "result": event}, job_count
    for code, job_count in process["refusals"].items():
        yield "rejected", {"code": code}, job_count
    for phase, times in (("wait", process["wait_time"]), ("run", process["run_time"])):
        for percentile, seconds in (times or {}).items():
            yield f"{phase}_seconds", {"quantile": _QUANTILES[percentile]}, seconds


def _generate_store_samples(store: StoreStatus) -> Iterator[_Sample]:
    yield "store_up", {}, not store.problem
    yield "overdue_jobs", {}, sum(group.jobs for group in store.groups if group.is_overdue)
    for state, job_count in store.counts.items():
        yield "stored_jobs", {"state": state}, job_count
    for schedule in store.schedules:
        labels = {"task": schedule.task}
        yield "schedule_last_run_timestamp_seconds", labels, schedule.last_run_at or 0
        yield "schedule_next_run_timestamp_seconds", labels, schedule.next_run_at
