"""Scenarios for tests/e2e/store/test_schedules.py."""

from django.db import transaction

from ordoq_django.checks import check
from ordoq_django.models import Schedule
from tests.project import tasks


def lock_schedule_row():
    with transaction.atomic():
        Schedule.objects.select_for_update().get(pk="billing.tasks.run_billing")
        tasks.append_log_line("locked")
        tasks.wait_for_file("never")


def define_schedule_and_print_check_ids():
    import tests.scenarios.store_scheduled_tasks.monthly  # noqa: F401

    print(*(message.id for message in check()))
