"""Startup and shutdown under each common application server, run as a real process."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support import TEST_TIMEOUT, wait_until
from tests.support.project import ASGI, GUNICORN, WSGI, has_exited

UVICORN_WORKER = f"{GUNICORN} -k uvicorn_worker.UvicornWorker"
UWSGI = [
    *f"uwsgi --http-socket 127.0.0.1:{{port}} --module {WSGI} -H {sys.prefix}".split(),
    *("--need-app", "--master", "--processes", "1", "--die-on-term"),
    *("--hook-master-start", "unix_signal:15 gracefully_kill_them_all"),
]
RUNSERVER = "python manage.py runserver 127.0.0.1:{port}"

SERVERS = {
    "runserver": RUNSERVER,
    "runserver-noreload": f"{RUNSERVER} --noreload",
    "gunicorn-sync": f"{GUNICORN} {WSGI}",
    "gunicorn-preload": f"{GUNICORN} --preload {WSGI}",
    "gunicorn-gthread": f"{GUNICORN} -k gthread --threads 4 {WSGI}",
    "gunicorn-gevent": f"{GUNICORN} -k gevent {WSGI}",
    "gunicorn-asgi": f"{GUNICORN} -k asgi --preload {ASGI}",
    "gunicorn-uvicorn": f"{UVICORN_WORKER} {ASGI}",
    "gunicorn-uvicorn-preload": f"{UVICORN_WORKER} --preload {ASGI}",
    "uvicorn": f"uvicorn {ASGI} --port {{port}}",
    "uvicorn-workers": f"uvicorn {ASGI} --port {{port}} --workers 2",
    "daphne": f"daphne -b 127.0.0.1 -p {{port}} {ASGI}",
    "hypercorn": f"hypercorn {ASGI} -b 127.0.0.1:{{port}}",
    "granian-wsgi": f"granian --port {{port}} --interface wsgi {WSGI}",
    "granian-asgi": f"granian --port {{port}} --interface asginl {ASGI}",
    "waitress": f"waitress-serve --listen=127.0.0.1:{{port}} {WSGI}",
    "uwsgi": UWSGI,
    "uwsgi-lazy": [*UWSGI, "--lazy-apps"],
}
# At shutdown, these servers drop the response of an in-flight request, though its view returns.
RESPONSE_DROPPING_SERVERS = ("runserver", "daphne", "hypercorn", "waitress")


def send_sigint(server):
    os.killpg(server.pid, signal.SIGINT)  # Ctrl-C signals the whole process group.


@pytest.fixture
def project(project):
    project.configure(ORDOQ_WORKERS=2)
    project.migrate()
    return project


def enqueue_backlog(project):
    """Enqueue jobs that cannot all finish until the file `go` exists. Return pids and labels."""
    pids = {
        project.enqueue("record", "a", "b", "c", after="go")["pid"],
        project.enqueue("record_async", "async-1", "async-2")["pid"],
        project.enqueue("record_in_thread_pool", "upload")["pid"],
    }
    return pids, ["a", "b", "c", "async-1", "async-2", "upload"]


def wait_for_exit(server, pids):
    server.wait(TEST_TIMEOUT * 2)
    assert all(map(has_exited, pids)), "A worker is still running after the server exited."


@pytest.mark.parametrize("name", SERVERS)
def test_sigterm_drains_backlog_and_jobs_from_in_flight_request(project, name):
    server = project.serve(SERVERS[name])
    pids, labels = enqueue_backlog(project)
    with ThreadPoolExecutor(1) as pool:
        late_request = pool.submit(project.enqueue, "record", "late", hold="proceed")
        project.wait_for_text("request in flight")
        server.terminate()
        time.sleep(0.7)  # Servers do not report when they have handled the signal.
        project.write("proceed")
        project.wait_for_text("queue.draining")
        project.write("go")
        wait_for_exit(server, pids)
        if not name.startswith(RESPONSE_DROPPING_SERVERS):
            assert late_request.result()["ids"]
    assert project.completed_labels == sorted([*labels, "late"])
    project.assert_not_logged("task.dropped")


@pytest.mark.parametrize("name", SERVERS)
def test_hung_job_does_not_block_exit_and_dropped_jobs_are_logged(project, name):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=1)
    server = project.serve(SERVERS[name])
    reply = project.enqueue("record", "a", "b", "c", "d", after="never")
    project.wait_for_text("started a")
    server.terminate()
    wait_for_exit(server, [reply["pid"]])
    assert sorted(project.get_logged_ids("task.dropped")) == sorted(reply["ids"])
    assert project.log.count("started=True") == 2
    assert "Timeout (" not in project.output, "The faulthandler watchdog had to end the process."


@pytest.mark.parametrize(
    "name", ["runserver", "gunicorn-sync", "uvicorn", "uvicorn-workers", "daphne", "waitress"]
)
def test_sigint_drains_backlog(project, name):
    server = project.serve(SERVERS[name])
    pids, labels = enqueue_backlog(project)
    send_sigint(server)
    project.wait_for_text("queue.draining outstanding=")
    time.sleep(0.5)  # Allow time for further signals from the server to its workers.
    project.write("go")
    wait_for_exit(server, pids)
    assert project.completed_labels == sorted(labels)


def test_second_sigint_stops_runserver_immediately(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=600)
    server = project.serve(RUNSERVER)
    reply = project.enqueue("record", "a", after="never")
    send_sigint(server)
    project.wait_for_text("queue.draining")
    send_sigint(server)
    wait_for_exit(server, [reply["pid"]])
    assert project.get_logged_ids("task.dropped") == reply["ids"]


def test_runserver_has_one_queue_and_drains_before_reload(project):
    project.write("watched.py")
    project.configure(ON_READY="import watched")
    project.serve(RUNSERVER)
    (old_pid,), labels = enqueue_backlog(project)
    assert [process["pid"] for process in project.get_status()["processes"]] == [old_pid]

    def trigger_reload():
        # This is repeated, because the reloader ignores changes made before its first scan.
        os.utime(project.directory / "watched.py")
        return "queue.draining" in project.log

    wait_until(trigger_reload, "the reload")
    project.write("go")
    wait_until(lambda: project.log.count("queue.started") == 2, "the new child")
    assert project.completed_labels == sorted(labels)


def test_sighup_drains_old_worker(project):
    server = project.serve(f"{GUNICORN} {WSGI}")
    (old_pid,), labels = enqueue_backlog(project)
    server.send_signal(signal.SIGHUP)
    project.wait_for_text("queue.draining")
    project.write("go")
    wait_until(lambda: has_exited(old_pid), "the old worker's exit")
    assert project.completed_labels == sorted(labels)
    assert json.loads(project.get("/"))["pid"] != old_pid


def test_max_requests_drains_recycled_worker(project):
    project.serve(f"{GUNICORN} --max-requests 1 {WSGI}")
    reply = project.enqueue("record", "a", "b", "c", after="go")
    project.wait_for_text("queue.draining outstanding=3")
    project.write("go")
    wait_until(lambda: has_exited(reply["pid"]), "the worker's exit")
    assert project.completed_labels == ["a", "b", "c"]


@pytest.mark.parametrize(
    "command",
    [f"{GUNICORN} --preload -w 2 {WSGI}", [*UWSGI, "--processes", "2"]],
    ids=["gunicorn", "uwsgi"],
)
def test_forked_workers_run_jobs_without_repeating_parent_jobs(project, command):
    project.configure(
        ON_READY="from tests.project import tasks; "
        "tasks.record.enqueue('parent', sleep_seconds=0.3)"
    )
    server = project.serve(command)
    # The first request blocks one worker, so that the other worker receives the second request.
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(
            project.enqueue, "record", "1", hold="proceed", options={"name": "same"}
        )
        project.wait_for_text("request in flight")
        second = project.enqueue("record", "2", after="go", options={"name": "same"})
        project.write("proceed")
        assert first.result()["pid"] != second["pid"]
    project.write("go")
    project.wait_for_text("ran 1")
    project.wait_for_text("ran parent")
    server.terminate()
    server.wait(TEST_TIMEOUT * 2)
    # Both jobs named "same" ran, because uniqueness is enforced per process.
    assert project.completed_labels == ["1", "2", "parent"]


def test_preload_forks_without_threads(project):
    project.environment["PYTHONWARNINGS"] = "always::DeprecationWarning"
    project.copy_file("servers_gunicorn_config.py", "hooks.py")
    project.serve(f"{GUNICORN} --preload -c hooks.py {WSGI}")
    assert "threads: 1\n" in project.output


def test_gevent_runs_async_jobs_concurrently_with_requests(project):
    project.serve(SERVERS["gunicorn-gevent"])
    project.enqueue("record_async", "waits", after="go")
    project.enqueue("record_async", *"abc")
    project.enqueue("insert", "sync")
    wait_until(lambda: len(project.get_logged_ids("task.completed")) == 4, "the jobs")
    project.write("go")
    wait_until(lambda: project.completed_labels == ["a", "b", "c", "waits"], "the last job")


def test_celery_pool_process_drains_on_shutdown(project):
    project.copy_file("servers_celery_app.py", "tasks_app.py")
    worker = project.start("celery", "-A", "tasks_app", "worker", "--concurrency=1")
    project.wait_for_text("started from-celery")
    worker.terminate()
    project.wait_for_text("queue.draining outstanding=1")
    project.write("go")
    with suppress(ProcessLookupError):
        worker.wait(TEST_TIMEOUT * 2)
    assert project.completed_labels == ["from-celery"]


@pytest.mark.parametrize("name", ["gunicorn-sync", "gunicorn-preload", "daphne", "granian-wsgi"])
def test_shutdown_timeout_applies_before_first_request(project, name):
    project.configure(
        ORDOQ_SHUTDOWN_TIMEOUT=1,
        ON_READY="from tests.project import tasks; tasks.record.enqueue('a', 'never')",
        ORDOQ_TIMEOUT=90,
    )
    server = project.serve(SERVERS[name], path=None)
    project.wait_for_text("started a")
    time.sleep(1)  # Servers do not report when they have installed their signal handlers.
    server.terminate()
    server.wait(TEST_TIMEOUT)
    assert len(project.get_logged_ids("task.dropped")) == 1
