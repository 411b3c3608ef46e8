"""A Sentry scope for each attempt, forked from the enqueuer's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from .._internals.libraries import override_sentry_user
from ..core.current import current_attempt
from .carriers import Carrier, Decoder, Encoder


@dataclass(slots=True)
class _Scopes:
    enqueuer_scopes: tuple[Any, Any]  # The isolation scope, and the current one.
    trace_headers: dict[str, str]  # The trace headers from a stored job's payload.
    # Lets the job's events include the data that its last attempt set.
    last_attempt_scopes: tuple[Any, Any] | None = None


class SentryCarrier(Carrier):
    def __init__(self, name: str, sdk: ModuleType) -> None:
        self.name = name
        self._sdk = sdk

    def create_reader(self) -> Callable[[], _Scopes | None]:
        return self._fork_scopes

    def _fork_scopes(self) -> _Scopes | None:
        sdk = self._sdk
        if not sdk.is_initialized():
            return None
        # Fork at enqueue time, because the request continues to modify its scopes.
        scopes = sdk.get_isolation_scope().fork(), sdk.get_current_scope().fork()
        for scope in scopes:
            override_sentry_user(scope)
        return _Scopes(scopes, {})

    @contextmanager
    def enter(self, state: _Scopes | None) -> Iterator[None]:
        attempt = current_attempt.get()
        if state is None:
            yield
            return
        is_attempt = attempt is not None and not attempt.job.spec.is_callback
        base = (
            state.enqueuer_scopes
            if is_attempt
            else state.last_attempt_scopes or state.enqueuer_scopes
        )
        isolation, current = (scope.fork() for scope in base)
        with self._sdk.scope.use_isolation_scope(isolation), self._sdk.scope.use_scope(current):
            if attempt is not None and is_attempt:
                state.last_attempt_scopes = isolation, current
                set_transaction_name(current, attempt.job.spec.path)
                if state.trace_headers:
                    self._sdk.continue_trace(state.trace_headers)
            yield

    def create_empty_state(self) -> _Scopes | None:
        return self._fork_scopes()

    def serialize_state(self, state: _Scopes | None, dump: Encoder) -> object:
        """Serialize only the trace headers, which is all that Sentry sends between processes."""
        sdk = self._sdk
        return state and {"sentry-trace": sdk.get_traceparent(), "baggage": sdk.get_baggage()}

    def deserialize_state(self, data: Any, load: Decoder) -> _Scopes | None:
        state = self._fork_scopes()
        if state is not None and data:
            state.trace_headers = {header: value for header, value in data.items() if value}
        return state


def set_transaction_name(scope: Any, task: str) -> None:
    """Set the transaction name of the events in `scope` to `task`.

    `Scope.set_transaction_name()` would also rename the request's transaction.
    """

    def set_event_transaction(event: dict[str, Any], hint: object) -> dict[str, Any]:
        if event.get("type") != "transaction":
            event.update(transaction=task, transaction_info={"source": "task"})
        return event

    scope.add_event_processor(set_event_transaction)
