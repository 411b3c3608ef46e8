"""The waiting jobs that cannot start yet: uncommitted, locked, or delayed."""

from collections import Counter
from typing import NamedTuple

from .effects import SideEffects
from .heap import Heap
from .records import JobRecord, JobState


class QueueDepthKey(NamedTuple):
    """The key by which waiting jobs are counted."""

    state: JobState
    preset: str
    priority: int


class BlockedJobs:
    def __init__(self, effects: SideEffects) -> None:
        self.counts: Counter[QueueDepthKey] = Counter()
        self.delayed: Heap[tuple[float, int], JobRecord] = Heap()
        self._effects = effects

    def add(self, job: JobRecord, state: JobState) -> None:
        job.state = state
        self.counts[QueueDepthKey(state, job.spec.preset, job.priority)] += 1

    def add_until_due(self, job: JobRecord) -> None:
        self.add(job, JobState.DELAYED)
        self.delayed.put(job, (job.ready_at, job.queue_sequence))
        self._effects.wake_timer(job.ready_at)

    def remove(self, job: JobRecord) -> None:
        assert job.state is not None
        depth_key = QueueDepthKey(job.state, job.spec.preset, job.priority)
        self.counts[depth_key] -= 1
        if not self.counts[depth_key]:
            del self.counts[depth_key]
        self.delayed.discard(job)

    def pop_due_job(self, now: float) -> JobRecord | None:
        first = self.delayed.peek()
        if first is None or (job := first[1]).ready_at > now:
            return None
        self.remove(job)
        return job

    def count(self, state: JobState) -> int:
        return sum([count for key, count in self.counts.items() if key.state is state])
