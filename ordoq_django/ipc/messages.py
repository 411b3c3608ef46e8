"""The IPC wire format: one JSON request and one JSON reply, each terminated by a newline."""

import json
from contextlib import suppress
from typing import Any

# Unvalidated JSON. The sender of a request converts the reply to a typed value.
type Message = dict[str, Any]

MAX_REQUEST = 16 * 1024
MAX_REPLY = 16 * 1024 * 1024


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def decode(data: bytes | bytearray) -> Message | None:
    with suppress(ValueError, RecursionError):
        message = json.loads(data)
        if isinstance(message, dict):
            return message
    return None
