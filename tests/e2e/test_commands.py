"""`ordoq_status` and `ordoq_control`, run against live processes."""

import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import time

import pytest

from tests.support import TEST_TIMEOUT, wait_until
from tests.support.project import GUNICORN, WSGI, has_exited

UNSAFE_TEXT = "<b>\x1b[2J\nforged"


@pytest.fixture
def busy_process(project):
    project.configure(ORDOQ_PRESETS={"email": {"priority": "high", "retry": 2}})
    process = project.start_scenario("commands.create_jobs_in_each_state", UNSAFE_TEXT)
    project.wait_for_text("ready")
    project.wait_for_text("started secret-argument")
    return process


def get_socket_path(project):
    (path,) = project.directory.glob("ordoq-*/*-*")
    return path


def test_commands_without_process_report_it_and_only_check_and_control_fail(project):
    project.configure(ORDOQ_PRESETS={"email": {"priority": "high"}})
    text = project.manage("ordoq_status").stdout
    assert "No process" in text
    assert ["email", "high", "15s"] in [line.split()[:3] for line in text.splitlines()]
    assert project.get_status()["processes"] == []
    assert "no process" in project.manage("ordoq_status", "--check", status=1).stderr
    project.manage("ordoq_control", "pause", status=1)
    assert project.log == ""  # Neither command starts a queue.


