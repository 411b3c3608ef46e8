"""Scenarios that prepare the database for tests/e2e/admin."""

from django.contrib.auth.models import Permission, User
from django.db import connection

from tests.project import tasks


def create_users():
    User.objects.create_superuser("root", password="root")
    User.objects.create_user("staff", password="staff", is_staff=True)
    for username, action in (("viewer", "view"), ("deleter", "delete")):
        user = User.objects.create_user(username, password=username, is_staff=True)
        user.user_permissions.add(Permission.objects.get(codename=f"{action}_storedjob"))


def run_blocking_jobs(*names):
    for name in names:
        tasks.report.using(name=name, timeout=100).enqueue("top secret", after="never")
    tasks.wait_for_file("never")


def enqueue_failing_and_delayed_jobs(markup):
    for _ in range(16):
        tasks.explode.enqueue(markup)
    tasks.record.using(name=markup, delay=3600).enqueue("top secret")


def enqueue_delayed_jobs(job_count):
    for label in range(job_count):
        tasks.record.using(delay=3600).enqueue(label)


def drop_controls_table():
    connection.cursor().execute("DROP TABLE ordoq_controls")
