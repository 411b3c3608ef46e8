"""Carriers. Each propagates one piece of the enqueuer's state that no context variable holds."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from asgiref.local import Local

from .._internals import asgiref
from ..core.errors import SerializationError

type ContextFactory = Callable[[], AbstractContextManager[object]]
type Attributes = dict[str, Any]
# The codec's `dump()` and `load()`.
type Encoder = Callable[[Any], object]
type Decoder = Callable[..., Any]


class Carrier(ABC):
    name: str  # Stored jobs contain this name, so it must not change.
    # Whether the state is thread-local. If so, it is entered on every thread that serves the job.
    is_thread_bound = False
    needs_worker = False  # Whether `enter()` requires a thread that only this job uses.
    has_tenants = False
    can_store = True
    # Whether the state is derived from context variables and so needs no serialization.
    is_recreated = False

    @abstractmethod
    def create_reader(self) -> Callable[[], Any]:
        """Return a function that reads the current thread's state, even from another thread.

        The function returns a falsy value if there is no state. It must not run a query.
        """

    @abstractmethod
    def enter(self, state: Any) -> AbstractContextManager[object]:
        """Return a context manager that applies `state` and restores the previous state on exit."""

    def get_tenant_key(self, state: Any) -> str:
        """Return the identifier of the tenant in `state`, or "" if there is no tenant."""
        return ""

    def get_thread_attributes(self) -> Attributes | None:
        """Return the dict that holds this thread's state, if all its coroutines share that dict."""
        return None

    def create_empty_state(self) -> Any:
        """Return the state for a stored job whose payload has none for this carrier."""
        return {}

    def serialize_state(self, state: Any, dump: Encoder) -> object:
        """Return `state` as JSON-compatible data, or raise `SerializationError`."""
        return dump(state)

    def deserialize_state(self, data: Any, load: Decoder) -> Any:
        """Rebuild the state from `data` without a query. Model instances are fetched lazily."""
        return load(data)


class LocalCarrier(Carrier):
    """Propagates all attributes of a `threading.local` or an asgiref `Local`."""

    def __init__(
        self,
        name: str,
        local: threading.local | Local,
        snapshot: Callable[[Attributes], Attributes] = dict,
    ) -> None:
        self.name = name
        self._local = local
        self._snapshot = snapshot
        self.is_thread_bound = isinstance(local, threading.local) or asgiref.is_per_thread(local)

    def _get_attributes(self) -> Attributes:
        local = self._local
        return (
            vars(local)
            if isinstance(local, threading.local)
            else asgiref.get_local_attributes(local)
        )

    def get_thread_attributes(self) -> Attributes | None:
        return vars(self._local) if isinstance(self._local, threading.local) else None

    def create_reader(self) -> Callable[[], Attributes]:
        attributes = self._get_attributes()  # A thread uses the same dict for its whole lifetime.
        return lambda: self._snapshot(attributes.copy())

    @contextmanager
    def enter(self, state: Attributes) -> Iterator[None]:
        previous = self._get_attributes().copy()
        try:
            self._replace_attributes(self._snapshot(state))
            yield
        finally:
            self._replace_attributes(previous)

    def _replace_attributes(self, attributes: Attributes) -> None:
        if isinstance(self._local, threading.local):
            vars(self._local).clear()
            vars(self._local).update(attributes)
        else:
            asgiref.replace_attributes(self._local, attributes)


class FunctionCarrier(Carrier):
    """Wraps a user function that returns a factory of context managers.

    If the factory is a `partial`, its arguments are stored and later passed to `func.resume`.
    """

    def __init__(self, func: Callable[[], ContextFactory]) -> None:
        self.func = func
        self.name = f"{func.__module__}.{getattr(func, '__qualname__', type(func).__name__)}"
        self._resume: Any = getattr(func, "resume", None)
        self.can_store = self._resume is not None
        self.is_recreated = self.name.startswith("ordoq_django.")
        self.needs_worker = not self.is_recreated

    def create_reader(self) -> Callable[[], ContextFactory]:
        return self.func

    def enter(self, state: ContextFactory) -> AbstractContextManager[object]:
        return state()

    def create_empty_state(self) -> ContextFactory:
        return nullcontext

    def serialize_state(self, state: ContextFactory, dump: Encoder) -> object:
        if not isinstance(state, partial):
            raise SerializationError("a factory that is not a functools.partial")
        return dump([state.args, state.keywords])

    def deserialize_state(self, data: Any, load: Decoder) -> ContextFactory:
        args, keywords = load(data)
        return partial(self._resume, *args, **keywords)