def test_status_json_reports_process_from_any_working_directory(project, busy_process, tmp_path):
    environment = project.environment | {"TMPDIR": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    status = project.get_status(cwd=tmp_path, env=environment)
    (process,) = status["processes"]
    assert (status["version"], process["pid"], process["state"]) == (1, busy_process.pid, "running")
    counts = {"queued": 4, "delayed": 1, "in_flight": 1, "stuck": 1, "failed": 2, "workers": 4}
    assert counts.items() <= process.items() and counts.items() <= status["totals"].items()
    assert process["by_priority"] == {"high": 3, "low": 1}
    email = {"priority": "high", "timeout": 15, "queued": 3, "paused": True}
    assert email.items() <= process["presets"]["email"].items()
    assert process["running"][0]["progress"] == [3, 10]
    assert process["stuck_threads"][0]["at"].endswith("in wait_for_file")
    assert process["oldest_wait"] > 0
    assert "secret-argument" not in json.dumps(status)


@pytest.mark.parametrize("color_option", ["--no-color", "--force-color"])
def test_status_table_fits_80_columns_and_escapes_user_text(project, busy_process, color_option):
    text = project.manage("ordoq_status", "--check", color_option).stdout
    assert ("\x1b[" in text) == (color_option == "--force-color")
    assert "\x1b[2J" not in text and "\nforged" not in text
    for part in (
        "3/10 (30%)",
        "in wait_for",
        "ValueError: <b>",
        "3 high, 1 low",
        str(busy_process.pid),
    ):
        assert part in text
    assert "by preset: 1 default, 3 email" in text
    assert color_option == "--force-color" or max(map(len, text.splitlines())) <= 80


def test_status_watch_repeats_until_sigint(project, busy_process):
    watcher = project.start(
        sys.executable, "manage.py", "ordoq_status", "--json", "--watch", "0.05"
    )
    wait_until(lambda: project.output.count('"version": 1') >= 3)
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(TEST_TIMEOUT) == 0


def test_control_prints_result_per_process(project, busy_process):
    def run_control(*args, status=0):
        result = project.manage("ordoq_control", *args, status=status)
        return result.stdout + result.stderr

    assert run_control("lock", "mail-0") == f"{busy_process.pid}: locked the job\n"
    assert "cancelled the job" in run_control("cancel", "mail-1")
    assert "Did you mean 'email'?" in run_control("resume", "emial", status=1)
    assert "resumed the preset email" in run_control("resume", "email")
    wait_until(lambda: project.completed_labels == ["mail-2"])
    assert "already started" in run_control("lock", "long", status=1)
    assert "has no such job" in run_control("cancel", "nobody", status=1)
    assert "closed the gate" in run_control("close_gate", "migrating")
    assert "migrating" in project.manage("ordoq_status", "--check", status=1).stderr
    assert "unlocked the job" in run_control("unlock", "mail-0")
    assert "opened the gate" in run_control("open-gate")
    wait_until(lambda: project.completed_labels == ["mail-0", "mail-2"])


def test_lookup_and_cancel_by_id_work_across_processes(project, busy_process):
    job_id = project.get_status()["processes"][0]["running"][0]["id"]
    project.run_scenario("commands.look_up_and_cancel_job", job_id)
    busy_process.kill()
    assert "has exited" in project.run_script(f"ordoq.lookup({job_id!r})", status=1).stderr


def test_stopped_process_is_unresponsive_ignores_expired_command_and_is_removed_after_kill(
    project, busy_process
):
    busy_process.send_signal(signal.SIGSTOP)
    assert project.get_status()["processes"] == [{"pid": busy_process.pid, "responsive": False}]
    assert "unresponsive" in project.manage("ordoq_status", "--check", status=1).stdout
    result = project.manage("ordoq_control", "pause", status=1)
    assert "did not respond" in result.stdout and "failed in 1 of 1 processes" in result.stderr
    busy_process.send_signal(signal.SIGCONT)
    assert project.get_status()["processes"][0]["paused"] is False
    stale_socket = get_socket_path(project)
    busy_process.kill()
    busy_process.wait()
    assert project.get_status()["processes"] == []
    assert not stale_socket.exists()


@pytest.mark.parametrize(
    ("settings", "scenario", "problem"),
    [
        ({"ORDOQ_MAX_QUEUED": 1}, "enqueue_delayed_job", "a full queue"),
        ({"ORDOQ_MAX_STUCK": 0}, "create_stuck_thread", "is degraded"),
    ],
)
def test_check_fails_for_full_or_degraded_queue(project, settings, scenario, problem):
    project.configure(**settings)
    project.start_scenario(f"commands.{scenario}")
    project.wait_for_text("ready")
    assert problem in project.manage("ordoq_status", "--check", status=1).stderr


def test_socket_server_tolerates_malformed_oversized_and_incomplete_requests(project, busy_process):
    expires_at = time.time() + 600
    malformed = [{"operation": []}, {"operation": "cancel", "target": 1}, {"operation": "cancel"}]
    requests = [b"\xff\x00\n", b"[]\n", b"[" * 9000 + b"\n", b"x" * 5_000_000] + [
        json.dumps(request | {"expires": expires_at}).encode() + b"\n" for request in malformed
    ]
    with contextlib.ExitStack() as stack:
        for request in [*requests, *[b"{"] * 50]:
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(str(get_socket_path(project)))
            with contextlib.suppress(ConnectionError):
                client.sendall(request)
        assert project.get_status()["totals"]["queued"] == 4
    assert "Traceback" not in project.output


def test_socket_is_accessible_only_to_owner(project, busy_process):
    assert get_socket_path(project).parent.stat().st_mode & 0o777 == 0o700
    if os.geteuid() == 0:  # Only root can switch to another user to test the permission.
        project.directory.chmod(0o755)
        socket_path = str(get_socket_path(project))
        result = project.run_scenario("commands.connect_as_other_user", socket_path, status=1)
        assert "PermissionError" in result.stderr


@pytest.mark.parametrize("defect", ["world-writable", "symlink", "too long"])
def test_queue_with_unusable_socket_directory_runs_jobs_and_logs_once(project, defect):
    project.run_script("")
    (directory,) = project.directory.glob("ordoq-*")
    if defect == "world-writable":
        directory.chmod(0o777)
    elif defect == "symlink":
        directory.symlink_to(directory.rename(project.directory / "moved"))
    else:
        project.configure(ORDOQ_RUNTIME_DIR=str(project.directory / ("x" * 120)))
    project.run_script("tasks.record.enqueue('a')")
    assert project.completed_labels == ["a"]
    assert project.log.count("channel.unavailable") == 1


def test_project_identity_is_stable_across_releases_and_differs_between_projects(project):
    def count_visible_processes(release_name, **overrides):
        base = project.directory / release_name
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(base / "db.sqlite3")}
        defaults = {
            "SECRET_KEY": "tests",
            "ALLOWED_HOSTS": ["*"],
            "DATABASES": {"default": database},
        }
        project.configure(BASE_DIR=str(base), **defaults | overrides)
        return len(project.get_status()["processes"])

    count_visible_processes("release-1")
    project.start_scenario("commands.block_forever")
    project.wait_for_text("ready")
    assert count_visible_processes("release-2") == 1
    assert count_visible_processes("release-2", SECRET_KEY="another") == 0
    assert count_visible_processes("release-2", ALLOWED_HOSTS=["staging.example.com"]) == 0
    staging = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "/srv/staging.db"}}
    assert count_visible_processes("release-2", DATABASES=staging) == 0


def test_project_identity_in_debug_mode_depends_on_base_dir(project):
    project.configure(DEBUG=True, BASE_DIR="/home/ada/clone-1")
    project.start_scenario("commands.block_forever")
    project.wait_for_text("ready")
    assert len(project.get_status()["processes"]) == 1
    project.configure(BASE_DIR="/home/ada/clone-2")
    assert project.get_status()["processes"] == []


