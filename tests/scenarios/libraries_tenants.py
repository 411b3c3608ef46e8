"""Scenarios for tests/e2e/libraries/test_tenants.py."""

from django.apps import apps
from django.conf import settings
from django.contrib.contenttypes.models import ContentType
from django.db import connection

import ordoq_django as ordoq
from tests.e2e.libraries.tenants import models
from tests.project import tasks
from tests.support import wait_until
lazy from tests.e2e.libraries.tenants.urls import read_rows


def create_tenants(names):
    models.create_tenants(names)


def create_app_tables(app_label):
    with connection.schema_editor() as editor:
        for model in apps.get_app_config(app_label).get_models():
            editor.create_model(model)


def log_content_type():
    content_type = ContentType.objects.get_for_model(models.Secret)
    tasks.append_log_line(f"ran {connection.schema_name}={content_type.pk}")


@ordoq.ordoq_task
def log_content_type_twice():
    log_content_type()
    tasks.wait_for_file("go")
    log_content_type()


def interleave_content_type_lookups():
    for schema, pk in (("blue", 12), ("green", 13)):
        connection.cursor().execute(
            f"CREATE TABLE {schema}.django_content_type AS "
            f"SELECT {pk} AS id, 'tenants' AS app_label, 'secret' AS model"
        )
    models.activate_tenant("blue")
    log_content_type_twice.enqueue()
    wait_until((settings.PROJECT_DIRECTORY / "execution_log").exists)
    models.activate_tenant("green")
    log_content_type()
    (settings.PROJECT_DIRECTORY / "go").touch()


def replace_and_cancel_named_jobs(tenants):
    ordoq.pause()
    for tenant in tenants * 2:
        models.activate_tenant(tenant)
        read_rows.using(name="row:1", on_duplicate="replace").enqueue(tenant, "returns")
    assert ordoq.cancel("row:1")
    ordoq.resume()
