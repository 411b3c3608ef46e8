"""Defers a job until the transactions that enclose its `enqueue()` call have committed."""

import itertools
import threading
from collections.abc import Callable, Sequence

from .._internals import db
from ..core.errors import InvalidJob
from ..core.queue import Queue
from ..core.records import JobRecord
from .connections import this_thread

_sequence_numbers = itertools.count(1)  # Orders commit hooks relative to savepoints.


class CommitHook:
    """A commit hook that releases a job.

    Django has no rollback hook, but it discards the commit hooks of a transaction that it rolls
    back. A `CommitHook` that is freed without having been called therefore cancels its job.
    """

    __slots__ = ("__weakref__", "_rollback_reference", "job", "sequence_number")

    def __init__(self, queue: Queue, job: JobRecord) -> None:
        self.job: JobRecord | None = job
        self.sequence_number = next(_sequence_numbers)
        self._rollback_reference = queue.hold_until_commit(job, self)

    # Both methods clear `self.job` last, so a call that a signal interrupts can safely be repeated.

    def __call__(self) -> None:
        if self.job is not None:
            self.job.queue.release_hold(self.job, self._rollback_reference)
            self.job = None

    def cancel_job(self) -> None:
        if self.job is not None:
            self.job.queue.roll_back_job(self.job, self._rollback_reference)
            self.job = None


class _PendingHooks(threading.local):
    hooks: Sequence[CommitHook] = ()  # The hooks of the commit whose hooks Django is running.


_pending = _PendingHooks()


class _TransactionTracker:
    """Tracks one connection's commits and savepoints, starting at its first `CommitHook`."""

    def __init__(self, connection: db.Connection) -> None:
        self._connection = connection
        # (id, sequence number) of each savepoint created after a commit hook, innermost last.
        # Savepoint ids can repeat.
        self._savepoints: list[tuple[str, int]] = []
        db.watch_transactions(
            connection,
            run_commit_hooks=self._run_commit_hooks,
            create_savepoint=self._create_savepoint,
            release_savepoint=self._release_savepoint,
            roll_back_savepoint=self._roll_back_savepoint,
        )

    def _run_commit_hooks(self, run_hooks: Callable[[], None]) -> None:
        outer_hooks, hooks = _pending.hooks, _list_job_hooks(self._connection)
        try:
            self._savepoints.clear()
            _pending.hooks = hooks or outer_hooks
            run_hooks()
        except BaseException:
            # Django skips the hooks after one that raises, but the data is already committed.
            for hook in hooks:
                hook()
            raise
        finally:
            _pending.hooks = outer_hooks

    def _create_savepoint(self, create: Callable[[], str]) -> str:
        savepoint_id = create()
        if db.has_commit_hooks(self._connection):
            self._savepoints.append((savepoint_id, next(_sequence_numbers)))
        else:
            self._savepoints.clear()
        return savepoint_id

    def _find_savepoint_index(self, savepoint_id: str) -> int | None:
        for index in reversed(range(len(self._savepoints))):
            if self._savepoints[index][0] == savepoint_id:
                return index
        return None

    def _release_savepoint(self, release: Callable[[str], None], savepoint_id: str) -> None:
        release(savepoint_id)
        del self._savepoints[self._find_savepoint_index(savepoint_id) or 0 :]

    def _roll_back_savepoint(self, roll_back: Callable[[str], None], savepoint_id: str) -> None:
        try:
            roll_back(savepoint_id)
        finally:  # If the savepoint rollback fails, the whole transaction is lost.
            index = self._find_savepoint_index(savepoint_id)
            sequence_number = 0 if index is None else self._savepoints[index][1]
            del self._savepoints[0 if index is None else index + 1 :]
            for hook in _list_job_hooks(self._connection):
                if hook.sequence_number > sequence_number:
                    hook.cancel_job()


def make_autocommit_error(alias: str) -> InvalidJob:
    return InvalidJob(
        f"Autocommit is off on the database {alias!r}, so Ordoq cannot tell when this transaction "
        "commits. Use atomic(), or enqueue after the commit with on_commit=False."
    )


def hold_until_commit(queue: Queue, job: JobRecord, connection: db.Connection) -> None:
    """Make `job` wait for the transaction of `connection`. This runs before admission, so that a
    signal cannot leave the job admitted with no hook to release it."""
    if job.spec.on_commit not in (True, connection.alias):
        return
    if not db.commits_on_exit(connection):
        raise make_autocommit_error(connection.alias)
    if not db.is_only_in_test_transaction(connection):
        if "ordoq_watch" not in vars(connection):
            vars(connection)["ordoq_watch"] = _TransactionTracker(connection)
        db.add_commit_hook(connection, CommitHook(queue, job))


def _list_job_hooks(connection: db.Connection) -> list[CommitHook]:
    return [hook for hook in db.list_commit_hooks(connection) if isinstance(hook, CommitHook)]


def list_uncommitted_jobs() -> list[JobRecord]:
    """Return the jobs that are waiting for the calling thread's transactions to commit."""
    # An earlier commit hook may be about to wait for one of these jobs.
    for hook in _pending.hooks:
        hook()
    jobs: dict[JobRecord, None] = {}
    for connection in this_thread.connections:
        for hook in _list_job_hooks(connection):
            if db.has_committed(connection):  # A signal kept Django from running the hooks.
                hook()
            elif hook.job is not None and not hook.job.is_terminal:
                jobs[hook.job] = None
    return list(jobs)


def simulate_test_transaction_end(connection: db.Connection) -> None:
    """Treat the exit of the outermost `atomic()` inside a `TestCase` as a commit or rollback,
    because `TestCase` itself never commits."""
    if db.is_only_in_test_transaction(connection) and (hooks := _list_job_hooks(connection)):
        db.remove_commit_hooks(connection, lambda hook: isinstance(hook, CommitHook))
        needs_rollback = connection.get_rollback()
        for hook in hooks:
            hook.cancel_job() if needs_rollback else hook()
