"""Provides the `ordoq` fixture and a new queue per test. pytest loads it as an entry point."""

from collections.abc import Generator, Iterator

import pytest

from ._internals import testing
from .lifecycle import current
from .testing import HeldJobs, hold_jobs


@pytest.fixture
def ordoq() -> Iterator[HeldJobs]:
    """Hold the jobs that the test enqueues."""
    with hold_jobs() as jobs:
        yield jobs


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown() -> Generator[None]:
    _end_test()  # Before fixture teardown, because a job may be using the database.
    try:
        return (yield)
    finally:
        _end_test()


def _end_test() -> None:
    if testing.get_test_environment() is not None:
        current.end_test()
