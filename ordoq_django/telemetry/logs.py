"""Writes events, with structlog's bound fields, to the standard library logger `ordoq`."""

import logging
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.utils.log import RequireDebugTrue

from ..context.log_fields import get_log_fields
from ..core.text import escape_unprintable, format_value_safely, truncate_text
from . import tracebacks
from .handler_isolation import IsolatedHandlers, iter_handlers

# A field must not overwrite a standard `LogRecord` attribute.
_RESERVED_ATTRIBUTES = frozenset((*vars(logging.makeLogRecord({})), "message", "asctime"))
_needs_no_quotes = re.compile(r"[!#-<>-\[\]-~]{1,500}").fullmatch


class EventLogger:
    """Builds log records directly, independently of the project's structlog configuration."""

    def __init__(self, on_drop: Callable[[], object]) -> None:
        # Get the logger only after LOGGING is applied, since that may disable existing loggers.
        self._logger = logging.getLogger("ordoq")
        self.is_enabled = self._logger.isEnabledFor
        self.handlers = IsolatedHandlers(self._logger, on_drop)
        # Records must pass through a logger, because error trackers patch `Logger.callHandlers()`.
        self._isolated_logger = logging.Logger(self._logger.name)
        self._isolated_logger.filters = self._logger.filters
        self._isolated_logger.addHandler(self.handlers)

    def log(
        self, level: int, event: str, fields: dict[str, Any], error: BaseException | None = None
    ) -> None:
        if self.is_enabled(level):
            self._isolated_logger.handle(self._build_record(level, event, fields, error))

    def _build_record(
        self, level: int, event: str, fields: dict[str, Any], error: BaseException | None = None
    ) -> logging.LogRecord:
        for name, value in get_log_fields().items():
            if name != "event":
                fields.setdefault(name, value)
        template, names = _build_template(event, tuple(fields))
        exc_info = exc_text = None
        if error is not None and error.__traceback__ is not None:
            error, exc_text = tracebacks.prepare_for_logging(error)
            exc_info = type(error), error, error.__traceback__
        # `Logger.log()` would walk the stack only to report this line as the caller.
        values = tuple(map(_quote_value, fields.values()))
        record = self._logger.makeRecord("ordoq", level, __file__, 0, template, values, exc_info)
        vars(record).update(zip(names, fields.values(), strict=True), event=event)
        record.exc_text = exc_text
        return record


def has_active_handler(logger: logging.Logger, level: int) -> bool:
    """Return True if a handler of `logger` might write a record at `level`.

    Django's default LOGGING enables INFO, for a handler that only writes when DEBUG is on.
    """
    for handler in iter_handlers(logger) if logger.isEnabledFor(level) else ():
        needs_debug = RequireDebugTrue in map(type, handler.filters)
        if handler.level <= level and (not needs_debug or settings.DEBUG):
            return True
    return False


@lru_cache(maxsize=256)
def _build_template(event: str, keys: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Return a constant template, which error trackers group by, and the record attribute names."""
    pairs = "".join(f" {escape_unprintable(key).replace('%', '%%')}=%s" for key in keys)
    return event + pairs, tuple(f"{key}_" if key in _RESERVED_ATTRIBUTES else key for key in keys)


def _quote_value(value: object) -> object:
    if type(value) is int:
        return value
    text = value if type(value) is str else format_value_safely(value)
    if _needs_no_quotes(text):
        return text
    text = truncate_text(text, tracebacks.MAX_TEXT).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escape_unprintable(text)}"'
