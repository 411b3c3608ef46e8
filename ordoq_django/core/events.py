"""Names of the events that the scheduler emits."""

from .records import JobState

COMPLETED = "task.completed"
FAILED = "task.failed"
EXHAUSTED = "task.exhausted"
RETRY_FAILED = "task.retry_failed"
CANCELLED = "task.cancelled"
HANDED_OFF = "task.handed_off"
DROPPED = "task.dropped"

STARTED = "task.started"  # Sent to observers and signals, but not logged.
RETRYING = "task.retrying"
DEFERRED = "task.deferred"
START_DENIED = "task.postponed"  # This event and LOCK_CHANGED go only to observers.
LOCK_CHANGED = "task.lock_changed"
RESUMED = "task.resumed"
HAND_OFF_FAILED = "task.hand_off_failed"
PROMOTED = "task.promoted"
TIMEOUT_TRIGGERED = "task.timeout_triggered"
CALLBACK_FAILED = "task.callback_failed"
TRANSACTION_LEFT_OPEN = "task.transaction_left_open"
DEGRADED = "queue.degraded"
GAVE_UP = "queue.gave_up"

# Every admitted job emits exactly one of these events.
TERMINAL_EVENTS = {
    COMPLETED: JobState.SUCCEEDED,
    FAILED: JobState.FAILED,
    EXHAUSTED: JobState.FAILED,
    RETRY_FAILED: JobState.FAILED,
    CANCELLED: JobState.CANCELLED,
    HANDED_OFF: JobState.HANDED_OFF,
    DROPPED: JobState.DROPPED,
}
# Terminal events that must be reported as failures.
FAILURE_EVENTS = frozenset((FAILED, EXHAUSTED, RETRY_FAILED, DROPPED))
