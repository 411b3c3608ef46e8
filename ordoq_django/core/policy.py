"""Scheduling parameters: priorities, rates, timeouts and promotion delays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

# Seconds before an idle thread exits, if it is surplus, or resets its connections.
IDLE_TIMEOUT = 0.5
LAST_REPORT_TIMEOUT = 1.0  # Seconds that reporting one event may take after the queue has stopped.
# Per-executor limit on attempts that wait for the queue, since each occupies a thread.
MAX_WAITING_ATTEMPTS = 100


class Priority(IntEnum):
    """Lower values run first. Any integer from 0 to 100 is also a valid priority."""

    IMMEDIATE = 0
    HIGH = 1
    RETRY = 2
    NORMAL = 3
    LOW = 4


PROMOTIONS = {int(Priority.LOW): int(Priority.NORMAL), int(Priority.NORMAL): int(Priority.HIGH)}
_TIMEOUT_FACTORS = (0.25, 0.5, 0.5, 1.0, 2.0)


def get_priority_name(priority: int) -> str:
    return Priority(priority).name.lower() if priority <= Priority.LOW else str(priority)


@dataclass(frozen=True, slots=True)
class Rate:
    """A rate limit of `count` evenly spaced starts per `period` seconds."""

    count: float
    period: float
    # Seconds added to `period`, because calls reach a remote service less evenly than they start.
    margin: float

    @classmethod
    def from_period(cls, count: float, period: float) -> Rate:
        return cls(count, period, min(0.06 * period, 0.5))

    def __str__(self) -> str:
        return f"{self.count:g}/{self.period:g}s"

    @property
    def interval(self) -> float:
        return (self.period + self.margin) / self.count

    def get_permit_time(self, due: float, now: float) -> float:
        """Return the time to record for a start. Small delays are ignored so they do not add up."""
        return due if 0 <= now - due <= min(self.margin / 2, 0.03) else now


@dataclass(frozen=True, slots=True)
class Limits:
    """The configured limits of one queue."""

    workers: int
    max_queued: int
    timeout: float
    timeout_range: tuple[float, float]
    max_timeout: float
    shutdown_timeout: float
    max_stuck: int
    concurrency: Mapping[str, int]
    presets: frozenset[str] = frozenset()  # The presets defined in the settings.
    async_workers: int = 100

    def derive_timeout(self, base: float, priority: int) -> float:
        low, high = self.timeout_range
        return min(max(base * _TIMEOUT_FACTORS[min(priority, Priority.LOW)], low), high)

    def get_promotion_delay(self, priority: int) -> float:
        """Return the seconds after `ready_at` at which a job is promoted from `priority`."""
        if priority not in PROMOTIONS:
            return math.inf
        delay = self.timeout if priority == Priority.LOW else 2 * self.timeout
        return min(max(delay, 30.0), 120.0)
