"""Enforces a preset's rate limit across the deployment: each start needs a permit from the store.

Every process also applies the rate locally, and requests a permit only when the local limit allows
a start.
"""

import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from ..core.policy import Rate
from .payload import hash_name
from .writer import START_TIMEOUT
lazy from .repository import JobRepository

# A permit due within this many seconds is granted now, to save a second query.
_EARLY_TOLERANCE = 0.002
_jitter = random.SystemRandom()


@dataclass
class PermitRequest:
    preset: str
    rate: Rate
    retry_after: float = 0.0  # If denied, the seconds until the next permit.
    permit_at: float | None = None  # If granted, on the monotonic clock.
    reply_queue: SimpleQueue[None] = field(default_factory=SimpleQueue)


class RateLimiter:
    def __init__(self, wake: Callable[[], object]) -> None:
        self._wake = wake
        self._requests: deque[PermitRequest] = deque()
        self._delays: deque[tuple[str, float]] = deque()
        self._is_unresponsive = False

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._delays)

    # Called on worker threads

    def request_permit(self, preset: str, rate: Rate) -> PermitRequest:
        """Request a permit, and wait up to `START_TIMEOUT` for the reply.

        Without a reply, the request is neither granted nor denied, and the job may start.
        """
        request = PermitRequest(preset, rate)
        if not self._is_unresponsive:
            self._requests.append(request)
            self._wake()
            try:
                request.reply_queue.get(timeout=START_TIMEOUT)
            except Empty:
                # Skip later requests, or every job would block a worker until the timeout.
                self._is_unresponsive = True
                self._wake()
        return request

    def record_start(self, request: PermitRequest) -> None:
        """Delay the next permit after a late start, so that starts stay evenly spaced."""
        if request.permit_at is not None:
            excess = time.monotonic() - request.permit_at - request.rate.margin / 2
            if excess > 0:
                self._delays.append((request.preset, min(excess, request.rate.interval)))
                self._wake()

    # Called on the store thread

    def process_requests(self, repository: JobRepository) -> bool:
        """Apply pending delays and permit requests. Return True if a query was executed."""
        had_work, self._is_unresponsive = self.has_work, False
        while self._delays:
            preset, seconds = self._delays.popleft()
            repository.delay_next_permit(hash_name(preset), seconds)
        for _ in range(len(self._requests)):
            # The request is removed only afterwards, so that it is retried after an error.
            _resolve_request(repository, self._requests[0])
            self._requests.popleft().reply_queue.put(None)
        return had_work

    def skip_pending_requests(self) -> None:
        self._delays.clear()
        while self._requests:
            self._requests.popleft().reply_queue.put(None)


def _resolve_request(repository: JobRepository, request: PermitRequest) -> None:
    key, rate = hash_name(request.preset), request.rate
    due_at, now = repository.fetch_next_permit(key)
    read_at = time.monotonic()
    # The rate has been raised since `due_at` was written.
    is_stale = due_at - now > 3 * rate.interval + rate.margin
    if due_at - now <= _EARLY_TOLERANCE or is_stale:
        permit_time = rate.get_permit_time(due_at, now) if due_at <= now or is_stale else due_at
        if repository.acquire_permit(key, due_at, permit_time + rate.interval):
            request.permit_at = read_at + permit_time - now
            return
        due_at = permit_time + rate.interval
    # Without jitter, the process with the lowest database latency would get every permit.
    jitter = _jitter.uniform(0, _EARLY_TOLERANCE)
    request.retry_after = max(due_at - now - (time.monotonic() - read_at), 0) + jitter
