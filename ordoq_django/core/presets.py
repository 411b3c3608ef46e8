"""Per-preset scheduling state, kept for a bounded number of presets."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from .effects import SideEffects
from .events import TERMINAL_EVENTS
from .heap import Heap
from .policy import Limits

UNLIMITED = 10**9  # Not `math.inf`, because int-to-int comparison is faster.
# A project may create a preset per customer, so the number of idle presets retained is limited.
MAX_IDLE_PRESETS = 200


class _Bucket(Protocol):
    def add_to_heap(self) -> None: ...


class PresetState:
    """The scheduling state and counters of one preset."""

    def __init__(self, preset: str, concurrency: int = UNLIMITED) -> None:
        self.preset = preset
        self.concurrency = concurrency
        # True if starting one of the preset's jobs can block another.
        self.is_contended = concurrency < UNLIMITED
        self.paused = False
        self.next_permit_at = -math.inf  # The earliest start that the rate limit allows.
        self.is_throttled = False  # True while the preset waits for `next_permit_at`.
        self.bucket_count = 0
        self.running = 0  # Includes stuck attempts until they return.
        # Running attempts that wait for queue capacity. Each raises `limit` by one.
        self.donated_slot_count = 0
        self.limit = concurrency  # A job can start while `running` is below this limit.
        # Buckets removed from their heap while the preset was at `limit`.
        self.blocked: dict[_Bucket, None] = {}
        self.terminal_counts = dict.fromkeys(TERMINAL_EVENTS, 0)

    def update_limit(self) -> None:
        """Recompute `limit` and unblock buckets. Call after a change that may let a job start."""
        self.is_contended = self.concurrency < UNLIMITED or self.next_permit_at > -math.inf
        is_stopped = self.paused or self.is_throttled
        self.limit = 0 if is_stopped else self.concurrency + self.donated_slot_count
        while self.blocked and self.running < self.limit:
            bucket, _ = self.blocked.popitem()
            bucket.add_to_heap()

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.update_limit()


class PresetRegistry:
    def __init__(self, limits: Limits, effects: SideEffects) -> None:
        self.throttled: Heap[float, PresetState] = Heap()
        self._effects = effects
        self._limits = limits
        self._by_preset: dict[str, PresetState] = {}
        self._eviction_threshold = 2 * MAX_IDLE_PRESETS  # The preset count that triggers eviction.
        # For callbacks and external jobs, which ignore pauses and limits, and for evicted counts.
        self.other = PresetState("")

    def __iter__(self) -> Iterator[PresetState]:
        return iter(self._by_preset.values())

    def get(self, preset: str) -> PresetState:
        preset_state = self._by_preset.get(preset)
        if preset_state is None:
            if len(self._by_preset) >= self._eviction_threshold:
                self._evict_idle_presets()
            concurrency = self._limits.concurrency.get(preset, UNLIMITED)
            preset_state = self._by_preset[preset] = PresetState(preset, concurrency)
        return preset_state

    def reconfigure(self, limits: Limits) -> None:
        self._limits = limits
        for preset_state in self:
            preset_state.concurrency = limits.concurrency.get(preset_state.preset, UNLIMITED)
            preset_state.update_limit()

    def throttle(self, preset_state: PresetState, next_permit_at: float, now: float) -> None:
        """Start no job of the preset before `next_permit_at`."""
        preset_state.next_permit_at = next_permit_at
        preset_state.is_throttled = next_permit_at > now
        preset_state.update_limit()
        if preset_state.is_throttled:
            self.throttled.put(preset_state, next_permit_at)
            self._effects.wake_timer(next_permit_at)

    def unthrottle_due_presets(self, now: float) -> None:
        while (first := self.throttled.peek()) and first[0] <= now:
            self.throttled.discard(preset_state := first[1])
            self.throttle(preset_state, preset_state.next_permit_at, now)

    def _evict_idle_presets(self) -> None:
        """Evict idle presets, except the oldest, whose counts are likely to be monitored."""
        for preset_state in list(self)[MAX_IDLE_PRESETS:]:
            is_in_use = preset_state.bucket_count or preset_state.running or preset_state.paused
            if not (is_in_use or preset_state.preset in self._limits.presets):
                del self._by_preset[preset_state.preset]
                for event, count in preset_state.terminal_counts.items():
                    self.other.terminal_counts[event] += count
        self._eviction_threshold = 2 * max(len(self._by_preset), MAX_IDLE_PRESETS)

    def sum_terminal_counts(self) -> Counter[str]:
        totals = Counter(self.other.terminal_counts)
        for preset_state in self:
            totals.update(preset_state.terminal_counts)
        return totals
