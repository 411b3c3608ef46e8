"""Forwarding to real task backends, each with its real worker process."""

import itertools
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until
from tests.support.project import GUNICORN, WSGI, has_exited
from tests.support.services import run_redis_server
from tests.support.task_backends import ENGINE, ORDOQ

APPS = ["ordoq_django", "tests.project"]


@pytest.fixture
def database(project, postgres):
    settings = postgres.create_database()
    project.configure(DATABASES={"default": settings | {"CONN_MAX_AGE": 60}})
    return lambda sql: postgres.query(sql, database=settings["NAME"])


@pytest.fixture
def db_engine(project, database):
    project.configure(
        INSTALLED_APPS=[*APPS, "django_tasks_db"],
        TASKS={"default": ORDOQ, "durable": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
    )
    project.migrate()
    return [sys.executable, "manage.py", "db_worker", "--backend=durable", "--interval=0.05"]


@pytest.fixture
def huey_engine(project):
    with run_redis_server() as port:
        project.configure(
            INSTALLED_APPS=[*APPS, "huey.contrib.djhuey"],
            HUEY={"name": "site", "url": f"redis://127.0.0.1:{port}", "immediate": False},
            TASKS={
                "default": ORDOQ,
                "durable": {"BACKEND": "huey.contrib.djhuey.tasks_backend.HueyBackend"},
            },
        )
        yield [sys.executable, "manage.py", "run_huey", "--max-delay=0.2"]


@pytest.fixture
def celery_engine(project):
    with run_redis_server() as port:
        project.environment["REDIS_URL"] = f"redis://127.0.0.1:{port}"
        project.copy_file("engines_celery_app.py", "celery_app.py")
        project.configure(
            ON_READY="import celery_app",
            INSTALLED_APPS=[*APPS, "django_tasks_celery"],
            TASKS={"default": ORDOQ, "durable": {"BACKEND": "django_tasks_celery.CeleryBackend"}},
        )
        yield ["celery", "-A", "celery_app", "worker", "--concurrency=1", "--queues=default,celery"]


@pytest.mark.parametrize("engine", ["db_engine", "huey_engine", "celery_engine"])
def test_forwarded_job_keeps_timeout_retries_and_locale(request, project, engine):
    worker = request.getfixturevalue(engine)
    project.configure(ORDOQ_PRESETS={"durable": {"backend": "durable", "retry": 2, "backoff": 0.3}})
    project.serve(f"{GUNICORN} {WSGI}")
    reply = project.enqueue("describe", "it")
    project.wait_for_text("task.handed_off")  # The view can return before this is logged.
    assert project.get_logged_ids("task.handed_off") == reply["ids"]
    project.start(*worker)
    project.wait_for_text(f"called back {reply['ids'][0]}")
    *attempts, last_line, _ = project.execution_log
    assert last_line.startswith("ran it in fr Asia/Tokyo by ")
    assert int(last_line.split()[-1]) != reply["pid"]
    times = [float(line.split()[-1]) for line in attempts]
    assert times[1] - times[0] >= 0.3 and times[2] - times[1] >= 0.6
    assert "task timeout after 0.1s" in project.log


@pytest.mark.timeout(300)
def test_rolling_restarts_under_load_run_each_accepted_job_exactly_once(
    project, database, db_engine
):
    project.configure(ORDOQ_PRESETS={"durable": {"fallback": "durable"}}, ORDOQ_SHUTDOWN_TIMEOUT=2)
    server = project.serve(f"{GUNICORN} -w 2 {WSGI}")
    for _ in range(6):
        project.start(*db_engine)
    accepted, requests_by_pid, stop = [], Counter(), threading.Event()

    def generate_load():
        # Enqueue faster than the web processes run jobs, so that each process has a backlog.
        for batch in itertools.takewhile(lambda _: not stop.wait(0.1), range(1000)):
            labels = [f"{batch}-{index}" for index in range(12)]
            requests_by_pid[project.enqueue("insert", *labels, sleep_seconds=0.1)["pid"]] += 1
            accepted.extend(labels)

    with ThreadPoolExecutor(1) as pool:
        load_future, old_pids = pool.submit(generate_load), set()
        try:
            for _ in range(10):
                wait_until(
                    lambda: any(
                        requests_by_pid[pid] >= 4 for pid in set(requests_by_pid) - old_pids
                    )
                )
                old_pids.update(set(requests_by_pid))
                server.send_signal(signal.SIGHUP)
                wait_until(lambda: all(map(has_exited, old_pids)), "the old workers' exit")
        finally:
            stop.set()
        load_future.result()
    server.terminate()
    server.wait()
    unfinished_sql = "SELECT 1 FROM django_tasks_database_dbtaskresult WHERE status != 'SUCCESSFUL'"
    wait_until(lambda: not database(unfinished_sql), "the engine")
    completed = [label for (label,) in database("SELECT label FROM project_row")]
    assert sorted(completed) == sorted(accepted)
    assert len(project.get_logged_ids("task.handed_off")) > 50
    print(f"{len(accepted)} accepted, {len(project.get_logged_ids('task.handed_off'))} forwarded")


def test_burst_of_ten_times_max_queued_keeps_memory_constant(project, database, db_engine):
    project.configure(ORDOQ_PRESETS={"durable": {"fallback": "durable"}}, ORDOQ_MAX_QUEUED=250)
    project.run_scenario("engines.check_object_count_during_burst")
    assert database("SELECT count(*) FROM django_tasks_database_dbtaskresult") == [(2500,)]


def test_celery_worker_runs_forwarded_django_task(project, celery_engine):
    project.copy_file("engines_shop.py", "shop.py")
    project.configure(ORDOQ_PRESETS={"durable": {"backend": "durable"}})
    project.run_script("import shop; shop.record_sale.enqueue()")
    project.start(*celery_engine, "--include=shop")
    project.wait_for_text("ran sale")


def test_celery_on_redis_keeps_priority_order_and_delay_without_use_tz(project, celery_engine):
    project.configure(ORDOQ_PRESETS={"durable": {"backend": "durable"}})
    project.configure(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    project.run_scenario("engines.enqueue_each_priority_and_delayed_job")
    project.start(*celery_engine, "--prefetch-multiplier=1")
    wait_until(lambda: len(project.completed_labels) == 5)
    order = [line.split()[1] for line in project.execution_log if "delayed" not in line]
    assert order == ["immediate", "high", "normal", "low"]


def test_string_unsupported_by_postgresql_is_rejected_at_enqueue(project, db_engine):
    project.configure(ORDOQ_PRESETS={"durable": {"backend": "durable"}})
    project.run_scenario("engines.enqueue_unsupported_strings")
    assert len(project.get_logged_ids("task.handed_off")) == 1


def test_script_exit_forwards_all_jobs_to_slow_backend(project):
    project.configure(TASKS={"default": ENGINE}, ORDOQ_PRESETS={"durable": {"fallback": "default"}})
    project.run_scenario("engines.enqueue_with_slow_backend")
    assert len(project.get_logged_ids("task.handed_off")) == 20