def test_status_distinguishes_processes_with_same_pid(project):
    project.write("sitecustomize.py", "import os; os.getpid = lambda: 1  # As in a container.")
    for _ in range(2):
        project.start_scenario("commands.enqueue_delayed_job")
    wait_until(lambda: len(project.execution_log) == 2)
    status = project.get_status()
    assert ([process["pid"] for process in status["processes"]], status["totals"]["queued"]) == (
        [1, 1],
        2,
    )
    assert project.manage("ordoq_control", "pause").stdout.count("paused") == 2


@pytest.mark.parametrize("removed", ["*-*", "slot*", "directory"])
def test_process_with_deleted_runtime_files_stays_reachable_and_keeps_its_index(
    project, busy_process, removed
):
    job_id = project.get_status()["processes"][0]["running"][0]["id"]

    def delete_runtime_files():
        (directory,) = project.directory.glob("ordoq-*")
        for path in directory.glob(removed):
            path.unlink()
        if removed == "directory":
            shutil.rmtree(directory)

    delete_runtime_files()
    project.run_script(f"assert ordoq.lookup({job_id!r}).state == 'running'")
    delete_runtime_files()
    project.start_script("tasks.append_log_line('second'); tasks.wait_for_file('never')")
    project.wait_for_text("second")
    assert sorted(process["slot"] for process in project.get_status()["processes"]) == [0, 1]


def test_socket_of_live_process_is_kept_when_connection_is_refused(project, busy_process):
    """On macOS, a live process refuses connections when its listen backlog is full."""
    busy_process.send_signal(signal.SIGSTOP)
    path = get_socket_path(project)
    path.unlink()
    with socket.socket(socket.AF_UNIX) as non_listening_socket:
        non_listening_socket.bind(str(path))
    os.utime(path, (0, 0))
    assert project.get_status()["processes"] == [{"pid": busy_process.pid, "responsive": False}]
    assert path.exists()


def test_lookup_connects_to_stopped_process_once_and_succeeds_after_sigcont(project, busy_process):
    job_id = project.get_status()["processes"][0]["running"][0]["id"]
    busy_process.send_signal(signal.SIGSTOP)
    project.run_scenario("commands.look_up_job_in_stopped_process", job_id, busy_process.pid)


@pytest.mark.parametrize(
    "scenario", ["hang_in_log_filter", "hang_in_receiver", "hang_in_callback", "fail_thread_start"]
)
def test_check_fails_when_hook_hangs_or_thread_cannot_start(project, scenario):
    project.configure(ORDOQ_TIMEOUT=0.2)
    project.start_scenario(f"commands.{scenario}")
    project.wait_for_text("ready")
    wait_until(lambda: "degraded" in project.manage("ordoq_status", "--check", status=None).stderr)
    assert project.get_status()["totals"]["stuck"] >= 1


def test_status_under_gunicorn_lists_both_workers_and_sigterm_drains_backlog(project):
    project.configure(
        ON_READY="from tests.scenarios import commands; commands.enqueue_backlog_under_gunicorn()"
    )
    server = project.serve(f"{GUNICORN} -w 2 {WSGI}")
    wait_until(lambda: len(project.execution_log) == 8)
    status = project.get_status()
    assert [(process["in_flight"], process["queued"]) for process in status["processes"]] == [
        (4, 6)
    ] * 2
    assert (status["totals"]["in_flight"], status["totals"]["queued"]) == (8, 12)
    server.terminate()
    wait_until(lambda: project.log.count("queue.draining outstanding=10") == 2)
    assert [process["state"] for process in project.get_status()["processes"]] == ["closed"] * 2
    project.write("go")
    server.wait(TEST_TIMEOUT)
    assert len(project.completed_labels) == 20
    assert not list(project.directory.glob("ordoq-*/*-*"))


def test_status_of_eight_full_processes_tolerates_stopped_and_killed_process(project):
    stopped, killed, *_ = [project.start_scenario("commands.fill_paused_queue") for _ in range(8)]
    wait_until(lambda: len(project.execution_log) == 8)
    assert project.get_status()["totals"]["queued"] == 80_000
    stopped.send_signal(signal.SIGSTOP)
    killed.kill()
    wait_until(lambda: has_exited(killed.pid))
    status = project.get_status()
    assert [process["pid"] for process in status["processes"] if not process["responsive"]] == [
        stopped.pid
    ]
    assert (len(status["processes"]), status["totals"]["queued"]) == (7, 60_000)
