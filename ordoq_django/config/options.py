"""The options of presets, tasks and calls. Each option is a field of a `TypedDict` below."""

import builtins
import inspect
import pkgutil
import re
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from django.conf import settings

from ..core import values
from ..core.errors import InvalidJob
from ..core.values import ParseError
from ..serialization.class_paths import ExceptionTypeMatcher, get_stored_path
from ..serialization.validation import MalformedDataError, expect_fields, expect_strings
from . import triggers

type Duration = float | timedelta | str
type RetryOn = (
    type[BaseException] | Collection[type[BaseException] | str] | Callable[[Any], object] | None
)

MAX_NAME_LENGTH = 1000

# Without `USE_TZ`, `timezone.now()` is naive, and Django has set the process's zone to `TIME_ZONE`.
values.is_naive_time_local = lambda: not settings.USE_TZ


class UnsetRetryOn(ExceptionTypeMatcher):
    """Represents `retry_on=None`, which matches every error, overrides the preset's `retry_on` and
    does not enable retries."""


class Option(NamedTuple):
    parser: Callable[[object], Any]
    # The `TaskSpec` field that receives the parsed value unchanged and defines its default.
    spec_field: str | None = None


type Table = Mapping[str, Option]


def parse_name(value: object) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH):
        raise ParseError(f"a string of 1 to {MAX_NAME_LENGTH} characters")
    return str.__str__(value)  # Hashing an exact `str` runs no user code under the lock.


def _parse_on_commit(value: object) -> bool | str:
    try:
        return values.parse_bool(value)
    except ParseError:
        if isinstance(value, str) and value:
            return value
        raise ParseError("True, False or a database alias") from None


def _make_callable_parser(parameters: str) -> Callable[[object], object]:
    def parse_callable(value: object) -> object:
        if not callable(value):
            raise ParseError(f"a function that accepts {parameters}")
        return value

    return values.make_optional_parser(parse_callable)


def _parse_retry_on(value: object) -> object:
    expected = "exception classes, their dotted paths, or a plain function of the error"
    if values.is_empty_value(value):
        return UnsetRetryOn(frozenset([get_stored_path(BaseException)]))
    candidates = value.split(",") if isinstance(value, str) else value
    items = (
        list(candidates) if isinstance(candidates, (list, tuple, set, frozenset)) else [candidates]
    )
    try:
        resolved: list[Any] = [
            _import_object(item.strip()) if isinstance(item, str) else item for item in items
        ]
    except (ImportError, AttributeError, ValueError) as error:
        raise ParseError(expected, f" Importing it failed: {error}") from None
    if all(isinstance(item, type) and issubclass(item, BaseException) for item in resolved):
        return ExceptionTypeMatcher(frozenset(map(get_stored_path, resolved)))
    func = resolved[0] if len(resolved) == 1 else None
    if not callable(func) or isinstance(func, type) or inspect.iscoroutinefunction(func):
        raise ParseError(expected)
    return func


def _import_object(path: str) -> object:
    return pkgutil.resolve_name(path) if "." in path else getattr(builtins, path)


def _parse_store(value: object) -> str:
    if values.normalize_text(value) in ("auto", "always", "never"):
        return values.normalize_text(value)
    try:
        return "always" if values.parse_bool(value) else "never"
    except ParseError:
        raise ParseError('"auto", "always" or "never"') from None


def _parse_on_duplicate(value: object) -> str:
    choices = ("raise", "ignore", "replace")
    if values.normalize_text(value) not in choices:
        raise ParseError('"raise", "ignore" or "replace"', values.suggest_name(value, choices))
    return values.normalize_text(value)


def _parse_aliases(value: object) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value or ()
    if isinstance(items, (list, tuple, set, frozenset)):
        paths = [item.strip().replace(":", ".") if isinstance(item, str) else "" for item in items]
        if all(re.fullmatch(r"[\w-]+(\.[\w-]+)+", path) for path in paths):
            return tuple(sorted(paths) if isinstance(items, (set, frozenset)) else paths)
    raise ParseError("the task's earlier dotted paths, such as ['shop.tasks.old_name']")


