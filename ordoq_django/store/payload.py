"""Reads and writes the payload of a row. Every version that was ever written must stay readable."""

import hashlib
import json
import sys
from contextlib import suppress
from typing import Any

from ..context.propagation import PropagatedContext
from ..core.errors import InvalidJob, SerializationError
from ..core.policy import Priority
from ..core.records import JobRecord
from ..serialization import variables
from ..serialization.arguments import EncodedArguments
from ..serialization.codec import MAX_BYTES, is_validating_only
from ..serialization.context import validate_context
from ..serialization.envelope import (
    JobEnvelope,
    JobInputs,
    build_envelope,
    find_argument_references,
    get_job_inputs,
)
from ..serialization.saved_rows import SavedRows, fetch_saved_rows
from ..serialization.validation import (
    MalformedDataError,
    expect_fields,
    expect_strings,
    expect_type,
)
lazy from ..models import StoredJob

VERSION = 2

_COMMON_TYPES: dict[str, Any] = {
    **dict.fromkeys(("recipe", "kwargs", "context"), dict),
    "args": list,
    "name": str,
    "is_unique": bool,
}
_PAYLOAD_TYPES = {
    1: _COMMON_TYPES | {"timeout": int | float, "backoff": int | float, "retry_on": list},
    2: _COMMON_TYPES | {"options": dict, "aliases": list, "instances": list},
}
_REQUIRED_KEYS = {1: {"recipe", "args", "kwargs", "timeout", "backoff"}, 2: {"args", "kwargs"}}
_RECIPE_TYPES = {"backend": str, "queue_name": str, "priority": int | float}
_MAX_ALIASES = 100
_MAXIMUM_BY_COLUMN: dict[str, float] = {
    **dict.fromkeys(("priority", "original_priority"), 100),
    **dict.fromkeys(("attempts", "deferrals", "retries"), 2_000_000),
    **dict.fromkeys(("saved_at", "due_at", "started_at", "replaces_at"), sys.float_info.max),
}

_encode_json = json.JSONEncoder(separators=(",", ":")).encode


