"""Scenarios of `tests/e2e/test_stored_mail.py`."""

import os
import signal

from django.core import mail
from django.db import transaction
from django.db.models import F

import ordoq_django as ordoq
from ordoq_django.models import StoredJob


def send_mails(*subjects):
    messages = [(subject, "Body", None, ["to@example.com"]) for subject in subjects]
    return mail.send_mass_mail(messages)


def send_while_paused(*subjects):
    ordoq.pause()
    assert send_mails(*subjects) == len(subjects)


def send_and_kill_process():
    send_while_paused(*"123456")
    os.kill(os.getpid(), signal.SIGKILL)


def make_jobs_available():
    StoredJob.objects.update(available_at=F("due_at"))


def send_and_roll_back():
    with transaction.atomic():
        send_mails("1", "2")
        send_mails("3")
        transaction.set_rollback(True)


def send_after_set_rollback():
    with transaction.atomic():
        transaction.set_rollback(True)
        send_mails("1")