def _parse_job_name(value: object) -> str | None:
    return None if value is None else parse_name(value)


def _parse_delay(value: object) -> float | datetime:
    if due_at := values.get_aware_datetime(value):
        return due_at
    try:
        return 0.0 if value is None else values.parse_duration(value)
    except ParseError:
        raise ParseError("a duration of zero or more, or an aware datetime") from None


# The class that declares an option determines where the option is allowed. Its annotation is the
# type that type checkers accept.


class _SharedOptions(TypedDict, total=False):
    priority: Annotated[int | str, Option(values.parse_priority, "priority")]
    retry: Annotated[bool | int, Option(values.parse_retries, "retries")]
    backoff: Annotated[Duration, Option(values.parse_duration, "backoff")]
    retry_on: Annotated[RetryOn, Option(_parse_retry_on)]
    on_commit: Annotated[bool | str, Option(_parse_on_commit, "on_commit")]
    store: Annotated[Literal["auto", "always", "never"] | bool, Option(_parse_store, "store")]


class PresetOptions(_SharedOptions, total=False):
    timeout: Annotated[Duration | None, Option(values.make_optional_parser(values.parse_duration))]
    concurrency: Annotated[
        int | None, Option(values.make_optional_parser(values.make_integer_parser(1, 10_000)))
    ]
    rate: Annotated[str | None, Option(values.make_optional_parser(values.parse_rate), "rate")]
    dedicated: Annotated[bool, Option(values.parse_bool, "dedicated")]
    backend: Annotated[str | None, Option(values.make_optional_parser(parse_name))]
    fallback: Annotated[str | None, Option(values.make_optional_parser(parse_name))]


class TaskOptions(_SharedOptions, total=False):
    preset: Annotated[str, Option(parse_name, "preset")]
    timeout: Annotated[
        Duration | None, Option(values.make_optional_parser(values.parse_positive_duration))
    ]
    callback: Annotated[
        Callable[[str], object] | None, Option(_make_callable_parser("the job's id"), "callback")
    ]
    on_failure: Annotated[
        Callable[..., object] | None,
        Option(_make_callable_parser("the error, then the job's arguments"), "on_failure"),
    ]
    on_duplicate: Annotated[
        Literal["raise", "ignore", "replace"], Option(_parse_on_duplicate, "on_duplicate")
    ]


class DecoratorOptions(TaskOptions, total=False):
    aliases: Annotated[Collection[str] | None, Option(_parse_aliases, "aliases")]
    cron: Annotated[str | None, Option(values.make_optional_parser(triggers.parse_cron))]
    every: Annotated[Duration | None, Option(values.make_optional_parser(triggers.parse_interval))]


class CallOptions(TaskOptions, total=False):
    delay: Annotated[Duration | datetime | None, Option(_parse_delay)]
    name: Annotated[str | None, Option(_parse_job_name)]
    wait: Annotated[Duration, Option(values.parse_duration)]


def _build_table(options_class: type) -> Table:
    return frozendict(
        {
            key: annotation.__metadata__[0]
            for key, annotation in options_class.__annotations__.items()
        }
    )


PRESET, TASK, CALL = map(_build_table, (PresetOptions, DecoratorOptions, CallOptions))
CALL_ONLY = CALL.keys() - TASK.keys()
SPEC_FIELDS = {
    key: option.spec_field for key, option in {**PRESET, **TASK}.items() if option.spec_field
}


def parse_options(
    subject: str,
    table: Table,
    raw_options: Mapping[Any, object],
    error_class: type[Exception] = InvalidJob,
) -> dict[str, Any]:
    options = {}
    for raw_key, value in raw_options.items():
        key = raw_key
        if key not in table:
            key = values.normalize_text(raw_key).replace("-", "_").replace(" ", "_")
            if key not in table:
                raise error_class(_format_unknown_option(subject, table, key or raw_key))
        if key in options:
            raise error_class(f"{subject} sets {key!r} twice. Remove one of the two entries.")
        try:
            options[key] = table[key].parser(value)
        except ParseError as parse_error:
            raise error_class(parse_error.format_message(f"{subject}: {key!r}", value)) from None
    return options


