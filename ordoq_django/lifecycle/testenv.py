"""Integrates with Django's test environment, which sends no signal at setup or teardown."""

import functools
from collections.abc import Callable

from .._internals import testing
from ..execution import transactions

_watched_environment: object = None


def watch_test_environment(on_end: Callable[[], object]) -> bool:
    """Return True if tests are running. If so, call `on_end` after each test and at teardown."""
    global _watched_environment
    environment = testing.get_test_environment()
    if environment is not None and environment is not _watched_environment:
        _install_test_hooks(on_end)
        testing.register_test_teardown_hook(on_end)
        _watched_environment = testing.get_test_environment()
    return environment is not None


@functools.cache
def _install_test_hooks(on_end: Callable[[], object]) -> None:
    testing.watch_tests(
        after_atomic_block=transactions.simulate_test_transaction_end, at_test_end=on_end
    )
