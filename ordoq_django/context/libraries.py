"""Carriers for third-party libraries. Each is enabled once the project imports its library."""

import copy
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

from django.db import connections
from django.utils.functional import SimpleLazyObject

from .._internals import libraries as internals
from .carriers import Attributes, Carrier, Decoder, Encoder, LocalCarrier
from .sentry import SentryCarrier


class _SchemaTenantCarrier(Carrier):
    """Propagates the tenant that django-tenants sets on each of a thread's connections."""

    is_thread_bound = has_tenants = True

    def __init__(self, name: str, backend: ModuleType) -> None:
        self.name = name
        self._backend = backend
        self._public_schema = backend.get_public_schema_name()
        internals.cache_content_types_by_schema()

    def _list_connections(self) -> list[Any]:
        return [
            connection
            for connection in connections.all()
            if isinstance(connection, self._backend.DatabaseWrapper)
        ]

    def create_reader(self) -> Callable[[], Attributes]:
        tenant_connections = self._list_connections()
        return lambda: {
            connection.alias: (connection.tenant, connection.include_public_schema)
            for connection in tenant_connections
            if connection.schema_name != self._public_schema or not self._is_fake(connection.tenant)
        }

    def get_tenant_key(self, state: Attributes) -> str:
        return ",".join(
            sorted({tenant.schema_name for tenant, _ in state.values()} - {self._public_schema})
        )

    def _is_fake(self, tenant: object) -> bool:
        return type(tenant) is self._backend.FakeTenant

    @contextmanager
    def enter(self, state: Attributes) -> Iterator[None]:
        previous = self.create_reader()()
        try:
            self._apply_state(state)
            yield
        finally:
            self._apply_state(previous)

    def _apply_state(self, state: Attributes) -> None:
        current_state = self.create_reader()()
        for connection in self._list_connections():
            if connection.alias in state:
                connection.set_tenant(*state[connection.alias])
            # Skip connections that are already public, because the call clears a shared cache.
            elif connection.alias in current_state:
                connection.set_schema_to_public()

    def serialize_state(self, state: Attributes, dump: Encoder) -> object:
        return {
            alias: [vars(tenant), include_public_schema, None]
            if self._is_fake(tenant)
            else [None, include_public_schema, [dump(tenant), getattr(tenant, "domain_url", None)]]
            for alias, (tenant, include_public_schema) in state.items()
        }

    def _fetch_tenant(self, load: Decoder, row: object, domain_url: str | None) -> object:
        tenant = load(row, lazily=False)
        tenant.domain_url = domain_url  # The middleware sets this; it is not a model field.
        return tenant

    def deserialize_state(self, data: Any, load: Decoder) -> Attributes:
        return {
            alias: (
                self._backend.FakeTenant(**fake)
                if fake
                else SimpleLazyObject(partial(self._fetch_tenant, load, *row)),
                include_public_schema,
            )
            for alias, (fake, include_public_schema, row) in data.items()
        }


class _RowTenantCarrier(LocalCarrier):
    """Propagates django-multitenant's current tenant, which may be a list of tenants."""

    has_tenants = True

    def __init__(self, name: str, utils: ModuleType) -> None:
        super().__init__(name, internals.LOCALS[name](utils))

    def get_tenant_key(self, state: Attributes) -> str:
        tenant = state.get("tenant")
        tenants = tenant if isinstance(tenant, (list, tuple)) else [tenant]
        return ",".join(sorted(str(item.pk) for item in tenants if item is not None))


class _AuditlogCarrier(Carrier):
    """Re-enters auditlog's context. Its context variable is propagated anyway, but the signal
    receiver that reads the variable is disconnected when the request ends."""

    def __init__(self, name: str, context: ModuleType) -> None:
        self.name = name
        self._context = context

    def create_reader(self) -> Callable[[], Attributes]:
        return lambda: internals.get_auditlog_data(self._context)

    def enter(self, state: Attributes) -> AbstractContextManager[object]:
        return internals.enter_auditlog_context(self._context, state) if state else nullcontext()

    def serialize_state(self, state: Attributes, dump: Encoder) -> object:
        return dump(_resolve_callables(state))


def _copy_request(attributes: Attributes) -> Attributes:
    """Copy the request, so that a later logout does not change the job's user, and the job does not
    change the request's user."""
    if attributes.get("request") is None:
        return attributes
    request = copy.copy(attributes["request"])
    vars(request)["ordoq_is_a_copy"] = True  # Allows the codec to serialize part of the request.
    return attributes | {"request": request}


def _resolve_callables(attributes: Attributes) -> Attributes:
    return {name: value() if callable(value) else value for name, value in attributes.items()}


class _Library(NamedTuple):
    module: str
    carrier_factory: Callable[[str, ModuleType], Carrier]


def _make_local_factory(
    snapshot: Callable[[Attributes], Attributes] = dict,
) -> Callable[[str, ModuleType], Carrier]:
    return lambda name, module: LocalCarrier(name, internals.LOCALS[name](module), snapshot)


# Tenants precede users, because a user's row may be in a tenant's tables.
_LIBRARIES = {
    "sentry-sdk": _Library("sentry_sdk", SentryCarrier),
    "django-tenants": _Library("django_tenants.postgresql_backend.base", _SchemaTenantCarrier),
    "django-multitenant": _Library("django_multitenant.utils", _RowTenantCarrier),
    "django-multidb-router": _Library("multidb.pinning", _make_local_factory()),
    "django-log-request-id": _Library("log_request_id", _make_local_factory()),
    "django-crum": _Library("crum", _make_local_factory(_copy_request)),
    "django-currentuser": _Library(
        "django_currentuser.middleware", _make_local_factory(_resolve_callables)
    ),
    "django-simple-history": _Library("simple_history.models", _make_local_factory(_copy_request)),
    "django-auditlog": _Library("auditlog.context", _AuditlogCarrier),
}


@cache
def _get_carrier(name: str) -> Carrier:
    library = _LIBRARIES[name]
    return library.carrier_factory(name, importlib.import_module(library.module))


def find_active_carriers() -> list[Carrier]:
    # `_get_carrier()` imports the module, which waits if another thread is still importing it.
    return [
        _get_carrier(name) for name, library in _LIBRARIES.items() if library.module in sys.modules
    ]


def import_libraries(names: Iterable[str]) -> None:
    """Import the libraries in `names` for a stored job. This process may not have imported them,
    for example if only middleware refers to them."""
    for name in _LIBRARIES.keys() & names:
        _get_carrier(name)
