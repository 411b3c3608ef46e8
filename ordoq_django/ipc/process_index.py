"""One locked file per live process, which assigns it an index and proves that it is alive.

A pid is meaningless across containers. A refused connection is inconclusive on macOS, where an
unresponsive process with a full listen backlog also refuses connections.
"""

import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import IO


def _try_acquire_lock(file: IO[str], *, shared: bool = False) -> bool:
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class ProcessIndexLock:
    """Holds the lowest index that no live process has. Unlike pids, indexes suit metric labels."""

    def __init__(self, directory: Path, origin: str) -> None:
        for self.index in itertools.count():
            self._path = directory / f"slot{self.index}"
            self._file = self._path.open("a")
            if _try_acquire_lock(self._file):
                break
            self._file.close()
        self._file.truncate(0)
        self._file.write(origin)
        self._file.flush()

    def is_intact(self) -> bool:
        try:
            return os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        except OSError:
            return False

    def close(self) -> None:
        self._file.close()


def list_live_origins(directory: Path) -> set[str]:
    origins = set()
    for path in directory.glob("slot*"):
        with suppress(OSError, ValueError), path.open() as file:
            if not _try_acquire_lock(file, shared=True):
                origins.add(file.read(100))
    return origins
