"""Job ids: `<pid>-<token>-<sequence number>-<signature>`.

The first two parts identify the queue that owns the job, so any process can route a request to it.
The signature prevents a client that has one id from guessing the next. Ids are formatted lazily.
"""

import hashlib
import os
import re

_ID = re.compile(r"([0-9]{1,10}-[0-9a-f]{6})-([0-9]{1,20})-[0-9a-f]{16}")


def parse_process_id(job_id: str) -> str | None:
    match = _ID.fullmatch(job_id)
    return match[1] if match else None


class Ids:
    def __init__(self) -> None:
        self.origin = f"{os.getpid()}-{os.urandom(3).hex()}"
        self._signer = hashlib.blake2s(key=os.urandom(16), digest_size=8)

    def format_id(self, sequence_number: int) -> str:
        signature = self._signer.copy()
        signature.update(sequence_number.to_bytes(9))
        return f"{self.origin}-{sequence_number}-{signature.hexdigest()}"

    def parse_sequence_number(self, job_id: str) -> int | None:
        """Return the sequence number in `job_id`, or None if this queue did not issue the id."""
        match = _ID.fullmatch(job_id)
        return int(match[2]) if match and self.format_id(int(match[2])) == job_id else None


def parse_pid(origin: str) -> int:
    return int(origin.partition("-")[0])
