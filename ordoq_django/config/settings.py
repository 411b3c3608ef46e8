"""Defines the `ORDOQ_*` settings and their defaults, and parses them into a frozen `Config`.

Importing this module requires configured settings, so `import ordoq_django` must not import it.
"""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar

from appconf import AppConf
from asgiref.local import Local
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from .._internals.django import list_mail_backends
from ..context.carriers import Carrier, FunctionCarrier, LocalCarrier
from ..core import values
from ..core.policy import Limits
from ..core.values import ParseError
from . import options
from .intervals import StoreIntervals
from .resolution import MAIL_PRESET, Config

MAIL_BACKEND = "ordoq_django.contrib.mail.EmailBackend"


class OrdoqConf(AppConf):  # type: ignore[misc]
    WORKERS = 4
    ASYNC_WORKERS = 100
    MAX_QUEUED = 10_000
    TIMEOUT = 30
    TIMEOUT_RANGE = (15, 120)
    MAX_TIMEOUT = 3600
    PRESETS: ClassVar[dict[str, Any]] = {}
    SHUTDOWN_TIMEOUT = 20
    MAX_STUCK = 16
    HEALTH_GATE = None
    HEALTH_INTERVAL = 5
    CONTEXT: ClassVar[list[str]] = []
    STORE = "default"
    MAX_STORED = 1_000_000
    KEEP_FAILED = 7 * 24 * 3600
    POLL_INTERVAL = 10
    AUTOSTART = True
    EAGER = None
    RUNTIME_DIR = None
    EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"

    class Meta:
        prefix = "ordoq"


DEFAULTS = {f"ORDOQ_{name}": value for name, value in vars(OrdoqConf).items() if name.isupper()}


def load() -> Config:
    """Parse the current settings, or raise `ImproperlyConfigured`."""
    presets = {
        name: _parse_preset(name, raw_options)
        for name, raw_options in _read_setting("PRESETS", _parse_presets).items()
    }
    if queues_mail := MAIL_BACKEND in list_mail_backends():  # One SMTP connection at a time.
        presets[MAIL_PRESET] = {"concurrency": 1} | presets.get(MAIL_PRESET, {})
    limits = Limits(
        workers=_read_setting("WORKERS", values.make_integer_parser(1, 1000)),
        async_workers=_read_setting("ASYNC_WORKERS", values.make_integer_parser(1, 100_000)),
        max_queued=_read_setting("MAX_QUEUED", values.make_integer_parser(1, 1_000_000_000)),
        timeout=_read_setting("TIMEOUT", values.parse_positive_duration),
        timeout_range=_read_setting("TIMEOUT_RANGE", _parse_timeout_range),
        max_timeout=_read_setting("MAX_TIMEOUT", values.parse_positive_duration),
        shutdown_timeout=_read_setting("SHUTDOWN_TIMEOUT", values.parse_duration),
        max_stuck=_read_setting("MAX_STUCK", values.make_integer_parser(0, 10_000)),
        concurrency={
            name: preset["concurrency"]
            for name, preset in presets.items()
            if preset.get("concurrency")
        },
        presets=frozenset(presets),
    )
    context_items = _read_context_items()
    return Config(
        limits=limits,
        presets=presets,
        databases=frozenset(settings.DATABASES) | {"default"},
        health_gate=_read_setting("HEALTH_GATE", values.make_optional_parser(_parse_callable)),
        health_interval=_read_setting("HEALTH_INTERVAL", values.parse_positive_duration),
        carriers=tuple(item for item in context_items if isinstance(item, Carrier)),
        listed_variables=frozenset(item for item in context_items if type(item) is ContextVar),
        autostart=_read_setting("AUTOSTART", values.parse_bool),
        eager=_read_setting("EAGER", values.make_optional_parser(values.parse_bool)),
        runtime_dir=_read_setting("RUNTIME_DIR", values.make_optional_parser(_parse_directory)),
        email_backend=_read_setting("EMAIL_BACKEND", _parse_mail_backend),
        queues_mail=queues_mail,
        store=_read_setting("STORE", _parse_store),
        max_stored=_read_setting("MAX_STORED", values.make_integer_parser(1, 1_000_000_000)),
        keep_failed=_read_setting("KEEP_FAILED", values.parse_duration),
        poll_interval=_read_setting("POLL_INTERVAL", values.parse_positive_duration),
        store_intervals=StoreIntervals(**getattr(settings, "_ORDOQ_STORE_INTERVALS", {})),
    )


