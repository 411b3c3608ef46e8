"""Internal records of tasks, jobs, attempts and events."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import Context
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Final, Literal, Protocol

from .ids import Ids
from .policy import Rate

type Progress = tuple[float, float | None]  # (done, total); total is None if unknown.

# Each kind has its own executor and slots. An external job ("guest") is stored by another backend
# and runs in this process.
type Kind = Literal["task", "async", "guest", "callback"]
TASK: Final = "task"
ASYNC: Final = "async"  # A pool kind only: the pool's jobs have the kind TASK.
EXTERNAL: Final = "guest"
CALLBACK: Final = "callback"

STORE: Final = "store"  # The `result_value` of a job that was released to the store.

# Shared defaults for all jobs. They must never be mutated.
NO_KWARGS: dict[str, Any] = {}
NO_CONTEXT = Context()


def remove_item[T](items: tuple[T, ...], excluded: object) -> tuple[T, ...]:
    return tuple([item for item in items if item is not excluded])


class JobState(StrEnum):
    UNCOMMITTED = "uncommitted"
    QUEUED = "queued"
    DELAYED = "delayed"
    LOCKED = "locked"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DROPPED = "dropped"
    HANDED_OFF = "handed_off"


_TERMINAL_STATES = frozenset(
    (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED, JobState.DROPPED, JobState.HANDED_OFF)
)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class TaskSpec:
    """A task with all options resolved, shared by the task's jobs."""

    func: Callable[..., Any]
    path: str
    preset: str
    priority: int
    timeout: float
    kind: Kind = TASK
    on_loop: bool = False  # Attempts run on the event loop and occupy no thread.
    precedence: int = 0  # Orders jobs within one priority, higher first.
    timeout_advice: str = ""
    retries: int = 0
    backoff: float = 0.0
    retry_on: Callable[[Any], object] | None = None
    retries_timeouts: bool = True
    rate: Rate | None = None  # The preset's rate limit.
    on_duplicate: Literal["raise", "ignore", "replace"] = "raise"
    needs_name: bool = False  # `using()` set `on_duplicate`, which has no effect without a name.
    on_commit: bool | str = True
    callback: Callable[[str], object] | None = None
    on_failure: Callable[..., object] | None = None
    forwarding_target: ForwardingTarget | None = None
    runs_locally: bool = True  # If False, every job is sent to `forwarding_target`.
    store: Literal["auto", "always", "never"] = "auto"
    dedicated: bool = False  # Only `ordoq_worker` runs the task's jobs.
    # For a `django.tasks` task, the `using()` options that another process needs besides `path`.
    task_reference: Mapping[str, Any] | None = None
    # Why another process cannot load the task, or None if it can.
    unserializable_reason: str | None = "it is not a task"
    aliases: tuple[str, ...] = ()  # The values of `path` in earlier releases.
    # The options from `using()`, as JSON. A stored job gets the others from the code that runs it.
    stored_options: Mapping[str, Any] = field(default_factory=dict)
    listed_variables: frozenset[object] = frozenset()  # The context variables in ORDOQ_CONTEXT.
    # Derived from the fields above, to avoid recomputing them for each job:
    pool: Kind = field(init=False)
    bucket_key: str = field(init=False)  # Jobs with equal keys are ordered only by age.
    is_callback: bool = field(init=False)
    has_callbacks: bool = field(init=False)
    has_admission_rules: bool = field(init=False)

    def __post_init__(self) -> None:
        set_field = object.__setattr__
        set_field(self, "pool", ASYNC if self.on_loop else self.kind)
        set_field(self, "bucket_key", f"{self.priority} {self.precedence} {self.preset}")
        set_field(self, "is_callback", self.kind == CALLBACK)
        set_field(self, "has_callbacks", self.callback is not None or self.on_failure is not None)
        is_durable = self.store == "always" or self.forwarding_target is not None
        set_field(self, "has_admission_rules", is_durable or self.has_callbacks or self.needs_name)


