"""django-tenants and django-multitenant, without any Ordoq setting for them."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until
from tests.support.project import ASGI, GUNICORN, WSGI

TENANTS = ("blue", "green", "red")
APPS = [
    "ordoq_django",
    "django.contrib.contenttypes",
    "tests.project",
    "tests.e2e.libraries.tenants",
]
SERVERS = {
    "wsgi": f"{GUNICORN} -k gthread --threads 4 {WSGI}",
    "asgi": f"uvicorn {ASGI} --port {{port}} --no-access-log",
}


@pytest.fixture(params=["django-tenants", "django-multitenant"])
def default_owners(request, project, postgres):
    """Configure the project, and return the row owners visible to a job without a tenant."""
    database = postgres.create_database()
    project.configure(
        INSTALLED_APPS=APPS,
        ROOT_URLCONF="tests.e2e.libraries.tenants.urls",
        DATABASES={"default": database},
        MIDDLEWARE=["tests.e2e.libraries.tenants.models.create_tenant_middleware"],
    )
    if request.param == "django-tenants":
        project.configure(
            INSTALLED_APPS=["django_tenants", *APPS],
            SHARED_APPS=["django_tenants", *APPS],
            TENANT_APPS=APPS[-1:],
            TENANT_MODEL="tenants.Customer",
            TENANT_DOMAIN_MODEL="tenants.Domain",
            SHOW_PUBLIC_IF_NO_TENANT_FOUND=True,
            DATABASES={"default": database | {"ENGINE": "django_tenants.postgresql_backend"}},
            DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
            MIDDLEWARE=["django_tenants.middleware.main.TenantMainMiddleware"],
        )
    project.run_scenario("libraries_tenants.create_tenants", TENANTS)
    return "public" if request.param == "django-tenants" else "+".join(TENANTS)


def send_requests(project, default_owners, task_names, behaviors):
    """Enqueue a job for each combination of parameters, and return the expected log labels."""
    views = ("enqueue_in_sync_view", "aenqueue_in_async_view", "enqueue_in_async_view")
    cases = list(itertools.product((*TENANTS[:2], "unknown"), views, task_names, behaviors))
    random.Random(1).shuffle(cases)

    def send_request(case):
        tenant, view, task_name, behavior = case
        label = ".".join(case)
        project.get(f"/{view}/{task_name}/{behavior}/{label}", Host=f"{tenant}.test")
        return f"{label}={default_owners if tenant == 'unknown' else tenant}"

    with ThreadPoolExecutor(4) as executor:
        return sorted(executor.map(send_request, cases))


@pytest.mark.parametrize(("server", "max_age"), [("wsgi", 0), ("wsgi", None), ("asgi", 0)])
def test_job_reads_only_enqueuing_tenant_rows_regardless_of_previous_job(
    project, default_owners, server, max_age
):
    project.settings["DATABASES"]["default"]["CONN_MAX_AGE"] = max_age
    project.configure(ORDOQ_WORKERS=2)
    project.serve(SERVERS[server], path=None)
    behaviors = ("returns", "fails", "hangs", "uses-thread")
    expected = send_requests(project, default_owners, ("read_rows", "read_rows_async"), behaviors)
    wait_until(lambda: len(project.completed_labels) == len(expected))
    assert project.completed_labels == expected


@pytest.mark.parametrize("default_owners", ["django-tenants"], indirect=True)
def test_content_type_cache_is_isolated_between_job_and_enqueuer_tenants(project, default_owners):
    project.run_scenario("libraries_tenants.interleave_content_type_lookups")
    assert project.completed_labels == ["blue=12", "blue=12", "green=13"]


def test_forwarded_job_runs_with_enqueuing_tenant(project, default_owners):
    project.configure(
        INSTALLED_APPS=[*project.settings["INSTALLED_APPS"], "django_tasks_db"],
        TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
        ORDOQ_PRESETS={"durable": {"backend": "default"}},
    )
    project.run_scenario("libraries_tenants.create_app_tables", "django_tasks_database")
    project.serve(SERVERS["wsgi"], path=None)
    expected = send_requests(project, default_owners, ("read_rows_forwarded",), ("returns",))
    wait_until(lambda: len(project.get_logged_ids("task.handed_off")) == len(expected))
    project.manage("db_worker", "--batch", "--no-startup-delay", "--skip-checks")
    assert project.completed_labels == expected


def test_resumed_job_runs_with_enqueuing_tenant(project, default_owners):
    project.configure(ORDOQ_STORE="default")
    project.run_scenario("libraries_tenants.create_app_tables", "ordoq_django")
    project.configure(ORDOQ_AUTOSTART=False)
    server = project.serve(SERVERS["wsgi"], path=None)
    expected = send_requests(
        project, default_owners, ("read_rows", "read_rows_async"), ("returns",)
    )
    server.terminate()
    server.wait()
    assert project.completed_labels == []
    project.configure(ORDOQ_AUTOSTART=True)
    project.manage("ordoq_worker", "--burst", "--skip-checks")
    assert project.completed_labels == expected


def test_replace_and_cancel_by_name_are_scoped_to_tenant(project, default_owners):
    project.run_scenario("libraries_tenants.replace_and_cancel_named_jobs", TENANTS)
    assert project.completed_labels == ["blue=blue", "green=green"]
