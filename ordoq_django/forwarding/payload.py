"""Reads and writes the payload of a job in a durable backend.

Payloads persist across upgrades, so every version that was ever written must stay readable.
"""

import json
from typing import Any

from ..core.errors import InvalidJob
from ..serialization.arguments import dump_arguments, load_arguments
from ..serialization.envelope import JobEnvelope

_ENVELOPE_KEYS = ("id", "task", "attempts")
_OPTION_NAMES = {key: key for key in ("preset", "priority", "timeout", "backoff")} | {
    "retries": "retry"
}
_VERSION_1_KEYS = {
    *_ENVELOPE_KEYS,
    *_OPTION_NAMES,
    "version",
    "backend",
    "arguments",
    "language",
    "timezone",
}
# These keys are optional. A job that needs none of them is written as version 1.
_VERSION_2_KEYS = {"context", "deferrals", "retry_on"}


def write_payload(envelope: JobEnvelope, alias: str) -> dict[str, Any]:
    """`alias` is the `TASKS` alias to which retries are sent."""
    context = envelope.context
    optional_fields = {
        "context": json.dumps(context["states"]) if context["states"] else None,
        "deferrals": envelope.deferrals or None,
        "retry_on": envelope.options.get("retry_on"),
    }
    version_2_fields = {key: value for key, value in optional_fields.items() if value is not None}
    return {
        "version": 2 if version_2_fields else 1,
        **{key: getattr(envelope, key) for key in _ENVELOPE_KEYS},
        **{key: envelope.options[option] for key, option in _OPTION_NAMES.items()},
        "backend": alias,
        # This is a string, because a jsonb column would reorder keys and reject NUL.
        "arguments": json.dumps(load_arguments(envelope.arguments), separators=(",", ":")),
        "language": context["language"],
        "timezone": context["zone"],
        **version_2_fields,
    }


def read_payload(payload: object) -> tuple[JobEnvelope, str]:
    """Return the envelope and the `TASKS` alias for its retries, or raise `InvalidJob`."""
    version = payload.get("version") if isinstance(payload, dict) else None
    if not isinstance(payload, dict) or version not in (1, 2):
        raise InvalidJob(
            f"This release of Ordoq reads stored jobs up to version 2, but got version "
            f"{version!r}. Upgrade the workers before the web processes."
        )
    if invalid_keys := (payload.keys() ^ _VERSION_1_KEYS) - _VERSION_2_KEYS:
        raise InvalidJob(f"The stored job has missing or unknown keys: {sorted(invalid_keys)}.")
    options = {option: payload[key] for key, option in _OPTION_NAMES.items()}
    if payload.get("retry_on") is not None:
        options["retry_on"] = payload["retry_on"]
    envelope = JobEnvelope(
        **{key: payload[key] for key in _ENVELOPE_KEYS},
        arguments=dump_arguments(*json.loads(payload["arguments"]), is_limited=False),
        context={
            "language": payload["language"],
            "zone": payload["timezone"],
            "states": json.loads(payload.get("context") or "{}"),
        },
        deferrals=payload.get("deferrals") or 0,
        options=options,
    )
    return envelope, payload["backend"]