class JobRecord:
    """One job. After `submit_job()`, its fields change only under the queue's lock."""

    # Attributes that are read for every job have slots. The others have class-level defaults, which
    # cost nothing until they are set.
    __slots__ = (
        "__dict__",
        "args",
        "attempt",
        "attempts",
        "bucket",
        "context",
        "error",
        "has_containers",
        "kwargs",
        "locked",
        "name",
        "next",
        "observers",
        "originals",
        "pending_commits",
        "persistence",
        "previous",
        "priority",
        "progress",
        "propagated",
        "queue",
        "queue_sequence",
        "ready_at",
        "result_value",
        "sequence_number",
        "spec",
        "state",
    )

    sequence_number: int  # Assigned at admission.
    queue_sequence: int  # Breaks ties in `ready_at`.
    # Set in a terminal state: the return value, the exception, or the reason for having neither.
    result_value: Any
    # While the job is queued: its `PriorityBucket` and its neighbors in that bucket.
    bucket: Any
    next: JobRecord | None
    previous: JobRecord | None

    cached_id: str | None = None
    handle: Callable[[], Any] | None = None  # A weak reference to the enqueuer's `Job`.
    has_delay = False
    # Weak references to the model instances in the arguments, with their primary keys at enqueue.
    captured_keys: Sequence[tuple[Any, Any]] = ()
    is_continuation = False  # The job continues an admitted job, so it is never rejected.
    needs_unique_key = False  # The job acquires its name only after its commit.
    enqueued_by = 0  # For a named job, the id of the enqueuing thread.
    replaces_at: float | None = None  # The enqueue time, if the job replaces its duplicates.
    blocked_duplicates: tuple[JobRecord, ...] = ()  # Jobs that wait for this job's name.
    successor: JobRecord | None = None  # The job that superseded this one.
    # The sequence number of the first job that this one superseded.
    original_sequence_number: int | None = None
    # If True, each start waits until the row is marked as running. This outlives `persistence`.
    may_have_row = False
    is_sending = False  # The forwarding target may already have received the job.
    denied_start_count = 0  # Denied starts or failed forwards since the last attempt.
    deferrals = 0  # Attempts that raised `Retry`. They do not count against `retries`.
    callback: JobRecord | None = None  # The job that calls `spec.callback` or `spec.on_failure`.

    def __init__(
        self, queue: QueueProtocol, spec: TaskSpec, args: tuple[Any, ...], ready_at: float
    ) -> None:
        self.queue = queue
        self.spec = spec
        self.args = args
        self.kwargs = NO_KWARGS
        self.has_containers = False  # The task could mutate arguments that are needed later.
        self.originals: Any = None  # Copies of `args` and `kwargs`, if `has_containers`.
        self.context = NO_CONTEXT  # The enqueuer's context variables.
        self.propagated: Any = None  # Other state that the runner propagates from the enqueuer.
        self.name: str | None = None
        self.pending_commits: tuple[object, ...] = ()  # Holds that keep the job from starting.
        self.locked = False
        self.ready_at = ready_at  # When the job became, or will become, runnable.
        self.priority = spec.priority  # Promotions and retries change the priority.
        self.state: JobState | None = None  # None until the job has been scheduled.
        self.attempts = 0
        # A running attempt, or a timed-out one that has not returned.
        self.attempt: Attempt | None = None
        self.progress: Progress | None = None
        self.error: BaseException | None = None  # The last attempt's exception, until finalization.
        self.observers: tuple[Observer, ...] = ()
        self.persistence: PersistenceRecord | None = None

    @property
    def id(self) -> str:
        if self.cached_id is None:
            self.cached_id = self.queue.ids.format_id(self.sequence_number)
        return self.cached_id

    @property
    def is_terminal(self) -> bool:
        return self.state in _TERMINAL_STATES

    @property
    def is_being_forwarded(self) -> bool:
        return self.state is JobState.QUEUED and self.sequence_number in self.queue.outbound

    @property
    def is_released_to_store(self) -> bool:
        return self.state is JobState.HANDED_OFF and self.result_value == STORE

    @property
    def needs_start_permission(self) -> bool:
        """True if the store must confirm each start of the job."""
        is_replacing = self.name is not None and self.replaces_at is not None
        return self.persistence is not None or self.spec.rate is not None or is_replacing

    @property
    def has_attempts_left(self) -> bool:
        return self.attempts - self.deferrals <= self.spec.retries


class Attempt:
    """One execution of a job."""

    __slots__ = (
        "__dict__",
        "deadline",
        "interruption",
        "job",
        "number",
        "started_at",
        "thread",
        "wait_seconds",
    )

    # Copied from the job, which may be finalized before the attempt returns.
    propagated: Any = None
    coroutine: Any = None  # Set while an async function runs.
    sync_thread: int | None = None  # The id of the thread that runs an async attempt's sync call.
    touched_timeout: float | None = None
    retry_at: float  # After a failure, the retry time based on backoff alone.
    # Called under the lock on interruption, so each callback may only signal another thread.
    on_interrupt: tuple[Callable[[], object], ...] = ()
    interrupt_delivered = False  # The interruption has been raised in the function.
    was_interrupted = False  # The interruption prevented some of the function's work.

    def __init__(self, job: JobRecord, now: float, thread: int) -> None:
        self.job = job
        self.number = job.attempts = job.attempts + 1
        self.thread = thread  # The id of the thread that runs the attempt.
        self.started_at = now
        self.wait_seconds = now - job.ready_at
        self.deadline = now + job.spec.timeout
        self.interruption: str | None = None  # The reason why the queue abandoned the attempt.

    @property
    def timeout(self) -> float:
        return self.touched_timeout or self.job.spec.timeout


