"""Lets a worker thread reuse its cache clients across jobs, as a request thread does.

Django stores cache clients in the context, and each job runs in a new context.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from django.core.cache import caches

from .._internals.django import wrap_cache_client_creation


class _ThreadState(threading.local):
    clients: dict[str, tuple[object, Any]] | None = None  # Maps alias to (settings, client).
    is_shared = False


_this_thread = _ThreadState()


def reuse_clients_on_thread(*, is_shared: bool) -> None:
    """Enable cache client reuse on the calling thread.

    `is_shared` means that the thread's jobs overlap and may use their clients on other threads.
    """
    _this_thread.clients, _this_thread.is_shared = {}, is_shared
    _install_wrapper()


@functools.cache
def _install_wrapper() -> None:
    wrap_cache_client_creation(_get_or_create_client)


def _get_or_create_client(create_client: Callable[[str], Any], alias: str) -> Any:
    if (clients := _this_thread.clients) is None:
        return create_client(alias)
    settings, client = clients.get(alias, (None, None))
    if settings is not caches.settings[alias]:
        client = create_client(alias)
        # `RedisCache` has a connection pool. Other clients may not be thread-safe.
        if not _this_thread.is_shared or type(client).__name__ == "RedisCache":
            clients[alias] = caches.settings[alias], client
    return client