def hash_name(name: str) -> str:
    """Hash `name`, which may be too long for an index or contain characters a database rejects."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()


def has_unique_name(job: JobRecord) -> bool:
    """Return True if no other active row may have the name of `job`."""
    return job.name is not None and job.spec.store == "always" and job.replaces_at is None


def is_unique_payload(text: str) -> bool:
    """Return the value of `has_unique_name()` that is recorded in the payload `text`."""
    with suppress(ValueError, AttributeError, RecursionError):
        return bool(json.loads(text).get("is_unique"))
    return False


def get_due_timestamp(job: JobRecord, now: float) -> float:
    """Convert `job.ready_at` to wall-clock time. `now` is the current wall-clock time."""
    return now + job.ready_at - job.queue.clock()


def serialize_job(job: JobRecord, inputs: JobInputs, rows: SavedRows | None) -> str:
    """Return the payload or raise `SerializationError`. Values that equal `rows` are left out."""
    if job.spec.unserializable_reason is not None:
        raise SerializationError(job.spec.unserializable_reason)
    if inputs.propagated is not None:
        _check_context_is_storable(inputs.propagated)
    text = _write_payload(build_envelope(job, inputs, rows), is_unique=has_unique_name(job))
    if len(text) > MAX_BYTES:
        raise SerializationError(
            f"its payload is {len(text) >> 20} MB, and the limit is {MAX_BYTES >> 20} MB"
        )
    return text


def _check_context_is_storable(propagated: PropagatedContext) -> None:
    """Unlike a forwarded job, a stored job must keep its whole context."""
    for carrier, _ in propagated.states:
        if not (carrier.can_store or carrier.is_recreated):
            raise SerializationError(f"the carrier {carrier.name} does not support serialization")
    if not isinstance(propagated.urlconf, str | None):
        raise SerializationError("its request's URLconf is not a dotted path")


def serialize_or_raise(job: JobRecord) -> str:
    """Return the payload of a job that the calling thread is enqueueing, or raise `InvalidJob`."""
    inputs = get_job_inputs(job)
    rows: SavedRows | None = None
    if not is_validating_only.get():
        fetch_saved_rows(find_argument_references(job, inputs), rows := {})
    try:
        return serialize_job(job, inputs, rows)
    except SerializationError as error:
        raise make_unstorable_error(job, str(error)) from None


def make_unstorable_error(job: JobRecord, reason: str) -> InvalidJob:
    return InvalidJob(
        f"{job.spec.path} is always stored, but this job cannot be serialized: {reason}. "
        "Pass ids or plain values instead."
    )


def _write_payload(envelope: JobEnvelope, *, is_unique: bool) -> str:
    """Encode the fields of `envelope` that have no column."""
    optional_fields = {
        "recipe": envelope.task_reference,
        "options": envelope.options,
        "aliases": envelope.aliases,
        "name": envelope.name,
        "is_unique": is_unique,
        "context": envelope.context,
        "instances": envelope.arguments.instances,
    }
    payload = {key: value for key, value in optional_fields.items() if value}
    return _encode_json(
        payload | {"args": envelope.arguments.args, "kwargs": envelope.arguments.kwargs}
    )


def read_envelope(row: StoredJob) -> JobEnvelope:
    """Validate every field of `row` that a job is built from, or raise `MalformedDataError`.

    The options and the encoded values are validated when they are parsed.
    """
    _validate_columns(row)
    try:
        payload = expect_fields(json.loads(row.payload), _PAYLOAD_TYPES[row.version], "the payload")
    except json.JSONDecodeError, RecursionError:
        raise MalformedDataError("the payload is not JSON, or is nested too deeply") from None
    if missing_keys := _REQUIRED_KEYS[row.version] - payload.keys():
        raise MalformedDataError(f"the payload lacks {', '.join(map(repr, sorted(missing_keys)))}")
    expect_strings(aliases := payload.get("aliases", [])[:_MAX_ALIASES], "'aliases'")
    envelope = JobEnvelope(
        id=row.id,
        task=row.task,
        arguments=EncodedArguments(
            payload["args"], payload["kwargs"], payload.get("instances", ())
        ),
        context=validate_context(payload.get("context", {})),
        options=payload.get("options", {}),
        attempts=row.attempts,
        deferrals=row.deferrals,
        aliases=aliases,
        task_reference=expect_fields(payload.get("recipe", {}), _RECIPE_TYPES, "'recipe'") or None,
        name=payload.get("name"),
    )
    if row.replaces_at is not None and not envelope.name:
        raise MalformedDataError("a job that replaces others must have a name")
    return _upgrade_version_1(envelope, row, payload) if row.version == 1 else envelope


def list_invalid_columns(row: StoredJob) -> list[str]:
    """Return the numeric columns that are out of range. In SQLite they can have any type."""
    return [
        name
        for name, maximum in _MAXIMUM_BY_COLUMN.items()
        if (value := getattr(row, name)) is not None
        and not (type(value) in (int, type(maximum)) and 0 <= value <= maximum)
    ]


def _validate_columns(row: StoredJob) -> None:
    if row.version not in _PAYLOAD_TYPES:
        raise MalformedDataError("the column 'version' is not a known version")
    if invalid_columns := list_invalid_columns(row):
        raise MalformedDataError(f"the column {invalid_columns[0]!r} is out of range")
    for name in ("id", "task", "preset", "payload"):
        expect_type(getattr(row, name), str, f"the column {name!r}")
    if len(row.payload) > MAX_BYTES:
        raise MalformedDataError(f"the payload is larger than {MAX_BYTES >> 20} MB")


def _upgrade_version_1(envelope: JobEnvelope, row: StoredJob, payload: Any) -> JobEnvelope:
    """Version 1 has every option as it was resolved at `enqueue()`, so all of them apply."""
    options = {key: payload[key] for key in ("timeout", "backoff", "retry_on") if key in payload}
    priority = row.priority if row.original_priority is None else row.original_priority
    if row.original_priority is None and row.attempts and priority == Priority.RETRY:
        priority = int(Priority.NORMAL)  # A retry has overwritten the priority.
    options |= {"preset": row.preset, "priority": priority, "retry": row.retries}
    # Version 1 may name a variable by a module that only imported it.
    if stored_variables := envelope.context.get("variables"):
        envelope.context["variables"] = {
            variables.correct_imported_path(path): value for path, value in stored_variables.items()
        }
    return envelope._replace(options=options)
