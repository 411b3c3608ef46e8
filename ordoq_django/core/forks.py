"""State that a forked child must not inherit."""

import os
from collections.abc import Callable


class PerProcess[T]:
    """A value that is recreated in each process, even after a fork that ran no fork hooks."""

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._values: dict[int, T] = {}
        # References the parent's values, so that their finalizers do not run in the child.
        self._inherited: list[object] = []

    def get_inherited(self) -> T | None:
        """Return the parent's value. Valid in a new child, before the first `get()`."""
        return next((value for pid, value in self._values.items() if pid != os.getpid()), None)

    def get(self) -> T:
        pid = os.getpid()
        try:
            return self._values[pid]
        except KeyError:
            # Remove other pids, because a later child may reuse the pid of an exited ancestor.
            self._inherited += [
                self._values.pop(stale_pid, None) for stale_pid in set(self._values) - {pid}
            ]
            # `setdefault()` gives racing threads the same value.
            return self._values.setdefault(pid, self._factory())
