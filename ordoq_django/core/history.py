"""A bounded history of recently finished jobs."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from .records import JobState, Progress

MAX_LENGTH = 1000


class HistoryEntry(NamedTuple):
    sequence_number: int
    state: JobState
    attempts: int
    progress: Progress | None
    error: str | None  # The exception's class name.
    wait_seconds: float | None
    run_seconds: float | None


# Rows are plain tuples, because creating a `HistoryEntry` would add 10% to the cost of a job.
type History = deque[tuple[Any, ...]]


def find_entry(history: History, number: int) -> HistoryEntry | None:
    for row in reversed(history):
        if row[0] == number:
            return HistoryEntry(*row)
    return None


def read_entries(rows: Iterable[tuple[Any, ...]]) -> list[HistoryEntry]:
    return [HistoryEntry(*row) for row in rows]
