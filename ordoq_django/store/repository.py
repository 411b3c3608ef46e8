"""The store's queries. This module can be imported only after the models are loaded.

Every update of an active row is conditional on the row's expected state, so that two processes
cannot both apply it.
"""

import json
import socket
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

from django.db import IntegrityError, OperationalError, ProgrammingError, connections, transaction
from django.db.models import Case, Exists, F, Model, Q, QuerySet, SmallIntegerField, Subquery, When
from django.db.models.functions import Coalesce

from .._internals import db
from ..core.errors import ProcessDied
from ..core.ids import parse_process_id
from ..core.policy import Priority
from ..models import Controls, Lease, StoredJob, Turn
from ..serialization.class_paths import get_stored_path
from ..telemetry.tracebacks import release_frames
from . import statements
from .clock import Clock, DatabaseTime
from .payload import VERSION, is_unique_payload
from .persistence_records import (
    ACTIVE_STATES,
    MAX_ERRORS,
    RUNNING,
    WAITING,
    Change,
    Columns,
    build_error_record,
)
from .statements import MAX_BATCH_SIZE

NON_FAILURE_RETENTION = 3600.0
_MAX_COMBINED_CHANGES = 10
_MAX_TIMESTAMP = 1e300  # This excludes a malformed value: NaN, and text in SQLite, sort above it.
MAX_FAILED_JOBS = 10_000
FAILED, CANCELLED = "failed", "cancelled"
_NON_FAILURE_STATES = ("succeeded", CANCELLED, "handed_off")


class GlobalControls(NamedTuple):
    """The pause and gate state that an operator has set for the whole deployment."""

    paused: bool = False
    paused_presets: frozenset[str] = frozenset()
    gate: str | None = None


class PollResult(NamedTuple):
    controls: GlobalControls
    next_available_at: float | None
    has_expired_leases: bool
    needs_pruning: bool


@dataclass
class ClaimFilter:
    """Selects the jobs that a process claims."""

    includes_dedicated: bool = False
    presets: Collection[str] = ()  # Empty means all presets.
    excluded_presets: Collection[str] = ()
    excluded_load_errors: Collection[str] = ()

    def accepts(self, preset: str, is_dedicated: bool) -> bool:
        is_selected = not self.presets or preset in self.presets
        return is_selected and (self.includes_dedicated or not is_dedicated)