_EQUIVALENT_OPTIONS: dict[object, str] = {
    **dict.fromkeys(("countdown", "eta", "run_after"), "'delay', in using()"),
    **dict.fromkeys(("time_limit", "soft_time_limit"), "'timeout'"),
    "autoretry_for": "'retry_on'",
    "max_retries": "'retry'",
    "retry_backoff": "'backoff'",
    "link_error": "'on_failure'",
    "queue": "'preset'",
    "bind": "current_job(), which needs no option",
    "rate_limit": "'rate', on a preset",
    "schedule": "'cron' or 'every'",
}


def _format_unknown_option(subject: str, table: Table, key: object) -> str:
    if key in CALL_ONLY:
        advice = f" Pass it for each call: task.using({key}=...).enqueue()."
    elif key in _EQUIVALENT_OPTIONS:
        advice = f" Ordoq's name for it is {_EQUIVALENT_OPTIONS[key]}."
    elif key in PRESET:
        advice = " It belongs on a preset, in ORDOQ_PRESETS."
    elif key in TASK.keys() - CALL.keys():
        advice = " It belongs in @ordoq_task()."
    elif key in TASK:
        advice = " It belongs on a task, in @ordoq_task() or using()."
    else:
        advice = values.suggest_name(key, table)
    return f"{subject} accepts the options {', '.join(sorted(table))}, but got {key!r}.{advice}"


def get_callable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the callable options. They cannot be serialized, so another process reads them from
    the task's decorator."""
    return {
        key: options[key]
        for key in ("callback", "on_failure", "retry_on")
        if callable(options.get(key)) and not isinstance(options[key], ExceptionTypeMatcher)
    }


# The options that a stored job keeps if they were passed to `using()`, with their JSON types.
_STORED_OPTION_TYPES: dict[str, Any] = {
    "preset": str,
    "priority": int,
    "timeout": int | float | None,
    "retry": int,
    "backoff": int | float,
    "retry_on": list | None,
    "store": str,
}


def dump_stored_options(options: Mapping[str, Any]) -> dict[str, Any]:
    stored = {key: value for key, value in options.items() if key in _STORED_OPTION_TYPES}
    if isinstance(matcher := stored.pop("retry_on", None), ExceptionTypeMatcher):
        stored["retry_on"] = None if isinstance(matcher, UnsetRetryOn) else sorted(matcher.names)
    return stored


def parse_stored_options(stored: object, max_timeout: float) -> dict[str, Any]:
    """Parse the result of `dump_stored_options()`, or raise `MalformedDataError`."""
    raw_options = dict(expect_fields(stored, _STORED_OPTION_TYPES, "the options"))
    matcher: dict[str, Any] = {}
    # The usual parser would import the paths.
    if raw_options.get("retry_on") is not None:
        expect_strings(names := raw_options.pop("retry_on"), "'retry_on'")
        matcher["retry_on"] = ExceptionTypeMatcher(frozenset(names))
    options = parse_options("the stored job", CALL, raw_options, MalformedDataError) | matcher
    if options.get("timeout") is not None:  # This release may have a lower limit.
        options["timeout"] = min(options["timeout"], max_timeout)
    return options


def check_database(
    subject: str,
    options: Mapping[str, Any],
    aliases: Collection[str],
    error_class: type[Exception] = InvalidJob,
) -> None:
    alias = options.get("on_commit")
    if isinstance(alias, str) and alias not in aliases:
        parse_error = ParseError(
            "True, False or an alias in DATABASES", values.suggest_name(alias, aliases)
        )
        raise error_class(parse_error.format_message(f"{subject}: 'on_commit'", alias))
