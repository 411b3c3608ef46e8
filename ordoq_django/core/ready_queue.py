"""The runnable jobs, in dispatch order.

A bucket is a FIFO list of jobs with the same priority, precedence and preset. Heaps order the
buckets by their first jobs, so no operation scans all jobs or presets.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from .heap import Heap
from .policy import PROMOTIONS, Limits, Priority
from .presets import PresetState
from .records import JobRecord

# A bucket's sort key: priority, negated precedence, and its head's `ready_at` and `queue_sequence`.
type Position = tuple[int, int, float, int]

_NOT_PROMOTED = -1


class PriorityBucket:
    """An intrusive doubly linked list of jobs, so that removing any job is O(1)."""

    def __init__(
        self,
        key: object,
        job: JobRecord,
        preset_state: PresetState,
        original_priority: int,
        heap: Heap[Position, PriorityBucket],
    ) -> None:
        self.key = key
        self.preset_state = preset_state
        self.priority = job.priority
        self.precedence = job.spec.precedence
        # The priority from which the jobs were promoted, or `_NOT_PROMOTED`.
        self.original_priority = original_priority
        self.heap = heap
        self.promotion_delay = math.inf  # Seconds that a job waits before it is promoted.
        self.head: JobRecord | None = None
        self.tail: JobRecord | None = None
        self.size = 0
        # The sort key of the last job removed, used while the bucket is empty.
        self.last_sort_key = job.ready_at, job.queue_sequence

    def add_to_heap(self) -> None:
        self.heap.put(self, self.get_position())

    @property
    def ready_at(self) -> float:
        return self.last_sort_key[0] if self.head is None else self.head.ready_at

    def get_position(self) -> Position:
        if self.head is None:
            return self.priority, -self.precedence, *self.last_sort_key
        return self.priority, -self.precedence, self.head.ready_at, self.head.queue_sequence


class ReadyQueue:
    """A bucket's position only increases, so its heap key is updated lazily, at the top."""

    def __init__(self, limits: Limits, get_preset_state: Callable[[str], PresetState]) -> None:
        self._limits = limits
        self._get_preset_state = get_preset_state
        self._buckets: dict[PriorityBucket, None] = {}
        # Set while there is exactly one bucket, to bypass the heaps.
        self._only_bucket: PriorityBucket | None = None
        # The buckets that accept new jobs, by key.
        self._open_buckets: dict[object, PriorityBucket] = {}
        self._heaps_by_original_priority = defaultdict[int, Heap[Position, PriorityBucket]](Heap)
        self._by_promotion: Heap[float, PriorityBucket] = Heap()
        # `original_priority` of the bucket of the last job that started.
        self._last_original_priority = _NOT_PROMOTED

    @property
    def size(self) -> int:
        # Copy `_buckets`, because enqueuers read `size` without the lock.
        return sum([bucket.size for bucket in self._buckets.copy()])

    def __iter__(self) -> Iterator[PriorityBucket]:
        return iter([bucket for bucket in self._buckets if bucket.size])

    def list_jobs(self) -> list[JobRecord]:
        """Return all jobs, grouped by bucket."""
        jobs = []
        for bucket in self._buckets:
            job = bucket.head
            while job is not None:
                jobs.append(job)
                job = job.next
        return jobs

    def reconfigure(self, limits: Limits) -> None:
        self._limits = limits
        for bucket in self._buckets:
            self._schedule_promotion(bucket)

    # Adding and removing jobs

    def add(self, job: JobRecord) -> bool:
        """Append `job`. Return True if it heads its bucket, and so may be promoted next."""
        key: object = job.spec.bucket_key
        if job.priority != job.spec.priority:
            key = key, job.priority
        bucket = self._open_buckets.get(key)
        if bucket is None or (tail := bucket.tail) is None or job.ready_at <= tail.ready_at:
            bucket = self._select_bucket(job, key, bucket)
            tail = bucket.tail
        job.bucket, job.previous, job.next = bucket, tail, None
        bucket.tail = job
        bucket.size += 1
        if tail is None:
            bucket.head = job
            return True
        tail.next = job
        return False

    def start_job(self, job: JobRecord) -> PresetState:
        """Remove a job that is starting, and count it as running in its preset."""
        bucket: PriorityBucket = job.bucket
        self._last_original_priority = bucket.original_priority
        preset_state, next_job = bucket.preset_state, job.next
        preset_state.running += 1
        if next_job is None or job.previous is not None:
            # Keep the only bucket when it becomes empty, because the next job will probably use it.
            self.remove(job, keeps_bucket=bucket is self._only_bucket)
        else:
            bucket.head = next_job
            bucket.size -= 1
            job.bucket = job.next = next_job.previous = None
        return preset_state

    def remove(self, job: JobRecord, *, keeps_bucket: bool = False) -> None:
        bucket: PriorityBucket = job.bucket
        previous_job, next_job = job.previous, job.next
        job.bucket = job.previous = job.next = None
        if previous_job is None:
            bucket.head = next_job
        else:
            previous_job.next = next_job
        if next_job is None:
            bucket.tail = previous_job
        else:
            next_job.previous = previous_job
        bucket.size -= 1
        if not bucket.size:
            bucket.last_sort_key = job.ready_at, job.queue_sequence
            if not keeps_bucket:
                self._remove_bucket(bucket)

    def _select_bucket(
        self, job: JobRecord, key: object, bucket: PriorityBucket | None
    ) -> PriorityBucket:
        if bucket is None:
            bucket = self._open_buckets[key] = self._create_bucket(key, job)
            return bucket
        tail = bucket.tail
        last_sort_key = (tail.ready_at, tail.queue_sequence) if tail else bucket.last_sort_key
        # A job that keeps an earlier queue position, as after an unlock, needs its own bucket.
        is_in_order = (job.ready_at, job.queue_sequence) > last_sort_key
        return bucket if is_in_order else self._create_bucket(key, job)

    def _create_bucket(self, key: object, job: JobRecord) -> PriorityBucket:
        spec = job.spec
        is_promoted = job.priority not in (spec.priority, Priority.RETRY)
        original_priority = spec.priority if is_promoted else _NOT_PROMOTED
        heap = self._heaps_by_original_priority[original_priority]
        self._remove_empty_bucket()
        bucket = PriorityBucket(
            key, job, self._get_preset_state(spec.preset), original_priority, heap
        )
        bucket.preset_state.bucket_count += 1
        self._buckets[bucket] = None
        self._only_bucket = bucket if len(self._buckets) == 1 else None
        bucket.add_to_heap()
        self._schedule_promotion(bucket)
        return bucket

    def _remove_empty_bucket(self) -> None:
        """Remove the only bucket if it is empty. No other bucket can be empty."""
        if self._only_bucket is not None and not self._only_bucket.size:
            self._remove_bucket(self._only_bucket)

    def _remove_bucket(self, bucket: PriorityBucket) -> None:
        del self._buckets[bucket]
        if len(self._buckets) <= 1:
            # Rebuild the dict, because one that was once large is slow to iterate.
            self._buckets = dict(self._buckets)
            self._only_bucket = next(iter(self._buckets), None)
        if self._open_buckets.get(bucket.key) is bucket:
            del self._open_buckets[bucket.key]
        bucket.preset_state.bucket_count -= 1
        bucket.preset_state.blocked.pop(bucket, None)
        bucket.heap.discard(bucket)
        self._by_promotion.discard(bucket)

    # Ordering

    def peek(self) -> JobRecord | None:
        """Return the next job to start, skipping presets that are at their limit."""
        only_bucket = self._only_bucket
        if only_bucket is not None:
            preset_state = only_bucket.preset_state
            return only_bucket.head if preset_state.running < preset_state.limit else None
        heaps = self._heaps_by_original_priority.values()
        candidates = [bucket for heap in heaps if (bucket := _find_unblocked_bucket(heap))]
        if len(candidates) <= 1:
            return candidates[0].head if candidates else None
        best = min(candidates, key=PriorityBucket.get_position)
        # Alternate, or promoted jobs would starve the jobs that originally had a higher priority.
        most_urgent = min(candidates, key=_get_original_priority)
        should_alternate = _get_original_priority(most_urgent) < min(
            best.original_priority, self._last_original_priority
        )
        return most_urgent.head if should_alternate else best.head

    # Promotion

    def _schedule_promotion(self, bucket: PriorityBucket) -> None:
        bucket.promotion_delay = self._limits.get_promotion_delay(bucket.priority)
        if bucket.promotion_delay < math.inf:
            self._by_promotion.put(bucket, _get_promotion_time(bucket))

    def get_next_promotion_time(self) -> float:
        self._remove_empty_bucket()
        while first := self._by_promotion.peek():
            due, bucket = first
            if due == _get_promotion_time(bucket):
                return due
            self._schedule_promotion(bucket)
        return math.inf

    def promote_jobs(self, now: float) -> Iterator[tuple[JobRecord, int]]:
        """Promote each job whose promotion is due, and yield it with its previous priority."""
        while self.get_next_promotion_time() <= now and (first := self._by_promotion.peek()):
            job = first[1].head
            assert job is not None
            self.remove(job)
            previous_priority, job.priority = job.priority, PROMOTIONS[job.priority]
            self.add(job)
            yield job, previous_priority


def _find_unblocked_bucket(heap: Heap[Position, PriorityBucket]) -> PriorityBucket | None:
    while first := heap.peek():
        heap_position, bucket = first
        if bucket.preset_state.running >= bucket.preset_state.limit:
            heap.discard(bucket)
            bucket.preset_state.blocked[bucket] = None
        elif heap_position == (position := bucket.get_position()):
            return bucket
        else:
            heap.put(bucket, position)
    return None


def _get_original_priority(bucket: PriorityBucket) -> int:
    is_promoted = bucket.original_priority != _NOT_PROMOTED
    return bucket.original_priority if is_promoted else bucket.priority


def _get_promotion_time(bucket: PriorityBucket) -> float:
    return bucket.ready_at + bucket.promotion_delay
