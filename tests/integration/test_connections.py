"""Tests connection handling around an attempt, and the interruption of its queries."""

import asyncio
import threading
from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.db import OperationalError, connection, connections, transaction
from django.db.backends.signals import connection_created

import ordoq_django as ordoq
from tests.project.models import Row
from tests.support import TEST_TIMEOUT, call_function, wait_until

INFINITE_QUERY = (
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
)


def fetch_value(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def fetch_labels():
    return sorted(Row.objects.values_list("label", flat=True))


def wait_until_no_stuck_threads():
    return wait_until(lambda: not ordoq.stats().stuck)


@pytest.fixture
def single_worker(settings):
    settings.ORDOQ_WORKERS = 1


@pytest.mark.parametrize(("max_age", "expected_connection_count"), [(0, 2), (60, 1)])
def test_worker_applies_conn_max_age_and_resets_query_log(
    database, single_worker, settings, max_age, expected_connection_count
):
    settings.DEBUG = True
    database.settings_dict["CONN_MAX_AGE"] = max_age

    def count_logged_queries():
        fetch_value("SELECT 1")
        return len(connection.queries)

    def record_connection(**_):
        connection_events.append(1)

    connection_events = []
    connection_created.connect(record_connection)
    _, logged_query_count = (
        call_function.enqueue(count_logged_queries).result(TEST_TIMEOUT) for _ in range(2)
    )
    assert (len(connection_events), logged_query_count) == (expected_connection_count, 1)


def test_unclosed_transaction_is_rolled_back_and_logged_before_next_job(
    database, single_worker, log
):
    database.settings_dict["CONN_MAX_AGE"] = 60

    def leave_transaction_open():
        for _ in range(2):
            transaction.atomic().__enter__()
        Row.objects.create(label="uncommitted")
        return call_function.enqueue(int)

    follow_up = call_function.enqueue(leave_transaction_open).result(TEST_TIMEOUT)
    call_function.enqueue(lambda: Row.objects.create(label="next")).result(TEST_TIMEOUT)
    assert (fetch_labels(), follow_up.state) == (["next"], "cancelled")
    assert log.get_single_record("task.transaction_left_open")


@pytest.mark.parametrize("next_operation", ["query", "commit", "savepoint"])
def test_interrupted_attempt_raises_at_next_database_call_and_can_clean_up(
    database, blocker, next_operation
):
    def write_rows():
        try:
            with transaction.atomic(), transaction.atomic(savepoint=next_operation == "savepoint"):
                Row.objects.create(label="uncommitted")
                blocker()
                if next_operation == "query":
                    Row.objects.create(label="after interrupt")
        except ordoq.JobInterrupted:
            Row.objects.create(label="cleanup")

    job = call_function.enqueue(write_rows)
    blocker.wait()
    job.cancel()
    blocker.release()
    assert wait_until_no_stuck_threads()
    assert fetch_labels() == ["cleanup"]


def test_running_query_is_cancelled_on_timeout(database):
    error_types = []

    def run_infinite_query():
        fetch_value("SELECT 1")
        ordoq.touch(0.2)
        try:
            fetch_value(INFINITE_QUERY)
        except BaseException as error:
            error_types.append(type(error))

    with pytest.raises(ordoq.JobTimedOut):
        call_function.enqueue(run_infinite_query).result(TEST_TIMEOUT)
    assert wait_until_no_stuck_threads()
    assert error_types == [ordoq.JobInterrupted]


def test_coroutine_returned_by_sync_task_runs_orm_calls_on_worker_thread(database):
    async def create_row():
        await Row.objects.acreate(label="async")
        return await sync_to_async(lambda: threading.current_thread().name)()

    async def enqueue_and_await():
        return await (await call_function.aenqueue(create_row))

    assert (
        call_function.enqueue(create_row).result(TEST_TIMEOUT)
        == asyncio.run(enqueue_and_await())
        == "ordoq-worker"
    )
    assert fetch_labels() == ["async", "async"]


@ordoq.ordoq_task
async def call_on_event_loop(func):
    return await func()


@pytest.mark.parametrize(
    "task", [call_function, call_on_event_loop], ids=["worker thread", "event loop"]
)
def test_cancelled_async_task_aborts_query_and_can_clean_up(database, task):
    started = threading.Event()

    @transaction.atomic
    def run_infinite_query():
        Row.objects.create(label="uncommitted")
        started.set()
        fetch_value(INFINITE_QUERY)

    async def query_then_clean_up():
        try:
            await sync_to_async(run_infinite_query)()
        finally:
            await Row.objects.acreate(label="cleanup")

    job = task.enqueue(query_then_clean_up)
    assert started.wait(TEST_TIMEOUT)
    job.cancel()
    assert wait_until_no_stuck_threads()
    assert fetch_labels() == ["cleanup"]


def iterate_slow_queryset(cursor):
    Row.objects.create()
    list(Row.objects.extra(select={"sleep_seconds": "pg_sleep(600)::text"}).iterator())


def copy_slow_query(cursor):
    with cursor.copy("COPY (SELECT pg_sleep(600)) TO STDOUT") as copy:
        list(copy)


SLOW_QUERIES = {
    "iterator": iterate_slow_queryset,
    "callproc": lambda cursor: cursor.callproc("pg_sleep", [600]),
    "copy": copy_slow_query,
    "stream": lambda cursor: list(cursor.stream("SELECT pg_sleep(600)")),
}


@pytest.mark.parametrize(
    ("options", "expected_mode"),
    [
        ({}, "IMMEDIATE"),
        ({"transaction_mode": None}, None),
        ({"transaction_mode": "DEFERRED"}, "DEFERRED"),
    ],
)
def test_sqlite_transaction_mode_defaults_to_immediate(use_database, options, expected_mode):
    assert use_database(None, OPTIONS=options).transaction_mode == expected_mode


def test_two_aliases_of_one_sqlite_file_do_not_deadlock(use_database, tmp_path):
    use_database(None, NAME=tmp_path / "one.sqlite3")
    connections["other"].close()
    connections["other"].settings_dict.update(NAME=tmp_path / "one.sqlite3", OPTIONS={"timeout": 0})
    with transaction.atomic(), transaction.atomic("other"):
        assert not Row.objects.using("other").exists()


@pytest.mark.slow
class TestOnPostgres:
    @pytest.fixture
    def configure_database(self, postgres, use_database):
        def configure_database(**options):
            database = use_database(postgres.create_database(), **options)
            database.close()
            return lambda: postgres.list_sessions(database.settings_dict["NAME"])

        return configure_database

    @pytest.mark.parametrize("has_health_checks", [True, False])
    def test_terminated_connection_fails_at_most_one_attempt(
        self, postgres, configure_database, single_worker, has_health_checks
    ):
        configure_database(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=has_health_checks)
        backend_pid = call_function.enqueue(fetch_value, "SELECT pg_backend_pid()").result(
            TEST_TIMEOUT
        )
        postgres.query("SELECT pg_terminate_backend(%s, 10000)", backend_pid)
        if not has_health_checks:
            with suppress(OperationalError):  # A long idle time triggers a health check instead.
                call_function.enqueue(fetch_value, "SELECT 1").result(TEST_TIMEOUT)
        assert call_function.enqueue(fetch_value, "SELECT 1").result(TEST_TIMEOUT) == 1

    def test_replaced_worker_threads_do_not_leak_connections(self, configure_database):
        list_sessions = configure_database(CONN_MAX_AGE=None)
        for _ in range(40):
            call_function.using(timeout=0.03).enqueue(fetch_value, "SELECT pg_sleep(60)")
        assert ordoq.wait_idle(TEST_TIMEOUT)
        wait_until(lambda: not ordoq.stats().stuck and len(list_sessions()) <= 4)
        ordoq.drain()
        wait_until(lambda: not list_sessions())

    def test_jobs_bypass_connection_pool_and_close_idle_connections(
        self, configure_database, blocker
    ):
        list_sessions = configure_database(
            OPTIONS={"pool": {"min_size": 1, "max_size": 1, "timeout": 5}}
        )

        def query_and_block():
            fetch_value("SELECT 1")
            blocker()

        for _ in range(4):
            call_function.enqueue(query_and_block)
        blocker.wait(4)
        assert fetch_value("SELECT 7") == 7
        blocker.release()
        jobs = [call_function.enqueue(fetch_value, "SELECT pg_backend_pid()") for _ in range(50)]
        assert len({job.result(TEST_TIMEOUT) for job in jobs}) < 25
        wait_until(lambda: len(list_sessions()) == 1)

    def test_terminated_idle_connection_fails_no_job(
        self, postgres, configure_database, single_worker
    ):
        configure_database(CONN_MAX_AGE=None)
        backend_pid = call_function.enqueue(fetch_value, "SELECT pg_backend_pid()").result(
            TEST_TIMEOUT
        )
        postgres.query("SELECT pg_terminate_backend(%s, 10000)", backend_pid)
        assert (
            call_function.using(delay=0.6).enqueue(fetch_value, "SELECT 1").result(TEST_TIMEOUT)
            == 1
        )

    @pytest.mark.parametrize("cursor_api", SLOW_QUERIES)
    def test_query_through_any_cursor_api_is_cancelled_on_timeout(
        self, configure_database, cursor_api
    ):
        configure_database()
        error_types = []

        def run_slow_query():
            fetch_value("SELECT 1")
            ordoq.touch(0.3)
            try:
                with transaction.atomic(), connection.cursor() as cursor:
                    SLOW_QUERIES[cursor_api](cursor)
            except BaseException as error:
                error_types.append(type(error))

        with pytest.raises(ordoq.JobTimedOut):
            call_function.enqueue(run_slow_query).result(TEST_TIMEOUT)
        assert wait_until_no_stuck_threads()
        assert error_types == [ordoq.JobInterrupted]

    def test_query_cancellation_does_not_affect_other_jobs(self, configure_database):
        configure_database(
            OPTIONS={"pool": {"min_size": 1, "max_size": 1, "timeout": TEST_TIMEOUT}}
        )
        cancelled_queries = []

        def run_with_timeout(timeout, sql):
            fetch_value("SELECT 1")
            ordoq.touch(timeout)
            try:
                fetch_value(sql)
            except ordoq.JobInterrupted as error:
                if isinstance(error.__context__, OperationalError):
                    cancelled_queries.append(sql)

        # `timeout` ranges from before the query starts to after it ends. The last pair
        # guarantees that at least one query is cancelled.
        for timeout, seconds in [*((0.0001 * step, 0.004) for step in range(1, 101)), (0.3, 60)]:
            call_function.enqueue(run_with_timeout, timeout, f"SELECT pg_sleep({seconds})")
            call_function.enqueue(fetch_value, "SELECT pg_sleep(0.01)").result(TEST_TIMEOUT)
        wait_until(lambda: "SELECT pg_sleep(60)" in cancelled_queries)

    def test_jobs_with_retries_succeed_across_server_restart(self, postgres, configure_database):
        configure_database(CONN_MAX_AGE=None)

        def create_row(label):
            fetch_value("SELECT pg_sleep(0.01)")
            Row.objects.get_or_create(label=label)

        jobs = [
            call_function.using(retry=10, backoff=0.05).enqueue(create_row, str(index))
            for index in range(400)
        ]
        jobs[50].result(TEST_TIMEOUT)
        postgres.run_pg_ctl("restart", "--mode=fast")
        assert ordoq.wait_idle(TEST_TIMEOUT * 3)
        assert {job.state for job in jobs} == {"succeeded"}
        assert ordoq.stats().retried > 0
        assert len(fetch_labels()) == 400
