"""With `CONN_MAX_AGE = 0`, a worker reuses its connection and resets the session between jobs."""

import contextlib
import os

import pytest
from asgiref.sync import sync_to_async
from django.core.cache import caches
from django.db import connection, transaction

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from tests.project.models import Row
from tests.support import TEST_TIMEOUT, call_function, wait_until
from tests.support.services import run_pgbouncer

slow = pytest.mark.slow


def execute_statements(*statements):
    with connection.cursor() as cursor:
        for sql in statements:
            cursor.execute(sql)
        return cursor.fetchone() if cursor.description else None


def get_backend_pid():
    return execute_statements("SELECT pg_backend_pid()")[0]


@ordoq_task
async def call_async(func):
    return await sync_to_async(func)()


def run_consecutively(*funcs, task=call_function):
    ordoq.pause()
    jobs = [task.enqueue(func) for func in funcs]
    ordoq.resume()
    return [job.result(TEST_TIMEOUT) for job in jobs]


@pytest.fixture(autouse=True)
def single_worker(settings):
    settings.ORDOQ_WORKERS = settings.ORDOQ_ASYNC_WORKERS = 1


@pytest.fixture
def database_name(postgres, use_database):
    database = use_database(postgres.create_database())
    database.close()
    return database.settings_dict["NAME"]


def modify_session_state():
    execute_statements(
        "SET statement_timeout = '77s'",
        "SET search_path = pg_catalog",
        "SET TIME ZONE 'Asia/Tokyo'",
        "SET app.tenant = 'blue'",
        "CREATE TEMPORARY TABLE scratch (n int)",
        "SELECT pg_advisory_lock(7)",
        "LISTEN news",
    )


def read_session_state():
    return execute_statements("""
        SELECT current_setting('statement_timeout'), current_setting('search_path'),
            current_setting('TimeZone'), coalesce(current_setting('app.tenant', true), ''),
            to_regclass('pg_temp.scratch'), (SELECT count(*) FROM pg_listening_channels()),
            (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7)
    """)


@slow
@pytest.mark.parametrize("task", [call_function, call_async], ids=["sync", "async"])
@pytest.mark.parametrize("pooler", [None, "session"])
def test_session_state_does_not_leak_to_next_job(postgres, use_database, pooler, task):
    database = postgres.create_database()
    with (
        run_pgbouncer(database, pooler)
        if pooler
        else contextlib.nullcontext(database) as database_settings
    ):
        use_database(database_settings).close()
        initial_state, _, final_state = run_consecutively(
            read_session_state, modify_session_state, read_session_state, task=task
        )
        assert initial_state == final_state == ("0", '"$user", public', "UTC", "", None, 0, 0)
        ordoq.drain()


@slow
def test_worker_reuses_connection_while_busy_and_closes_it_when_idle(postgres, database_name):
    assert len(set(run_consecutively(*[get_backend_pid] * 50))) < 10
    wait_until(lambda: not postgres.list_sessions(database_name))


@slow
def test_advisory_lock_is_released_when_job_ends(postgres, database_name, blocker):
    call_function.enqueue(modify_session_state)
    blocker.occupy_workers()
    assert postgres.query("SELECT pg_try_advisory_lock(7)", database=database_name) == [(True,)]


@slow
def test_terminated_session_fails_no_job(postgres, database_name):
    def terminate_sessions():
        postgres.query(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = %s",
            database_name,
        )

    first, _, second = run_consecutively(get_backend_pid, terminate_sessions, get_backend_pid)
    assert first != second


@slow
def test_unresettable_session_state_causes_reconnect(database_name):
    open_iterators = []

    def leave_cursor_open():
        Row.objects.bulk_create([Row(), Row()])
        next(rows := Row.objects.iterator(chunk_size=1))
        open_iterators.append(rows)
        return get_backend_pid()

    def modify_driver_connection():
        with transaction.atomic():
            open_iterators.clear()  # Closing a leftover cursor would abort this transaction.
            pid = get_backend_pid()
        connection.connection.read_only = True
        return pid

    def begin_raw_transaction():
        with transaction.atomic():
            Row.objects.create(label="written")
        execute_statements("BEGIN")
        Row.objects.create(label="never committed")
        return get_backend_pid()

    assert (
        len(
            set(
                run_consecutively(
                    leave_cursor_open,
                    modify_driver_connection,
                    begin_raw_transaction,
                    get_backend_pid,
                )
            )
        )
        == 4
    )
    assert list(Row.objects.exclude(label="").values_list("label", flat=True)) == ["written"]


@slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_forked_by_job_gets_separate_session(database_name):
    def fork_child():
        if not (child_pid := os.fork()):
            os._exit(get_backend_pid() == backend_pids[0])
        return os.waitpid(child_pid, 0)[1]

    backend_pids = []
    assert (
        run_consecutively(
            lambda: backend_pids.append(get_backend_pid()), fork_child, get_backend_pid
        )[1]
        == 0
    )


@slow
def test_mariadb_session_state_does_not_leak_to_next_job(mariadb, use_database):
    import pymysql

    pymysql.install_as_MySQLdb()
    use_database(mariadb.create_database())
    steps = (
        lambda: execute_statements("SET @value = 1"),
        lambda: execute_statements("SELECT @value"),
    )
    assert run_consecutively(*steps)[1] == (None,)


def test_worker_reuses_cache_client_until_settings_change(settings):
    first, second = run_consecutively(*[lambda: caches["default"]] * 2)
    assert first is second is not caches["default"]
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    assert (
        call_function.enqueue(lambda: type(caches["default"]).__name__).result(TEST_TIMEOUT)
        == "DummyCache"
    )


@slow
def test_job_does_not_reset_session_shared_through_pgbouncer(postgres, use_database):
    with run_pgbouncer(postgres.create_database()) as database:
        use_database(database)
        execute_statements("SET app.client = 'request'")
        session_ids = run_consecutively(get_backend_pid, get_backend_pid)
        assert session_ids == [get_backend_pid()] * 2, "The clients did not share a session."
        assert execute_statements("SELECT current_setting('app.client')") == ("request",)
        ordoq.drain()
