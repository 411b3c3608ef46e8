import compileall
import functools
import logging
import subprocess
import sys

import hypothesis
import pytest
from django.apps import apps
from django.conf import settings as django_settings
from django.db import connections
lazy import pymysql

from ordoq_django.execution import connections as job_connections
from ordoq_django.lifecycle import current
from tests.support import Blocker, RecordingHandler, task_backends
from tests.support.project import ROOT, create_project
from tests.support.services import MariaDB, Postgres
lazy from tests.support.mail_server import SmtpServer

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # With PYTHONDONTWRITEBYTECODE set, each subprocess would otherwise compile these again.
    if not hasattr(config, "workerinput"):
        for directory in ("ordoq_django", "tests/project", "tests/scenarios", "tests/support"):
            compileall.compile_dir(ROOT / directory, quiet=1)


@pytest.fixture
def log():
    logger, handler = logging.getLogger("ordoq"), RecordingHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield handler
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


@pytest.fixture(autouse=True)
def clean_engine_state():
    task_backends.stored.clear()
    task_backends.on_enqueue[0] = None


@pytest.fixture
def blocker():
    return Blocker()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    finally:  # Release before teardown, which discards the queue and joins its threads.
        if "blocker" in item.funcargs:
            item.funcargs["blocker"].release()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """Return a function that installs conflicting packages into a directory for PYTHONPATH."""

    @functools.cache
    def install_packages(*arguments):
        directory = tmp_path_factory.mktemp("packages")
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", directory]
        subprocess.run([*command, *arguments], check=True, capture_output=True)
        return directory

    return install_packages


@pytest.fixture
def use_database(django_db_blocker, tmp_path):
    """Return a function that points "default" and "other" at new databases for all threads."""
    from tests.project.models import Row

    def reset_connections():
        current.discard_runtime()
        for connection in connections.all(initialized_only=True):
            connection.close()
            if getattr(connection, "pool", None):
                connection.close_pool()
            del connections[connection.alias]
        job_connections.refresh_connections()

    def switch_databases(default, **overrides):
        reset_connections()
        sqlite = django_settings.DATABASES["other"]
        databases = {"default": default or sqlite | {"NAME": tmp_path / "default.sqlite3"}}
        databases["default"] = databases["default"] | overrides
        databases["other"] = sqlite | {"NAME": tmp_path / "other.sqlite3"}
        connections.settings = connections.configure_settings(databases)
        for connection in connections.all():
            with connection.schema_editor() as editor:
                editor.create_model(Row)
        return connections["default"]

    previous_settings = connections.settings
    with django_db_blocker.unblock():
        yield switch_databases
        reset_connections()
    connections.settings = previous_settings


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request, use_database):
    if request.param == "sqlite":
        return use_database(None)
    return use_database(request.getfixturevalue("postgres").create_database())


@pytest.fixture
def enable_store(use_database, settings):
    """Return a function that enables the store on a `DATABASES` entry, or on SQLite."""

    def configure_store(database=None, **overrides):
        if database and "mysql" in database["ENGINE"]:
            pymysql.install_as_MySQLdb()
        connection = use_database(database, **overrides)
        with connection.schema_editor() as editor:
            for model in apps.get_app_config("ordoq_django").get_models():
                editor.create_model(model)
        settings.ORDOQ_STORE = "default"
        return connection

    return configure_store


@pytest.fixture
def smtp_server(settings):
    """Start an SMTP server, and queue all mail to it."""
    server = SmtpServer().start()
    options = {"host": "127.0.0.1", "port": server.port}
    backend = "ordoq_django.contrib.mail.EmailBackend"
    settings.MAILERS = {"default": {"BACKEND": backend, "OPTIONS": options}}
    yield server
    server.stop()


@pytest.fixture
def project():
    with create_project() as project:
        yield project


@pytest.fixture(
    params=[
        "sqlite",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("postgres", "mariadb")),
    ]
)
def database_settings(request):
    """Return the `DATABASES` entry of a new database on each server, and None for SQLite."""
    if request.param == "sqlite":
        return None
    return request.getfixturevalue(request.param).create_database()
