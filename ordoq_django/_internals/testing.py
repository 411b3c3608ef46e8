"""Hooks into Django's test environment, which sends no signal at setup or teardown."""

import sys
from collections.abc import Callable
from typing import Any

from django.db import transaction
lazy from django.db.backends.base.creation import BaseDatabaseCreation
lazy from django.test import SimpleTestCase
lazy from django.test.utils import setup_test_environment

from .db import Connection
from .patching import assert_internals, wrap_method

MODULE = "django.test.utils"  # No test environment exists until this module is imported.


def get_test_environment() -> object:
    """Return an object that identifies the active test environment, or None if there is none."""
    utils = sys.modules.get(MODULE)
    # The module may be only partially imported.
    if utils is None or not hasattr(utils, "teardown_test_environment"):
        return None
    return getattr(utils._TestState, "saved_data", None)


def register_test_teardown_hook(hook: Callable[[], object]) -> None:
    """Call `hook` before `teardown_test_environment()` restores the real mail backend.

    Guarantees that a job left over from a test cannot send real mail.
    """
    state = sys.modules[MODULE]._TestState
    saved = state.saved_data

    class SavedDataProxy:
        def __getattr__(self, name: str) -> Any:  # Only the teardown reads `saved_data`.
            hook()
            return getattr(saved, name)

    state.saved_data = SavedDataProxy()


def watch_tests(
    *, after_atomic_block: Callable[[Connection], object], at_test_end: Callable[[], object]
) -> None:
    """Call `after_atomic_block` after each `atomic()` block, and `at_test_end` after each test and
    before a test database is destroyed.

    Guarantees that jobs run inside a `TestCase`, which never commits, and that no job outlives its
    test or the test database.
    """
    assert_internals(
        "saved_data" in setup_test_environment.__code__.co_names, "_TestState.saved_data"
    )

    def exit_atomic_block(
        original: Callable[..., Any], block: transaction.Atomic, *error: Any
    ) -> Any:
        try:
            return original(block, *error)
        finally:
            after_atomic_block(transaction.get_connection(block.using))

    def run_cleanups(original: Callable[..., Any], test: object) -> Any:
        try:
            return original(test)
        finally:
            at_test_end()

    def destroy_test_database(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        at_test_end()
        return original(*args, **kwargs)

    wrap_method(transaction.Atomic, "__exit__", exit_atomic_block)
    wrap_method(SimpleTestCase, "doCleanups", run_cleanups)
    wrap_method(BaseDatabaseCreation, "destroy_test_db", destroy_test_database)
