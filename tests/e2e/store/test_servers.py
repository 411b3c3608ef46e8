"""The store with real servers and databases. Job runs are counted from the execution log."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from tests import chaos
from tests.support import TEST_TIMEOUT, wait_until
from tests.support.project import ASGI, GUNICORN, WSGI
from tests.support.services import MariaDB, Postgres, run_pgbouncer
from tests.support.store import SERVER, fetch_job_rows, use_store


def persist_job(project):
    project.run_scenario("store_servers.persist_job")
    assert project.completed_labels == []


@pytest.mark.timeout(300)
@pytest.mark.parametrize("service", [contextlib.nullcontext, Postgres, MariaDB])
def test_chaos_run_loses_no_job_and_starts_none_twice(project, service):
    with service() as database:
        summary, problems = chaos.run(project, database, seconds=1, lease=3, seed=1)
    assert problems == []
    assert summary["ran"] > 50 and summary["resumed"] > 0


def test_restart_after_docker_stop_runs_each_job_once_and_none_early(
    project_on_each_database,
):
    project = project_on_each_database
    server = project.serve(SERVER)
    labels = [str(number) for number in range(2000)]
    for offset in range(0, 2000, 250):
        project.enqueue("until_restart", *labels[offset : offset + 250])
    due_at = time.time() + 12
    project.enqueue("timed", "late-1", "late-2", options={"delay": 12})
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(10)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    assert 0 < len(project.completed_labels) < 1000
    project.write("restarted")
    project.serve(SERVER, path=None)
    wait_until(lambda: len(project.completed_labels) >= 2002)
    assert project.completed_labels == sorted([*labels, "late-1", "late-2"])
    run_times = [float(line.split()[2]) for line in project.execution_log if "late" in line]
    assert min(run_times) >= due_at


def test_recycled_worker_releases_backlog_to_store(project_on_each_database):
    project = project_on_each_database
    project.serve(f"{SERVER} --max-requests 3")
    labels = [str(number) for number in range(200)]
    first_pid = project.enqueue("until_restart", *labels)["pid"]
    project.enqueue("record", "delayed", options={"delay": 3600})
    assert project.enqueue("record")["pid"] != first_pid
    released_count = project.log.split("task.resumed")[0].count("task.handed_off")
    assert released_count > 150
    project.assert_not_logged("task.dropped")
    project.write("restarted")
    wait_until(lambda: len(project.completed_labels) >= 200)
    assert project.completed_labels == sorted(labels)


@pytest.mark.parametrize(
    "command",
    [
        f"{GUNICORN} --preload {WSGI}",
        f"{GUNICORN} -k uvicorn_worker.UvicornWorker {ASGI}",
        f"{GUNICORN} -k gevent {WSGI}",
        f"uvicorn {ASGI} --port {{port}}",
        f"hypercorn {ASGI} -b 127.0.0.1:{{port}}",
        f"daphne -p {{port}} {ASGI}",
        f"granian --interface wsgi --port {{port}} {WSGI}",
        f"waitress-serve --listen 127.0.0.1:{{port}} {WSGI}",
        f"uwsgi --http-socket 127.0.0.1:{{port}} --master --processes 2 --module {WSGI}",
        "python manage.py runserver {port}",
    ],
)
def test_server_claims_stored_job_before_first_request(project, command):
    persist_job(project)
    project.serve(command, path=None)
    project.wait_for_text("ran stored")
    assert project.get_logged_ids("task.resumed") == project.get_logged_ids("task.handed_off")


def test_job_that_kills_process_fails_when_retries_are_exhausted(project):
    project.set_store_intervals(lease=1)
    project.configure(ORDOQ_POLL_INTERVAL=0.2)
    project.serve(SERVER)
    with contextlib.suppress(OSError):  # The job may kill the worker before it responds.
        project.enqueue("kill_process", "job", options={"store": "always", "retry": 2})
    project.wait_for_text("task.failed")
    (row,) = fetch_job_rows(project).values()
    assert (project.execution_log, row["state"]) == (["killing"] * 3, "failed")
    assert row["errors"].count("ProcessDied") == 3


def test_pause_persists_across_restart(project):
    project.manage("ordoq_control", "pause")
    persist_job(project)
    project.serve(SERVER)
    wait_until(lambda: project.get_status()["processes"][0]["paused"])
    assert project.completed_labels == []
    project.manage("ordoq_control", "resume")
    project.wait_for_text("ran stored")


def test_store_works_through_pgbouncer_with_replica_router(project, postgres):
    with run_pgbouncer(postgres.create_database()) as database:
        use_store(project, database)
        databases = {"default": database, "replica": postgres.create_database()}
        routers = ["tests.scenarios.store_servers.ReplicaRouter"]
        project.configure(DATABASES=databases, DATABASE_ROUTERS=routers)
        persist_job(project)
        project.manage("ordoq_worker", "--burst")
    assert project.completed_labels == ["stored"]


def test_job_with_read_only_database_runs_from_memory(project, postgres):
    database = postgres.create_database()
    use_store(project, database)
    postgres.query(f"ALTER DATABASE {database['NAME']} SET default_transaction_read_only = on")
    project.run_scenario("store_servers.run_job_after_failed_insert")
    assert (project.completed_labels, project.log.count("store.unavailable")) == (["job"], 1)


def test_database_outage_delays_only_stored_jobs(project):
    with Postgres() as database:
        use_store(project, database.create_database())
        project.serve(SERVER)
        project.enqueue("record", "stored", options={"delay": 4, "store": "always"})
        database.stop()
        project.wait_for_text("store.unavailable")
        project.enqueue("record", "in-memory")
        project.wait_for_text("ran in-memory")
        assert project.completed_labels == ["in-memory"]
        database.start()
        project.wait_for_text("ran stored")


def test_worker_on_sigterm_exits_and_releases_remaining_jobs(project):
    project.configure(ORDOQ_PRESETS={"heavy": {"dedicated": True}}, ORDOQ_SHUTDOWN_TIMEOUT=2)
    project.run_scenario("store_servers.enqueue_dedicated_backlog", 200)
    worker = project.start("python", "manage.py", "ordoq_worker")
    project.wait_for_text("ran ")
    worker.terminate()
    assert worker.wait(TEST_TIMEOUT) == -signal.SIGTERM
    project.write("restarted")
    project.manage("ordoq_worker", "--burst")
    assert project.completed_labels == sorted(map(str, range(200)))


def test_shutdown_during_short_outage_waits_to_record_success(project):
    with Postgres() as database:
        use_store(project, database.create_database())
        server = project.serve(SERVER)
        project.enqueue("record", "job", after="go")
        wait_until(lambda: fetch_job_rows(project))
        database.stop()
        server.terminate()
        project.write("go")
        project.wait_for_text("task.completed")
        time.sleep(3)
        database.start()
        server.wait(TEST_TIMEOUT)
        assert [row["state"] for row in fetch_job_rows(project).values()] == ["succeeded"]


def test_shutdown_during_long_outage_logs_unrecorded_job_ids(project):
    with Postgres() as database:
        use_store(project, database.create_database(), ORDOQ_SHUTDOWN_TIMEOUT=2)
        server = project.serve(SERVER)
        (job_id,) = project.enqueue("record", "job", after="go", options={"store": "always"})["ids"]
        project.wait_for_text("started job")
        database.stop()
        project.write("go")
        project.wait_for_text("task.completed")
        server.terminate()
        server.wait(TEST_TIMEOUT)
        database.start()
    assert f"store.unrecorded jobs=1 ids={job_id}" in project.log


def test_gunicorn_worker_timeout_loses_no_job(project):
    project.serve(f"{SERVER} --timeout 2")
    labels = [str(number) for number in range(80)]
    project.enqueue("record", *labels, options={"delay": 8})
    with contextlib.suppress(OSError):
        project.enqueue("record", hold="never")
    assert "WORKER TIMEOUT" in project.output
    wait_until(lambda: len(project.completed_labels) >= 80)
    assert project.completed_labels == sorted(labels)
