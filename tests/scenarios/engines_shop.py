"""A module with a `django.tasks` task, which a Celery worker imports with `--include`."""

from django.tasks import task

from tests.project.tasks import record


@task(queue_name="durable")
def record_sale():
    record("sale")
