"""Sends exactly one Sentry event per Ordoq error, however Sentry's logging integration is set
up."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..context.sentry import set_transaction_name

# Django's Tasks API logs a failure as well.
_LOGGERS = ("ordoq", "django.tasks", "django_tasks")


def is_in_use() -> bool:
    sdk = sys.modules.get("sentry_sdk")
    return sdk is not None and sdk.is_initialized()


@contextmanager
def capture_error_event(
    name: str, fields: Mapping[str, Any], error: BaseException | None
) -> Iterator[None]:
    """Send a Sentry event, and drop the duplicates that log records in the block would create."""
    with sys.modules["sentry_sdk"].new_scope() as scope:
        scope.set_tag("ordoq.event", name)
        scope.set_context("ordoq", dict(fields))
        if "task" in fields:
            set_transaction_name(scope, fields["task"])
        if error is None:
            scope.capture_message(f"{name}: {fields.get('reason', '')}", level="error")
        else:
            scope.capture_exception(error)
        scope.add_event_processor(_drop_duplicate_event)
        yield


def _drop_duplicate_event(event: object, hint: Mapping[str, Any]) -> object:
    return None if getattr(hint.get("log_record"), "name", None) in _LOGGERS else event