class Success:
    __slots__ = ("has_listeners", "value")

    def __init__(self, value: object, has_listeners: bool) -> None:
        self.value = value
        # True if a log handler or receiver listens for successes.
        self.has_listeners = has_listeners


@dataclass(frozen=True, slots=True)
class Failure:
    error: BaseException
    retry_after: float | None  # None if the job has failed permanently.
    is_exhausted: bool = False  # The failure is permanent only because no retries remain.


@dataclass(frozen=True, slots=True)
class Snooze:
    """The task raised `Retry` to run again after `delay` seconds."""

    delay: float


@dataclass(frozen=True, slots=True)
class StartDenied:
    """The store denied the start, so the attempt is not counted."""

    retry_after: float | None = None  # Set if the preset's rate limit caused the denial.


# The result of an attempt. It is computed outside the lock, and the scheduler only applies it.
type Outcome = Success | Failure | Snooze | StartDenied


@dataclass(slots=True, eq=False)
class Event:
    """An event, with copies of the job's fields that may change before it is reported."""

    name: str
    details: Mapping[str, object]
    job: JobRecord | None = None  # None for a queue-level event.
    context: Context | None = None
    propagated: Any = None
    attempts: int = 0
    error: BaseException | None = None
    # Wait and run seconds of the attempt that this event started or finished, if any:
    wait_seconds: float | None = None
    run_seconds: float | None = None
    # Queue gauges at the time of the event:
    depth: int = 0
    in_flight: int = 0
    is_summarized: bool = False  # A summary covers the event, so it is not logged as an error.
    has_listeners: bool = True  # If False, only `deferred_calls` are run.
    deferred_calls: tuple[Callable[[], object], ...] = ()


class Observer(Protocol):
    """Is notified when a job starts, is retried or finishes."""

    def handle_event(self, event: Event) -> Callable[[], object] | None:
        """Handle `event` under the lock. Return any work that may block or call user code."""


class PersistenceRecord(Protocol):
    """The store's state for one job."""

    has_row: bool  # Only a job that has a row can be released to another process.

    def can_start(self) -> bool:
        """Confirm the start, outside the lock, on the thread that will run or send the job."""


class ForwardingTarget(Protocol):
    """A durable backend to which jobs can be forwarded."""

    alias: str

    def prepare_job(self, job: JobRecord, delayed: bool) -> None:
        """Convert the job's arguments as the backend would, or raise `InvalidJob`."""

    def send(self, job: JobRecord, propagated: Any, delay: float) -> str:
        """Enqueue `job` in the backend and return the backend's id for it."""


class QueueProtocol(Protocol):
    """The queue methods that a job handle and a running task may call."""

    ids: Ids
    clock: Callable[[], float]
    is_discarded: bool
    outbound: Mapping[int, JobRecord]  # The jobs to forward, by sequence number.

    def flush_commands(self) -> None: ...

    def dispatch(self, job: JobRecord | None = None) -> None: ...

    def cancel(self, target: JobRecord | str) -> bool: ...

    def wait_for_job(self, job: JobRecord, timeout: float | None) -> bool: ...

    async def await_terminal(self, job: JobRecord) -> None: ...

    def release_hold(self, job: JobRecord, hold: object) -> None: ...

    def roll_back_job(self, job: JobRecord, hold: object) -> None: ...

    def expire_attempts(self) -> None: ...

    def touch_attempt(
        self, attempt: Attempt, timeout: float | None, progress: Progress | None
    ) -> None: ...

    def emit_event(self, name: str, attempt: Attempt, details: Mapping[str, object]) -> None: ...

    def run_with_timeout_suspended[T](self, attempt: Attempt, func: Callable[[], T]) -> T: ...

    def suspend_timeout(self, attempt: Attempt) -> float: ...

    def resume_timeout(self, attempt: Attempt, suspended_until: float) -> None: ...

    def request_start(self, attempt: Attempt) -> StartDenied | None: ...

    def sleep(self, seconds: float | None) -> None: ...

    def watch_interruption(
        self, attempt: Attempt, callback: Callable[[], object]
    ) -> AbstractContextManager[None]:
        """Call `callback` if `attempt` is interrupted inside the block.

        `callback` is called under the queue's lock, so it may only signal another thread.
        """
