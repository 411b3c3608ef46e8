"""A heap that supports removing an item and changing its key."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any


class Heap[K, T]:
    """Uses lazy deletion: tombstones are purged once they outnumber the live entries."""

    def __init__(self) -> None:
        self._entries: list[list[Any]] = []  # [key, serial, item]; item is None in a tombstone.
        self._by_item: dict[T, list[Any]] = {}
        self._serials = itertools.count()  # Breaks ties, so that items are never compared.

    def __iter__(self) -> Iterator[T]:
        """Iterate over the items in arbitrary order."""
        return iter(self._by_item)

    def __contains__(self, item: T) -> bool:
        return item in self._by_item

    def put(self, item: T, key: K) -> None:
        """Add `item`, or update its key if it is already present."""
        entry = [key, next(self._serials), item]
        if self._entries and self._entries[0][-1] is item:
            heapq.heapreplace(self._entries, entry)
        else:
            self.discard(item)
            heapq.heappush(self._entries, entry)
        self._by_item[item] = entry

    def discard(self, item: T) -> None:
        entry = self._by_item.pop(item, None)
        if entry is None:
            return
        entry[-1] = None
        if len(self._entries) > 2 * len(self._by_item):
            self._entries = list(self._by_item.values())
            heapq.heapify(self._entries)

    def peek(self) -> tuple[K, T] | None:
        entries = self._entries
        while entries:
            key, _, item = entries[0]
            if item is not None:
                return key, item
            heapq.heappop(entries)
        return None
