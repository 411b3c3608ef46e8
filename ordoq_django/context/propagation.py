"""Captures the enqueuer's state and applies it to a job."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import Context, ContextVar
from datetime import UTC, tzinfo
from operator import attrgetter
from typing import Any, NamedTuple

from asgiref.local import Local
from django.conf import settings
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from .._internals import asgiref
from ..core.current import current_attempt
from ..core.queue import is_in_event_loop
from . import libraries
from .carriers import Carrier

type _Readers = Mapping[Carrier, Callable[[], Any]]

DEFAULT_LANGUAGE = ""  # Not None, which means that translation is deactivated.


class PropagatedContext(NamedTuple):
    """The state that is propagated in addition to the context variables."""

    language: str | None = DEFAULT_LANGUAGE
    zone: tzinfo | None = None
    script_prefix: str | None = None
    urlconf: Any = None
    states: Sequence[tuple[Carrier, Any]] = ()
    # Whether the deserialized `states` contain model instances that are not yet fetched.
    has_rows: bool = False
    # Set only if the job may be forwarded, so that each attempt is sent with the original values.
    encoded_arguments: Any = None
    encoded_states: dict[str, object] | None = None

    def activate(self) -> None:
        """Apply the Django state. Nothing is undone, so the current context must be disposable."""
        if self.states or self.encoded_arguments:  # The cache must not keep these values alive.
            self._activate_django_state()
            return
        # Django's activation functions take longer than a short job, so cache their effect.
        if _last_activated.propagated is not self:
            (context := Context()).run(self._activate_django_state)
            _last_activated.propagated, _last_activated.variables = self, [*context.items()]
        for variable, value in _last_activated.variables:
            variable.set(value)

    def _activate_django_state(self) -> None:
        if self.language is None:
            translation.deactivate_all()
        elif self.language:
            translation.activate(self.language)
        if self.zone is not None:
            timezone.activate(self.zone)
        # Apply the setting as `django.setup()` does, or `reverse()` would omit the prefix.
        if prefix := self.script_prefix or settings.FORCE_SCRIPT_NAME:
            set_script_prefix(prefix)
        if self.urlconf is not None:
            set_urlconf(self.urlconf)

    @contextmanager
    def enter_states(self, *, on_another_thread: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for carrier, state in self.states:
                if carrier.is_thread_bound or not on_another_thread:
                    stack.enter_context(carrier.enter(state))
            yield


class _LastActivated(threading.local):
    """A per-thread cache, because asgiref tags each value with the thread that set it."""

    propagated: PropagatedContext | None = None
    variables: Sequence[tuple[ContextVar[Any], object]] = ()


_last_activated = _LastActivated()
_EMPTY_CONTEXT = PropagatedContext()
_get_name = attrgetter("name")


class ContextCapturer:
    def __init__(self, configured_carriers: Sequence[Carrier]) -> None:
        self._configured_carriers = configured_carriers
        self.carriers: Sequence[Carrier] = ()
        # Django's getters cost more than the rest of an enqueue, so their variables are checked
        # first.
        self._language = asgiref.find_variable_set_by(translation.deactivate_all)
        self._zone = asgiref.find_variable_set_by(lambda: timezone.activate(UTC))
        self._prefix = asgiref.find_variable_set_by(lambda: set_script_prefix("/"))
        self._urlconf = asgiref.find_variable_set_by(lambda: set_urlconf("any"))
        self._django_variables = {self._prefix, self._urlconf, self._language, self._zone}
        # The thread id and variable values of the last capture, and the result for them.
        self._last_capture: tuple[object, PropagatedContext | None] = (None, None)
        # The last context with nothing to propagate. A copy of it compares equal in constant time.
        self.bare_context: Context | None = None
        self._root_urlconf = getattr(settings, "ROOT_URLCONF", None)
        self._has_forced_prefix = bool(settings.FORCE_SCRIPT_NAME)
        self.detect_libraries()

    def detect_libraries(self) -> None:
        self.carriers = (*libraries.find_active_carriers(), *self._configured_carriers)
        self.reads_threads = any(
            carrier.is_thread_bound or carrier.needs_worker for carrier in self.carriers
        )
        self.bare_context = None

    def capture(self, context: Context, has_variables: bool) -> PropagatedContext | None:
        """Capture the caller's state. `context` must be a copy of the current context."""
        # Compare only Django's variables: comparing another library's values could run its code.
        get, (cached_key, propagated) = context.get, self._last_capture
        key = (
            threading.get_ident(),
            get(self._language),
            get(self._zone),
            get(self._prefix),
            get(self._urlconf),
        )
        if key != cached_key:
            self._last_capture = key, (propagated := self._read_django_state(context))
        if self.carriers:
            return (propagated or _EMPTY_CONTEXT)._replace(states=self._read_states(self.carriers))
        if propagated is None and not has_variables and all(map(self._is_inert, context.items())):
            self.bare_context = context
        return propagated

    def _is_inert(self, item: tuple[ContextVar[Any], object]) -> bool:
        """Return True if jobs do not inherit the variable and comparing it runs no foreign code."""
        variable, value = item
        is_asgiref_variable = (
            variable.name in asgiref.VARIABLES and type(value).__eq__ is object.__eq__
        )
        return is_asgiref_variable or variable in self._django_variables

    def _read_django_state(self, context: Context) -> PropagatedContext | None:
        # Read the values now: some asgiref versions mutate them in place later, and others hide
        # them.
        prefix = get_script_prefix() if self._prefix in context else "/"
        urlconf = get_urlconf() if self._urlconf in context else None
        language = translation.get_language() if self._language in context else DEFAULT_LANGUAGE
        propagated = PropagatedContext(
            DEFAULT_LANGUAGE if language == settings.LANGUAGE_CODE else language,
            timezone.get_current_timezone() if self._zone in context else None,
            None if prefix == "/" else prefix,
            None if urlconf == self._root_urlconf else urlconf,
        )
        return propagated if propagated != _EMPTY_CONTEXT or self._has_forced_prefix else None

    def _read_states(self, carriers: Sequence[Carrier]) -> list[tuple[Carrier, Any]]:
        # For an async view, middleware sets thread-locals on the sync thread, not the loop's
        # thread.
        is_view = is_in_event_loop() and current_attempt.get() is None
        readers = _request_threads.get_readers() if is_view else {}
        states = []
        for carrier in carriers:
            state = carrier.create_reader()()
            states.append(
                (carrier, readers[carrier]() if carrier in readers and not state else state)
            )
        return states

    def qualify_with_tenant(self, name: str) -> str:
        """Append the current tenant to `name`. Tenants' rows can have the same ids, so one tenant's
        job could otherwise replace another's."""
        states = self._read_states([carrier for carrier in self.carriers if carrier.has_tenants])
        return "@".join(
            [name, *filter(None, (carrier.get_tenant_key(state) for carrier, state in states))]
        )

    def record_request(self) -> None:
        """Register state readers. Call this on the thread that runs the request's sync code."""
        if thread_bound := [carrier for carrier in self.carriers if carrier.is_thread_bound]:
            _request_threads.set_readers(
                {carrier: carrier.create_reader() for carrier in thread_bound}
            )


class _RequestThreads:
    """Lets a request's coroutines read the state of the request's sync thread."""

    def __init__(self) -> None:
        self._wsgi_local = Local()
        # Under ASGI, context variables that a signal receiver sets are not visible to the view.
        self._readers_by_asgi_request: weakref.WeakKeyDictionary[Any, _Readers] = (
            weakref.WeakKeyDictionary()
        )

    def set_readers(self, readers: _Readers) -> None:
        if (request := asgiref.get_asgi_request()) is None:
            self._wsgi_local.readers = readers
        else:
            self._readers_by_asgi_request[request] = readers

    def get_readers(self) -> _Readers:
        if (request := asgiref.get_asgi_request()) is None:
            return getattr(self._wsgi_local, "readers", {})
        return self._readers_by_asgi_request.get(request, {})


_request_threads = _RequestThreads()


def has_variables(context: Context) -> bool:
    """Return True if `context` has any variable that a job inherits."""
    return not asgiref.VARIABLES.issuperset(map(_get_name, context))


def inherit_context(captured: Context) -> None:
    """Copy the enqueuer's variables into the current context, which must be a new one."""
    for variable in captured:
        if variable.name not in asgiref.VARIABLES:
            variable.set(captured[variable])
