"""Encodes and decodes the context of a job that runs in another process."""

import re
import sys
from collections.abc import Collection
from contextlib import suppress
from contextvars import Context
from typing import Any, TypedDict

lazy from opentelemetry.context import attach
lazy from opentelemetry.propagate import extract, inject
lazy from structlog.contextvars import bind_contextvars

from ..context.carriers import Carrier
from ..context.libraries import import_libraries
from ..context.log_fields import get_log_fields
from ..context.propagation import DEFAULT_LANGUAGE, ContextCapturer, PropagatedContext
from ..core.errors import SerializationError
from . import codec, imports, scalars, variables
from .credentials import is_credential_name
from .validation import MalformedDataError, NotLoadableError, expect_fields, expect_strings

_CONTEXT_TYPES: dict[str, Any] = {
    **dict.fromkeys(("language", "script_prefix", "urlconf"), str | None),
    "zone": str | int | float | None,
    **dict.fromkeys(("states", "variables", "log", "trace"), dict),
}
_LANGUAGE_PATTERN = re.compile(r"[\w@-]{0,500}")


class EncodedContext(TypedDict, total=False):
    """The keys are part of the store's payload."""

    language: str | None
    zone: str | float | None
    script_prefix: str | None
    urlconf: str | None
    states: dict[str, object]  # By carrier name.
    variables: dict[str, object]  # By the import path of each context variable.
    log: dict[str, object]  # structlog's fields.
    trace: dict[str, str]  # OpenTelemetry's headers.


def dump_propagated(propagated: PropagatedContext) -> EncodedContext:
    states = propagated.encoded_states
    return {
        "language": propagated.language,
        "zone": scalars.dump_zone(propagated.zone),
        "script_prefix": propagated.script_prefix,
        "urlconf": propagated.urlconf,
        "states": _dump_states(propagated) if states is None else states,
    }


def _dump_states(propagated: PropagatedContext) -> dict[str, object]:
    states = {}
    for carrier, state in propagated.states:
        try:
            if state and carrier.can_store:
                states[carrier.name] = carrier.serialize_state(state, codec.dump)
        except SerializationError as error:
            raise SerializationError(f"the context of {carrier.name} contains {error}") from None
    return states


def dump_variables(context: Context, listed: Collection[object]) -> EncodedContext:
    """Encode `context`, whose variables must be active.

    Unserializable values are skipped, and so are credentials whose variable is not in `listed`.
    """
    values_by_path = {
        path: context[variable]
        for variable in context
        if (path := variables.find_defining_path(variable))
        and (variable in listed or not is_credential_name(f"{variable.name} {path.split(':')[1]}"))
    }
    fields = {key: value for key, value in get_log_fields().items() if not is_credential_name(key)}
    encoded: EncodedContext = {}
    if encoded_variables := _dump_values(values_by_path):
        encoded["variables"] = encoded_variables
    if log_fields := _dump_values(fields):
        encoded["log"] = log_fields
    trace_headers: dict[str, str] = {}
    if "opentelemetry.propagate" in sys.modules or "opentelemetry.trace" in sys.modules:
        inject(trace_headers)
    if trace_headers:
        encoded["trace"] = trace_headers
    return encoded


def _dump_values(values: dict[str, Any]) -> dict[str, object]:
    encoded = {}
    for key, value in values.items():
        with suppress(SerializationError):
            encoded[key] = codec.dump(value)
    return encoded


def validate_context(encoded: object) -> EncodedContext:
    context: EncodedContext = expect_fields(encoded, _CONTEXT_TYPES, "the context")
    expect_strings(context.get("trace", {}).values(), "the trace")
    if not _LANGUAGE_PATTERN.fullmatch(context.get("language") or ""):
        raise MalformedDataError("the language is not a language code")
    return context


def load_context(
    encoded: EncodedContext, capturer: ContextCapturer, has_rows: bool
) -> tuple[Context, PropagatedContext]:
    if urlconf := encoded.get("urlconf"):
        imports.import_module(urlconf)  # Django would import any module that the row names.
    context = Context()
    context.run(_set_variables, encoded)
    propagated = PropagatedContext(
        encoded.get("language", DEFAULT_LANGUAGE),
        scalars.load_zone(encoded.get("zone")),
        encoded.get("script_prefix"),
        encoded.get("urlconf"),
        _load_states(encoded.get("states", {}), capturer, context),
        has_rows,
    )
    return context, propagated


def _set_variables(encoded: EncodedContext) -> None:
    for path, value in encoded.get("variables", {}).items():
        variables.load_variable(path).set(codec.load(value))
    if "log" in encoded:
        bind_contextvars(**{key: codec.load(value) for key, value in encoded["log"].items()})
    if "trace" in encoded and "opentelemetry" in sys.modules:
        attach(extract(encoded["trace"]))


def _load_states(
    encoded: dict[str, object], capturer: ContextCapturer, context: Context
) -> list[tuple[Carrier, Any]]:
    import_libraries(encoded)
    capturer.detect_libraries()
    carriers = capturer.carriers
    if missing := encoded.keys() - {carrier.name for carrier in carriers if carrier.can_store}:
        raise NotLoadableError(f"ORDOQ_CONTEXT lacks the carrier {', '.join(sorted(missing))}")
    states = []
    for carrier in carriers:
        if carrier.name in encoded:
            states.append((carrier, carrier.deserialize_state(encoded[carrier.name], codec.load)))
        elif carrier.is_recreated:
            states.append((carrier, context.run(carrier.create_reader())))
        elif carrier.can_store:  # With an empty state, the carrier still cleans up after the job.
            states.append((carrier, carrier.create_empty_state()))
    return states
