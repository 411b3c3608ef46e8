"""Finds and controls jobs in this process, in other processes on this host, and in the store."""

from contextlib import suppress
from typing import cast

from ..config.options import parse_name
from ..core.errors import InvalidJob, JobNotFound, OrdoqError, SourceUnavailable
from ..core.ids import parse_process_id
from ..core.job import JobSnapshot
from ..core.records import STORE, JobState
from ..core.values import parse_value, suggest_name
from ..ipc.peers import Peers
from ..store.store import Store
from .database_source import DatabaseSource
from .job_info import ACTIVE_FILTER_STATES, JobFilter, JobInfo, JobList
from .local_source import LocalSource
from .peer_source import PeerSource
from .protocol import ACTIVE_JOB_ACTIONS, STORE_ACTIONS, Action, ActionResult, JobSource
from .status import ProcessStatus, StatusReport, StoreStatus
from .store_status import StoreStatusReader


class JobService:
    def __init__(self, peers: Peers, store: Store | None) -> None:
        self._queue = peers.queue
        self._peers = peers
        self._store = store
        self._local = LocalSource(peers.queue)
        self._issuer = PeerSource(peers, issuer_only=True)
        self.database = DatabaseSource(store, peers)
        self._store_status = StoreStatusReader(self.database)
        if store is not None:
            store.cancel = self.database.cancel_released_job

    # The API, which reaches another process only through a job's id

    def look_up_job(self, job_id: str) -> JobSnapshot:
        try:
            snapshot = self._select_process(job_id).look_up_job(job_id)
        except (JobNotFound, SourceUnavailable) as process_error:
            try:
                return self.database.look_up_job(job_id)
            except (JobNotFound, SourceUnavailable) as store_error:
                raise _combine_errors(process_error, store_error) from None
        # The process has no later state for such a job, but the store may.
        if snapshot.state in (JobState.HANDED_OFF, JobState.FAILED):
            with suppress(JobNotFound, SourceUnavailable):
                row = self.database.get_row(job_id, unless_owned_by_enqueuer=True)
                if (stored := JobInfo.from_row(row)).state is not snapshot.state:
                    return stored.to_snapshot()
        return snapshot

    def apply_action(self, action: Action, target: str | None) -> bool:
        """Apply `action` in one process. Return False if the job had already ended."""
        process: JobSource = self._local
        if action is Action.CANCEL and target and not self._queue.has_name(target):
            process = self._select_process(target)
        is_shared = action in ACTIVE_JOB_ACTIONS and self._is_shared_name(target or "")
        results = self._apply_to_sources(process, action, target, is_shared=is_shared)
        errors = [result.error for result in results if result.error]
        if len(errors) == len(results):
            raise _combine_errors(*errors)
        return any(result.changed for result in results)

    def _is_shared_name(self, name: str) -> bool:
        """Return True if a local job has `name`, and jobs in other processes may have it too."""
        if self._store is None:
            return False
        if parse_process_id(name) is None and not self._queue.has_name(name):
            # A job that replaces others acquires its name when it leaves the command queue.
            self._queue.flush_commands()
        job = self._store.scheduler_adapter.find_name_holder(name)
        return job is not None and (job.spec.store == "always" or job.replaces_at is not None)

    def _select_process(self, id_or_name: str) -> JobSource:
        is_foreign_id = parse_process_id(id_or_name) not in (None, self._queue.ids.origin)
        if is_foreign_id and not (self._store and self._store.find(id_or_name)):
            return self._issuer
        return self._local

    def _apply_to_sources(
        self, processes: JobSource, action: Action, target: str | None, *, is_shared: bool
    ) -> list[ActionResult]:
        """Apply `action` in `processes`, and then in the store unless a process has applied it.

        `is_shared` means that `target` also exists outside `processes`, so both are updated.
        """
        if action in STORE_ACTIONS:
            return self.database.apply_action(action, target)
        try:
            results = processes.apply_action(action, target)
        except (JobNotFound, SourceUnavailable) as error:
            results = [ActionResult("process", str(error), error=error)]
        is_applied = any(result.changed for result in results)
        if is_applied and not is_shared:
            return results
        try:
            results += self.database.apply_action(action, target)
        except SourceUnavailable as error:
            results.append(ActionResult(STORE, f"was not updated. {error}", error=error))
        except JobNotFound:
            pass
        except InvalidJob:  # The only stored job with the name is running, so it cannot be locked.
            if not is_applied:
                raise
        return results

    # The commands and the admin, which reach every process on this host

    def broadcast_action(
        self, action: Action, target: str | None, *, of_all_users: bool = False
    ) -> list[ActionResult]:
        """Apply `action` in every process and in the store, and return the result from each."""
        if target is not None:
            target = parse_value(action, parse_name, target)
        elif action in ACTIVE_JOB_ACTIONS:
            expected = "id or name" if action is Action.CANCEL else "name"
            raise InvalidJob(f"{action} requires a job's {expected}.")
        is_for_preset = action in (Action.PAUSE, Action.RESUME)
        if is_for_preset and target and target not in self._peers.config.presets:
            presets = self._get_process_statuses(of_all_users).totals["presets"]
            if presets and target not in presets:
                raise InvalidJob(f"There is no preset {target!r}.{suggest_name(target, presets)}")
        # An id identifies one job, but a name, a pause or the gate also applies to other hosts.
        is_job_id = action in ACTIVE_JOB_ACTIONS and parse_process_id(target or "")
        processes = PeerSource(self._peers, of_all_users)
        return self._apply_to_sources(processes, action, target, is_shared=not is_job_id)

    def list_unpersisted_jobs(
        self, job_filter: JobFilter, *, of_all_users: bool = False
    ) -> JobList:
        if job_filter.state not in ("", *ACTIVE_FILTER_STATES):
            return JobList()
        return PeerSource(self._peers, of_all_users).list_jobs(job_filter)

    def get_job(self, id_or_name: str, *, of_all_users: bool = False) -> JobInfo:
        """Return the newest job that matches `id_or_name`."""
        # Query the processes first, so that their jobs are found while the store is unavailable.
        sources: list[JobSource] = [PeerSource(self._peers, of_all_users), self.database]
        for source in sources:
            if id_or_name and (jobs := source.list_jobs(JobFilter(search=id_or_name)).jobs):
                return jobs[0]
        raise JobNotFound(
            f"No job has the id or name {id_or_name[:80]!r}. "
            "It may have ended before it was persisted."
        )

    def get_status(
        self, *, of_all_users: bool = False, checks_writability: bool = False
    ) -> StatusReport:
        store = None
        if self._store is not None:
            store = self._store_status.read_status(
                self._store.config.poll_interval, checks_writability
            )
        return self._get_process_statuses(of_all_users, store)

    def _get_process_statuses(
        self, of_all_users: bool, store: StoreStatus | None = None
    ) -> StatusReport:
        processes, unresponsive_pids = [], []
        for pid, reply in self._peers.send_to_all("status", of_all_users=of_all_users):
            if isinstance(reply, OrdoqError):
                unresponsive_pids.append(pid)
            else:
                processes.append(cast(ProcessStatus, reply))
        return StatusReport(processes, unresponsive_pids, store)


def _combine_errors(*errors: OrdoqError) -> OrdoqError:
    """Return the first of `errors`, unless one is an outage, during which the job may exist."""
    if any(isinstance(error, SourceUnavailable) for error in errors[1:]):
        return SourceUnavailable(" ".join(map(str, errors)))
    return errors[0]
