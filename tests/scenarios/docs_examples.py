"""Scenarios of `tests/e2e/test_docs_examples.py`, which builds the `shop` app from the docs."""

from shop import orders, partner, tasks
lazy import pytest

import ordoq_django as ordoq
from ordoq_django.testing import hold_jobs


def check_celery_page():
    with hold_jobs() as jobs:
        partner.statuses[:] = [429, None, 200]
        tasks.push.enqueue(5)
        assert len(jobs.run_all()) == 4 and orders.calls == [("confirm", 5)]


def check_retries_page():
    with hold_jobs() as jobs:
        partner.statuses[:] = [429, None, 400]
        tasks.push.enqueue(5)
        with pytest.raises(ordoq.Fail):
            jobs.run_all()
        assert orders.calls == [("mark_failed", 5, "rejected")]


def check_timing_page():
    with hold_jobs() as jobs:
        tasks.page_saved(5)
        tasks.page_saved(5)
        tasks.clean_up.enqueue()
        jobs.run_all()
        assert orders.calls == [("delete_abandoned",), ("index", 5)]
