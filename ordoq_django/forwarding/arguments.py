"""Converts the arguments of a job that may be forwarded, so that it behaves the same if it runs
locally."""

import json
from typing import Any

from django.utils.json import normalize_json

from ..context.propagation import PropagatedContext
from ..core.errors import InvalidJob, SerializationError
from ..core.records import JobRecord
from ..serialization.arguments import dump_arguments

_encode_json = json.JSONEncoder(allow_nan=False).encode


def normalize_arguments(job: JobRecord) -> None:
    """Round-trip the arguments of `job` through JSON, and keep a copy that it cannot mutate."""
    try:
        args, job.kwargs = _round_trip_json([job.args, job.kwargs])
        job.args = tuple(args)
        encoded = dump_arguments(job.args, job.kwargs, is_limited=False)
    except (TypeError, ValueError, RecursionError, SerializationError) as error:
        raise InvalidJob(
            f"{job.spec.path} may be forwarded to a durable backend, so its arguments must be "
            f"JSON-serializable, but {_describe_invalid_argument(job)} is not: {error}. Pass a "
            "number or a string instead, such as str(value)."
        ) from None
    job.propagated = (job.propagated or PropagatedContext())._replace(encoded_arguments=encoded)


def _round_trip_json(value: object) -> Any:
    try:
        return json.loads(_encode_json(value))
    except TypeError:  # `normalize_json()` is much slower, but converts bytes and other containers.
        return json.loads(_encode_json(normalize_json(value)))


def _describe_invalid_argument(job: JobRecord) -> str:
    for label, value in (*enumerate(job.args, 1), *job.kwargs.items()):
        try:
            _round_trip_json(value)
        except TypeError, ValueError, RecursionError:
            return f"argument {label!r}"
    return "an argument"
