"""The store's time constants. They are not public settings; the test suite shortens them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StoreIntervals:
    """All values are in seconds."""

    lease: float = 30.0
    scan: float = 0.25  # The interval between scans for jobs to persist.
    persist_after: float = 0.9  # Measured from the first scan that finds the job.
    worker_poll: float = 1.0

    @property
    def heartbeat(self) -> float:
        return self.lease / 3