def _read_setting[T](name: str, parser: Callable[[object], T]) -> T:
    name = f"ORDOQ_{name}"
    return values.parse_value(
        name, parser, getattr(settings, name, DEFAULTS[name]), ImproperlyConfigured
    )


def _parse_list(value: object) -> list[object]:
    """Parse a list, or a string that represents one, such as "a, b" or "('a', 'b')"."""
    if isinstance(value, (list, tuple)):
        return list(value)
    if values.is_empty_value(value):
        return []
    if isinstance(value, str):
        items = (item.strip().strip("'\"") for item in value.strip().strip("()[]").split(","))
        return [item for item in items if item]
    return [value]


def _parse_timeout_range(value: object) -> tuple[float, float]:
    with suppress(ParseError, ValueError):
        low, high = map(values.parse_duration, _parse_list(value))
        if low <= high and high > 0:
            return low, high
    raise ParseError("two durations, the shorter first, such as (15, 120)")


def _import_object(value: object, expected: str) -> object:
    try:
        return import_string(value.strip()) if isinstance(value, str) else value
    except ImportError as error:
        raise ParseError(expected, f" Importing it failed: {error}") from error


def _parse_callable(value: object) -> Callable[[], Any]:
    expected = "the dotted path of a function or a class"
    imported = _import_object(value, expected)
    if not callable(imported):
        raise ParseError(expected)
    return imported


def _parse_store(value: object) -> str | None:
    aliases = {"default", *settings.DATABASES}
    alias = value.strip() if isinstance(value, str) else None
    if alias not in aliases:
        try:
            alias = (
                None if values.is_empty_value(value) or not values.parse_bool(value) else "default"
            )
        except ParseError:
            advice = values.suggest_name(value, aliases)
            raise ParseError("an alias in DATABASES, or False", advice) from None
    engine = settings.DATABASES.get(alias or "", {}).get("ENGINE", "dummy")
    return None if engine.endswith("dummy") else alias  # A project may have no database.


def _parse_mail_backend(value: object) -> str:
    if not isinstance(value, str):
        raise ParseError("a dotted path")
    if value != OrdoqConf.EMAIL_BACKEND:  # Skip the default, to avoid importing `smtplib`.
        _parse_callable(value)
    return value.strip()


def _read_context_items() -> tuple[object, ...]:
    return tuple(
        values.parse_value(
            "Each item of ORDOQ_CONTEXT", _parse_context_item, item, ImproperlyConfigured
        )
        for item in _read_setting("CONTEXT", _parse_list)
    )


def _parse_context_item(value: object) -> Carrier | ContextVar[Any]:
    expected = "the dotted path of a function, a threading.local, an asgiref Local or a ContextVar"
    imported = _import_object(value, expected)
    if isinstance(imported, (threading.local, Local)) and isinstance(value, str):
        return LocalCarrier(value.strip(), imported)
    if isinstance(imported, ContextVar):
        return imported
    if not callable(imported):
        raise ParseError(expected)
    return FunctionCarrier(imported)


def _parse_directory(value: object) -> Path:
    if isinstance(value, (str, os.PathLike)):
        path = Path(os.path.expanduser(os.fsdecode(value).strip()))
        if path.is_absolute():
            return path
    # A relative path would resolve differently in the server and in a shell.
    raise ParseError("an absolute path")


def _parse_presets(value: object) -> Mapping[str, Mapping[Any, object]]:
    if values.is_empty_value(value):
        return {}
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str) and name and isinstance(raw_options, Mapping)
        for name, raw_options in value.items()
    ):
        raise ParseError("a dict from names to options, such as {'email': {'retry': 3}}")
    return value


def _parse_preset(name: str, raw_options: Mapping[Any, object]) -> dict[str, Any]:
    subject = f"ORDOQ_PRESETS[{name!r}]"
    preset = options.parse_options(subject, options.PRESET, raw_options, ImproperlyConfigured)
    if preset.get("backend") and preset.get("fallback"):
        raise ImproperlyConfigured(
            f"{subject} accepts 'backend' or 'fallback', but got both. 'backend' forwards every "
            "job, so 'fallback' would never apply."
        )
    if preset.get("dedicated") and (preset.get("backend") or preset.get("fallback")):
        raise ImproperlyConfigured(
            f"{subject} is dedicated, so ordoq_worker runs all its jobs. Remove its 'backend' or "
            "'fallback'."
        )
    options.check_database(subject, preset, settings.DATABASES, ImproperlyConfigured)
    return preset
