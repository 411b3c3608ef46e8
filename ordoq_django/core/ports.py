"""The interfaces between the queue, its executors and the surrounding framework."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from threading import Thread
from typing import Any, Protocol

from .calls import Call
from .errors import StackFrame
from .records import Attempt, Event, JobRecord, Outcome, StartDenied

LOOP_BLOCKED_THRESHOLD = 1.0  # Seconds without a probe response before a loop counts as blocked.


class WorkSource[W](Protocol):
    """A `Pool` of attempts or a `CallQueue` of calls. Its methods run under the lock."""

    is_enabled: bool  # False until the source has had work. Until then it needs no thread.

    @property
    def running(self) -> Collection[W]: ...

    @property
    def stuck(self) -> Collection[W]:
        """The work that has timed out or been cancelled, and has not returned."""

    @property
    def backlog(self) -> int:
        """The number of pending and running work items. Only this may be read without the lock."""

    def has_ready_work(self) -> bool: ...

    def count_required_threads(self, max_stuck: int) -> int: ...

    def start_next(self, now: float, thread: int) -> W | None: ...

    def finish(self, work: W, outcome: Outcome, now: float, /) -> None: ...


class Executor(Protocol):
    """Runs the work of one `WorkSource` in the background."""

    @property
    def source(self) -> WorkSource[Any]: ...

    def count_missing_threads(self) -> int: ...

    def start_threads(self) -> Iterable[Thread]:
        """Start the missing threads, outside the lock, and yield those that must be joined."""

    def wake_worker(self) -> None:
        """Wake an idle worker if `source` has work that can start. Called under the lock."""

    def stop_threads(self) -> None:
        """Tell the threads to exit once they are idle. Called under the lock."""


class EventLoop(Protocol):
    thread: int

    @property
    def is_blocked(self) -> bool: ...

    def send_probe(self) -> None:
        """Start checking whether the loop is blocked. Safe under the lock."""

    def call_soon(self, func: Callable[[], object], /) -> None:
        """Schedule `func` on the loop. Safe from any thread and under the lock."""

    def start(self, attempt: Attempt, on_finish: Callable[[Attempt, Outcome], None]) -> None:
        """Start `attempt`. This method and, later, `on_finish` run on the loop's thread."""

    def interrupt(self, attempt: Attempt) -> None:
        """Cancel the coroutine of `attempt`. Called under the lock."""


class Runner(Protocol):
    """Sets up the environment for user code and calls it."""

    def run(self, attempt: Attempt) -> Outcome:
        """Call the job's function. Never raises."""

    def run_call(self, call: Call) -> Outcome:
        """Call `call.func`. Never raises."""

    def run_inline(self, work: Any) -> Outcome:
        """Run an `Attempt` or a `Call` on a thread that is not Ordoq's."""

    def get_event_loop(self) -> EventLoop:
        """Return an event loop that is not blocked."""

    def stop_sync_threads(self) -> list[Thread]:
        """Tell the threads that serve async jobs' sync calls to exit, and return them."""

    def mark_waiting(self) -> AbstractContextManager[object]:
        """Return a context manager to enter while a job's thread waits for the queue."""

    def capture_stack(self, attempt: Attempt) -> Sequence[StackFrame]:
        """Return the current stack trace of the attempt's function. Called under the lock."""

    def list_uncommitted_jobs(self) -> list[JobRecord]:
        """Return the jobs that wait for the calling thread's transactions to commit."""

    def guard_transactions(self) -> AbstractContextManager[object]:
        """Raise if a job that runs in this block aborts a transaction of the calling thread."""

    def is_in_transaction(self) -> bool: ...

    async def call_in_sync_thread(self, func: Callable[[], None]) -> None:
        """Call `func` on the thread that holds the transactions of the calling coroutine."""

    def is_ready(self) -> bool:
        """Return True if the application is initialized enough to run jobs."""

    def wait_until_ready(self) -> None: ...

    def enter_thread_scope(self) -> AbstractContextManager[object]:
        """Return a context manager that spans the lifetime of a thread that runs user code."""

    def needs_connection_reset(self) -> bool:
        """Return True if the calling thread has connections that it should not keep while idle."""

    def reset_connections(self) -> None: ...


class EventDispatcher(Protocol):
    """Delivers events. It is never called under the lock, and raises only signal exceptions."""

    dropped_call_count: int  # Calls skipped because a handler or receiver was hung.

    @property
    def progress(self) -> int:
        """A counter that increases whenever a handler or a receiver returns."""

    def dispatch_event(self, event: Event) -> None: ...

    def flush_to_streams(self, events: Sequence[Event]) -> None:
        """Write `events` to file and console handlers only."""

    def begin_shutdown(self) -> None:
        """Limit each handler's time, so that none uses up the rest of the shutdown."""

    def is_debug_enabled(self) -> bool: ...

    def is_info_enabled(self) -> bool: ...

    def dispatch_queue_event(self, name: str, **details: object) -> None: ...

    def dispatch_control_event(self, operation: str, result: str) -> None: ...


class SignalGuard(Protocol):
    """Calls `func`, and defers signals that would raise in it until it returns."""

    def __call__[T](self, func: Callable[[], T], /) -> T: ...


class JobStore(Protocol):
    """Persists jobs that are older than one second."""

    problem: str | None  # The reason why the store is unavailable, or None.

    def notify_new_jobs(self) -> None:
        """Signal that `list_active_jobs()` may return new jobs. Called under the lock."""

    def record_failure(self, event: Event) -> None:
        """Record a failure of a job whose `persistence` is None. Called under the lock."""

    def request_start(self, job: JobRecord) -> StartDenied | None:
        """Return None if `job` may start. Called on the thread that is about to run it."""

    def find(self, job_id: str) -> JobRecord | None: ...

    def cancel(self, job_id: str) -> bool:
        """Cancel a job that was released to the store. May block the calling thread."""

    def request_poll(self) -> None:
        """Request a poll, because another process has changed rows that may affect this one."""

    def flush(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for pending writes. Return True if all were written."""

    def report_unpersisted_changes(self) -> None: ...