class JobRepository:
    def __init__(self, alias: str, owner: str, lease_duration: float, clock: Clock) -> None:
        self.alias = alias
        self._lease_duration = lease_duration
        self._clock = clock
        self._owner = owner
        self._vendor = connections[alias].vendor
        # The alias is explicit, so that no router sends a read to a replica.
        self.jobs = StoredJob.objects.using(alias)
        self.leases = Lease.objects.using(alias)
        self._controls = Controls.objects.using(alias)
        self._rate_limit_states = Turn.objects.using(alias)

    def atomic(self) -> AbstractContextManager[None]:
        return transaction.atomic(self.alias)

    def create_savepoint_if_needed(self) -> AbstractContextManager[None]:
        return self.atomic() if self.is_in_transaction() else nullcontext()

    def is_in_transaction(self) -> bool:
        return not transaction.get_autocommit(self.alias)

    def is_in_manual_transaction(self) -> bool:
        """Return True if autocommit is off, so that Django cannot report the commit."""
        return self.is_in_transaction() and not db.commits_on_exit(connections[self.alias])

    def begin_manual_transaction(self) -> None:
        """Outside a transaction, SQLite would commit when the outermost savepoint is released."""
        if self._vendor == "sqlite":
            db.begin_sqlite_transaction(connections[self.alias])

    def call_after_commit(self, func: Callable[[], object]) -> None:
        if self.is_in_manual_transaction():
            func()
        else:
            transaction.on_commit(func, self.alias, robust=True)

    def find_size_error(self, payload: str) -> str | None:
        return statements.find_size_error(self.alias, payload)

    def has_tables(self) -> bool:
        """Return False if a table or a column is missing, as before `migrate`."""
        # Introspection is not used: under django-tenants it lists only the tenant's tables.
        try:
            with self.create_savepoint_if_needed():
                self.jobs.filter(pk="").first()
        except (OperationalError, ProgrammingError) as error:
            release_frames(error)
            with connections[self.alias].cursor() as cursor:
                # This raises if the database itself is unavailable.
                cursor.execute("SELECT 1")
            return False
        return True

    # Jobs owned by this process

    def renew_lease(self, unconfirmed_from: float | None) -> bool:
        """Renew or create the lease. Return False if another process may have changed its jobs."""
        renewal = statements.build_lease_renewal(
            self._vendor, self._owner, self._lease_duration, unconfirmed_from
        )
        if statements.execute_statement(self.alias, renewal):
            return True
        lease_columns = {
            "expires_at": DatabaseTime() + self._lease_duration,
            "unconfirmed_from": unconfirmed_from,
        }
        if not self.leases.filter(owner=self._owner).update(has_news=False, **lease_columns):
            self.leases.create(owner=self._owner, host=socket.gethostname()[:64], **lease_columns)
        return False

    def confirm_rows(self) -> None:
        self.leases.filter(owner=self._owner).update(unconfirmed_from=None)

    def end_lease(self) -> None:
        """Delete the lease. If it still owns jobs, expire it instead, so they are recovered."""
        lease = self.leases.filter(owner=self._owner)
        if self.jobs.filter(owner=self._owner).exists():
            lease.update(expires_at=0)
        else:
            lease.delete()

    def insert_jobs(self, rows: Sequence[Columns], *, may_exist: bool = False) -> None:
        existing = self.fetch_job_states(row["id"] for row in rows) if may_exist else {}
        if new_rows := [row for row in rows if row["id"] not in existing]:
            statements.insert_rows(self.alias, new_rows)

    def delete_job(self, job_id: str) -> None:
        self.jobs.filter(pk=job_id).only("pk").delete()

    def release_name(self, job_id: str) -> None:
        self.jobs.filter(pk=job_id).update(unique_name_hash=None)

    def find_name_holder(self, name_hash: str) -> str:
        return (
            self.jobs.filter(unique_name_hash=name_hash).values_list("pk", flat=True).first() or ""
        )

    def update_jobs(self, ids: Sequence[str], changes: Columns, *, is_unclaimed: bool) -> bool:
        """Update the rows in `ids`. Return True if this process still owned all of them."""
        updates = (
            self._build_update(Change(batch, changes, is_unclaimed))
            for batch in batched(ids, MAX_BATCH_SIZE, strict=False)
        )
        row_count = sum(statements.execute_statement(self.alias, update) for update in updates)
        return row_count == len(ids)

    def _build_update(self, change: Change) -> statements.Statement:
        ids, columns, is_unclaimed = change
        if columns.get("state", WAITING) not in ACTIVE_STATES:
            columns = columns | {"ended_at": self._clock.time()}
        elif columns.get("state") == RUNNING and "attempts" in columns:
            columns = columns | {"started_at": self._clock.time()}
        elif columns.get("owner") == "":
            columns = {"available_at": columns.get("due_at", statements.ROW_DUE_AT)} | columns
        return statements.build_update(self._owner, ids, columns, is_unclaimed)

    @property
    def supports_combined_write(self) -> bool:
        return self._vendor == "postgresql"

    def renew_and_update(self, changes: Sequence[Change]) -> list[bool] | None:
        """Renew the lease and apply `changes` in one statement. Return each change's success.

        Return None, having written nothing, if `changes` is too large or the lease is missing or
        has `has_news` set.
        """
        if len(changes) > _MAX_COMBINED_CHANGES or any(
            len(change.ids) > MAX_BATCH_SIZE for change in changes
        ):
            return None
        renewal = statements.build_lease_renewal(
            self._vendor, self._owner, self._lease_duration, None
        )
        is_renewed, *counts = statements.execute_combined(
            self.alias, renewal, [*map(self._build_update, changes)]
        )
        results = [count == len(change.ids) for count, change in zip(counts, changes, strict=True)]
        return results if is_renewed else None

    def start_exclusive_job(
        self, job_id: str, name_hash: str, replaces_at: float, attempt: int
    ) -> bool:
        """Start a replacing job, unless another job with the same name is running or is newer.

        A job is superseded only before its first attempt, so some job starts after the last
        enqueue.
        """
        same_name_jobs = self.jobs.filter(name_hash=name_hash, state__in=ACTIVE_STATES).exclude(
            pk=job_id
        )
        duplicates = list(
            same_name_jobs.values_list("pk", "state", "replaces_at", "unique_name_hash")
        )
        waiting = {
            pk: enqueued_at
            for pk, state, enqueued_at, _ in duplicates
            if state == WAITING and enqueued_at is not None
        }
        if attempt == 1 and any(
            (enqueued_at, pk) > (replaces_at, job_id) for pk, enqueued_at in waiting.items()
        ):
            self.cancel_jobs(Q(pk=job_id))
            return False
        if any(is_holder for *_, is_holder in duplicates):
            return False
        changes = {"state": RUNNING, "attempts": attempt, "unique_name_hash": name_hash}
        try:
            if not self.update_jobs([job_id], changes, is_unclaimed=False):
                return False
        except IntegrityError:  # Another process acquired the name first.
            return False
        for older_id in [pk for pk, enqueued_at in waiting.items() if enqueued_at <= replaces_at]:
            self.cancel_jobs(Q(pk=older_id, state=WAITING))
        return True

    def release_unknown_claims(self, known_ids: Collection[str]) -> None:
        owned_ids = self.jobs.filter(owner=self._owner, state=WAITING).values_list("pk", flat=True)
        orphaned_ids = [job_id for job_id in owned_ids if job_id not in known_ids]
        self.update_jobs(orphaned_ids, {"owner": ""}, is_unclaimed=False)

    def fetch_job_states(self, ids: Iterable[str]) -> dict[str, Any]:
        fields = ("id", "state", "owner", "locked", "attempts")
        return {
            row.id: row
            for batch in batched(ids, MAX_BATCH_SIZE, strict=False)
            for row in self.jobs.filter(pk__in=batch).values_list(*fields, named=True)
        }

    # Jobs without an owner

    def _select_claimable_jobs(self, claim_filter: ClaimFilter) -> QuerySet[StoredJob]:
        # Django compiles `dedicated=False` to `NOT dedicated`, which uses no index, so use `in`.
        dedicated_values = [False, True] if claim_filter.includes_dedicated else [False]
        jobs = self.jobs.filter(
            owner="", state=WAITING, dedicated__in=dedicated_values, locked=False
        )
        jobs = jobs.filter(version__lte=VERSION)
        jobs = jobs.filter(preset__in=claim_filter.presets) if claim_filter.presets else jobs
        return jobs.exclude(preset__in=claim_filter.excluded_presets).exclude(
            load_error__in=list(claim_filter.excluded_load_errors)
        )

    def fetch_poll_result(self, claim_filter: ClaimFilter, keep_failed: float) -> PollResult:
        """Run one query, in which each subquery reads only one end of an index."""
        earliest = (
            self._select_claimable_jobs(claim_filter)
            .filter(available_at__lt=_MAX_TIMESTAMP)
            .order_by("available_at")
            .values("available_at")[:1]
        )
        stale = {
            f"stale_{state}": Subquery(jobs.order_by("ended_at").values("ended_at")[:1])
            for state, jobs in self._select_expired_jobs(keep_failed).items()
        }
        has_expired_leases = Exists(self.leases.filter(expires_at__lt=DatabaseTime()))
        query = self._controls.filter(pk=1).annotate(
            next_available_at=Subquery(earliest), has_expired_leases=has_expired_leases, **stale
        )
        if not (rows := list(query.all())):
            self._controls.get_or_create(pk=1)
            rows = list(query.all())
        row: Any = rows[0]
        needs_pruning = any(getattr(row, name) is not None for name in stale)
        return PollResult(
            _parse_controls(row), row.next_available_at, row.has_expired_leases, needs_pruning
        )

    def claim_jobs(self, claim_filter: ClaimFilter, count: int, *, by_age: bool) -> list[StoredJob]:
        claimable = self._select_claimable_jobs(claim_filter).filter(
            available_at__lte=self._clock.time()
        )
        order = ("available_at",) if by_age else ("priority", "available_at")
        with self.atomic():
            # This no-op update locks the lease row.
            if not self.leases.filter(owner=self._owner).update(has_news=F("has_news")):
                return []
            candidates = self.lock_rows(claimable).order_by(*order)
            ids = list(candidates.values_list("pk", flat=True)[:count])
            claimable.filter(pk__in=ids).update(owner=self._owner)
            return list(self.jobs.filter(pk__in=ids, owner=self._owner).order_by(*order))

    def clear_dedicated_flag(self, dedicated_presets: Collection[str]) -> None:
        """Let servers claim the jobs of the presets that are no longer dedicated."""
        jobs = self.jobs.filter(owner="", state=WAITING, dedicated__in=[True])
        if (stale_jobs := jobs.exclude(preset__in=dedicated_presets)).exists():
            stale_jobs.update(dedicated=False)

    def lock_rows[M: Model](self, rows: QuerySet[M]) -> QuerySet[M]:
        """Lock `rows`, skipping locked ones so that an unresponsive process blocks no other."""
        can_skip = connections[self.alias].features.has_select_for_update_skip_locked
        return rows.select_for_update(skip_locked=can_skip)

    def recover_expired_leases(self) -> list[StoredJob]:
        """Release the jobs of expired leases, and return those that failed permanently."""
        expired, failed = self.leases.filter(expires_at__lt=DatabaseTime()), []
        for owner in list(expired.values_list("owner", flat=True)):
            with self.atomic():
                lease = expired.filter(owner=owner)
                # The lease was renewed, or another process is recovering it.
                if self.lock_rows(lease).first() is None:
                    continue
                # Compare in SQL: with `extra_float_digits = 0`, PostgreSQL rounds returned floats.
                unconfirmed_from = Subquery(lease.values("unconfirmed_from"))
                self.jobs.filter(owner=owner, state=WAITING, saved_at__gte=unconfirmed_from).update(
                    state=RUNNING, attempts=F("attempts") + 1
                )
                lease.delete()
                for job in self.jobs.filter(owner=owner, state=RUNNING).defer("payload"):
                    if self._record_crashed_attempt(job):
                        failed.append(job)
                self.jobs.filter(owner=owner).update(owner="", available_at=F("due_at"))
        return failed

    def _record_crashed_attempt(self, job: StoredJob) -> bool:
        is_out_of_retries = job.attempts - job.deferrals > job.retries
        running = self.jobs.filter(pk=job.pk, state=RUNNING)
        changes: Columns = {"state": WAITING, "priority": int(Priority.RETRY)}
        if job.replaces_at is not None:
            changes["unique_name_hash"] = None
        # The process that claims the job fails it and calls its `on_failure` hook.
        if is_out_of_retries and job.has_on_failure:
            running.update(**changes)
            return False
        if is_out_of_retries:
            changes = {"state": FAILED, "ended_at": self._clock.time(), "unique_name_hash": None}
        error_record = build_error_record(
            job.attempts, self._clock.time(), get_stored_path(ProcessDied), str(ProcessDied())
        )
        errors = [*job.load_errors(), error_record][-MAX_ERRORS:]
        return bool(running.update(errors=json.dumps(errors), **changes)) and is_out_of_retries

    # Rate limits. These use no transaction, because an unresponsive process that held a row lock
    # would block the whole preset.

    def fetch_next_permit(self, preset_hash: str) -> tuple[float, float]:
        """Return the due time of the next permit and the database's current time."""
        state_query = self._rate_limit_states.filter(pk=preset_hash).values_list(
            "due_at", DatabaseTime()
        )
        if (row := state_query.first()) is None:
            self._rate_limit_states.get_or_create(pk=preset_hash)
            row = state_query.get()
        return row[0] / 1e6, row[1]

    def acquire_permit(self, preset_hash: str, expected_due_at: float, next_due_at: float) -> bool:
        state_query = self._rate_limit_states.filter(
            pk=preset_hash, due_at=round(expected_due_at * 1e6)
        )
        return bool(state_query.update(due_at=round(next_due_at * 1e6)))

    def delay_next_permit(self, preset_hash: str, seconds: float) -> None:
        self._rate_limit_states.filter(pk=preset_hash).update(
            due_at=F("due_at") + round(seconds * 1e6)
        )

    # Terminal jobs

    def _select_expired_jobs(self, keep_failed: float) -> dict[str, QuerySet[StoredJob]]:
        retention_by_state = dict.fromkeys(_NON_FAILURE_STATES, NON_FAILURE_RETENTION)
        retention_by_state[FAILED] = keep_failed
        now = self._clock.time()
        return {
            state: self.jobs.filter(state=state, ended_at__lt=now - seconds)
            for state, seconds in retention_by_state.items()
        }

    def prune_jobs(self, keep_failed: float) -> bool:
        """Delete one batch of each category of expired rows. Return True if more may remain."""
        excess_failures = self.jobs.filter(state=FAILED).order_by("-ended_at")[MAX_FAILED_JOBS:]
        has_more = False
        for jobs in (*self._select_expired_jobs(keep_failed).values(), excess_failures):
            if ids := list(jobs.values_list("pk", flat=True)[:MAX_BATCH_SIZE]):
                self.jobs.filter(pk__in=ids).exclude(state__in=ACTIVE_STATES).only("pk").delete()
                has_more |= len(ids) == MAX_BATCH_SIZE
        return has_more

    def has_waiting_count(self, count: int) -> bool:
        return self.jobs.filter(state=WAITING)[count - 1 : count].exists()

    # Jobs of any owner

    def get_job(self, job_id: str) -> StoredJob | None:
        is_valid_id = job_id.isascii() and job_id.isprintable()
        return self.jobs.filter(pk=job_id).first() if is_valid_id else None

    def update_active_jobs(self, condition: Q, changes: Columns) -> list[str]:
        """Update the active jobs that match `condition`, then notify and return their owners."""
        jobs = self.jobs.filter(condition, state__in=ACTIVE_STATES)
        # A `store="always"` job is queued in the process that enqueued it, and has no owner until
        # it starts.
        owners = [
            owner or parse_process_id(pk) or "" for pk, owner in jobs.values_list("pk", "owner")
        ]
        if not (owners and jobs.update(**changes)):
            return []
        # Update the leases after the commit. Otherwise the caller's transaction would hold their
        # row locks and block every write by those owners.
        self.call_after_commit(lambda: self.leases.filter(owner__in=owners).update(has_news=True))
        return owners

    def cancel_jobs(self, condition: Q) -> list[str]:
        changes = {"state": CANCELLED, "ended_at": self._clock.time(), "payload": "", "owner": ""}
        return self.update_active_jobs(condition, changes | {"unique_name_hash": None})

    def retry_jobs(self, ids: Sequence[str]) -> int:
        """Requeue failed jobs that have a payload and no name conflict. Return their count."""
        now = self._clock.time()
        changes: Columns = {"state": WAITING, "attempts": 0, "ended_at": None, "locked": False}
        changes |= {"deferrals": 0, "due_at": now, "available_at": now}
        # A row written by the previous release has no `original_priority`, and an automatic retry
        # overwrote its `priority`.
        fallback = Case(
            When(priority=Priority.RETRY, then=int(Priority.NORMAL)),
            default="priority",
            output_field=SmallIntegerField(),
        )
        changes["priority"] = Coalesce("original_priority", fallback)
        failed = self.jobs.filter(pk__in=ids, state=FAILED).exclude(payload="")
        count = failed.filter(name_hash=None).update(**changes)
        for job_id in list(failed.exclude(name_hash=None).values_list("pk", flat=True)):
            for job in (job_query := self.jobs.filter(pk=job_id, state=FAILED)):
                unique_name_hash = job.name_hash if is_unique_payload(job.payload) else None
                with suppress(IntegrityError), self.atomic():
                    count += job_query.update(unique_name_hash=unique_name_hash, **changes)
        return count

    def discard_jobs(self, ids: Sequence[str]) -> int:
        return self.jobs.filter(pk__in=ids, state=FAILED).only("pk").delete()[0]

    def fetch_controls(self) -> GlobalControls:
        row = self._controls.filter(pk=1).first()
        return GlobalControls() if row is None else _parse_controls(row)

    def check_writable(self) -> None:
        """Raise if the database is read-only. The update matches no row."""
        self._controls.filter(pk=0).update(paused=False)

    def update_controls(self, transform: Callable[[GlobalControls], GlobalControls]) -> None:
        """Replace the controls with `transform(current_controls)`, under a row lock."""
        self._controls.get_or_create(pk=1)
        with self.atomic():
            # This no-op update locks the row.
            self._controls.filter(pk=1).update(paused=F("paused"))
            controls = transform(_parse_controls(self._controls.get(pk=1)))
            self._controls.filter(pk=1).update(
                paused=controls.paused,
                paused_presets=json.dumps(sorted(controls.paused_presets)),
                gate=None if controls.gate is None else json.dumps(controls.gate),
            )


def _parse_controls(row: Controls) -> GlobalControls:
    gate = None if row.gate is None else json.loads(row.gate)
    return GlobalControls(row.paused, frozenset(json.loads(row.paused_presets)), gate)
