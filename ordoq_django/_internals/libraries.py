"""Access to third-party libraries' private state. `tests/e2e/libraries` tests each library."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import CellType, FunctionType, ModuleType
from typing import Any

from django.apps import apps
from django.db import connections
from django.db.models.signals import pre_save
from django.http import HttpRequest

from .patching import assert_internals

LOCALS: dict[str, Callable[[ModuleType], Any]] = {
    "django-multitenant": attrgetter("_context"),
    "django-multidb-router": attrgetter("_locals"),
    "django-log-request-id": attrgetter("local"),
    "django-crum": attrgetter("_thread_locals"),
    "django-currentuser": attrgetter("_thread_locals"),
    "django-simple-history": attrgetter("HistoricalRecords.context"),
}


def get_auditlog_data(context: ModuleType) -> dict[str, Any]:
    """Return django-auditlog's context data, or an empty dict outside `set_actor()`. On exit,
    `set_actor()` disconnects its receiver but leaves its context variable set."""
    data = dict(context.auditlog_value.get({}))
    receiver = data.pop("signal_duid") if data else None
    return data if any(entry[0][0] == receiver for entry in pre_save.receivers) else {}


@contextmanager
def enter_auditlog_context(context: ModuleType, data: dict[str, Any]) -> Iterator[None]:
    with context.set_extra_data(data.copy()):
        entered_value = context.auditlog_value.get()
        try:
            yield
        # On exit, auditlog disconnects the receiver named in the variable, which a nested block
        # overwrites.
        finally:
            context.auditlog_value.set(entered_value)


class _SchemaKeyedCache(dict[object, Any]):
    """Adds the current schema to each key, because Django indexes this cache by alias only."""

    def _make_key(self, alias: Any) -> object:
        return alias, getattr(connections[alias], "schema_name", None)

    def __getitem__(self, alias: Any) -> Any:
        return super().__getitem__(self._make_key(alias))

    def setdefault(self, alias: Any, default: Any = None, /) -> Any:
        return super().setdefault(self._make_key(alias), default)


def cache_content_types_by_schema() -> None:
    """Key the `ContentType` cache by tenant schema, since each tenant has its own ids.

    Guarantees that a job and a concurrent request never get each other's tenant's ids.
    django-tenants only clears the process-wide cache when the tenant changes.
    """
    meta, cache = apps.get_model("contenttypes.ContentType")._meta, _SchemaKeyedCache()
    # `meta.managers` holds copies of `meta.local_managers`.
    for manager in (*meta.local_managers, *meta.managers):
        assert_internals(isinstance(vars(manager).get("_cache"), dict), "ContentTypeManager._cache")
        vars(manager)["_cache"] = cache


def override_sentry_user(scope: Any) -> None:
    """Give Sentry's Django event processors a proxy request that has only `user` and no body.

    Guarantees that a job's Sentry event names the user who enqueued it. Sentry reads `request.user`
    when it sends the event, by which time the request may be freed or the user logged out.
    """
    scope._event_processors[:] = map(_rebind_processor, scope._event_processors)


def _rebind_processor(processor: Any) -> Any:
    if not getattr(processor, "__module__", "").startswith("sentry_sdk.integrations.django"):
        return processor
    cells = tuple(
        CellType(_substitute_request(cell.cell_contents)) for cell in processor.__closure__ or ()
    )
    return FunctionType(processor.__code__, processor.__globals__, closure=cells)


def _substitute_request(cell_value: object) -> object:
    request = cell_value() if isinstance(cell_value, weakref.ref) else cell_value
    if not isinstance(request, HttpRequest):
        return cell_value
    proxy = HttpRequest()
    vars(proxy)["user"] = vars(request).get("user")
    return proxy if request is cell_value else lambda: proxy
