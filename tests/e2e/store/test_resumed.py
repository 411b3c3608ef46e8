"""Retry options, failure hooks, unique names and schedules of jobs that change process."""

import json
import signal
import time

import pytest

from tests.support import TEST_TIMEOUT, wait_until
from tests.support.store import (
    SERVER,
    fetch_job_rows,
    fetch_job_states,
    persist_jobs_and_exit,
    run_burst_worker,
    use_store,
)


@pytest.fixture
def project(project):
    return use_store(project)


def test_resumed_job_retains_retry_options_and_failure_hook(project):
    actions = ["snooze", "os_error", "snooze", "value_error"]
    project.run_scenario("store_resumed.persist_job_with_retry_options", actions)
    wait_until(lambda: run_burst_worker(project) or fetch_job_states(project) == ["failed"])
    assert project.execution_log == [
        *("snooze 2", "os_error 2", "snooze 1", "value_error 1"),
        f"hook ValueError row {actions} blue",
    ]
    rows = fetch_job_rows(project).values()
    assert [(row["attempts"], row["deferrals"]) for row in rows] == [(4, 2)]


def test_failure_hook_after_process_crash_runs_once(project):
    project.set_store_intervals(lease=0.3)
    project.run_scenario("store_resumed.enqueue_crashing_job", status=-signal.SIGKILL)
    wait_until(lambda: run_burst_worker(project) or fetch_job_states(project) == ["failed"])
    run_burst_worker(project)
    assert project.execution_log == ["crash 0", "hook ProcessDied row ['crash'] blue"]
    assert [len(json.loads(row["errors"])) for row in fetch_job_rows(project).values()] == [1]


def test_failure_hook_after_drain_timeout_runs_in_next_process(project):
    project.run_scenario("store_resumed.interrupt_job_at_drain_deadline")
    run_burst_worker(project)
    assert project.execution_log == ["hang 0", "hook ProcessDied row ['hang'] blue"]


@pytest.mark.parametrize("store", ["auto", "always"])
def test_replace_across_processes_runs_only_newest_job(project, store):
    project.configure(ORDOQ_WORKERS=1)
    task = f"tasks.record.using(name='unique', on_duplicate='replace', store='{store}'"
    persist_jobs_and_exit(project, f"{task}, delay=3600).enqueue('first')")
    persist_jobs_and_exit(project, f"{task}).enqueue('second')")
    persist_jobs_and_exit(project, f"{task}).enqueue('third')")
    run_burst_worker(project)
    assert (project.completed_labels, fetch_job_states(project)) == (
        ["third"],
        ["cancelled", "cancelled", "succeeded"],
    )


def test_replacement_waits_for_duplicate_running_in_other_process(project):
    task = "tasks.record.using(name='unique', on_duplicate='replace')"
    first = project.start_script(f"{task}.enqueue('first', after='go')")
    project.wait_for_text("started first")
    second = project.start_script(f"{task}.enqueue('second')")
    wait_until(lambda: fetch_job_states(project) == ["running", "waiting"])
    project.write("go")
    assert first.wait(TEST_TIMEOUT) == second.wait(TEST_TIMEOUT) == 0
    assert project.execution_log == ["started first", "ran first", "ran second"]


def test_repeatedly_replaced_job_always_has_one_waiting_row(project):
    project.run_scenario("store_resumed.replace_job_repeatedly")


def test_ignore_returns_always_stored_duplicate_from_other_process(project):
    task = "tasks.record.using(name='unique', on_duplicate='ignore', store='always')"
    code = f"print({task}.enqueue(1).id)"
    assert persist_jobs_and_exit(project, code) == persist_jobs_and_exit(project, code)


def test_job_reenqueued_by_itself_during_shutdown_runs_after_restart(project):
    script = project.start_scenario("store_resumed.start_counter")
    project.wait_for_text("ran 1")
    script.terminate()
    project.wait_for_text("queue.draining")
    project.write("go1")
    script.wait(TEST_TIMEOUT)
    wait_until(lambda: run_burst_worker(project) or project.completed_labels == ["1", "2"])


def install_scheduled_app(project, options):
    """Install an app with one scheduled task. `options` is source code, such as "every=1"."""
    project.copy_file("store_scheduled_tasks/nightly.py", "nightly/tasks.py")
    project.write("nightly/__init__.py")
    project.write("nightly/options.py", f"SCHEDULE_OPTIONS = dict({options})")
    project.configure(INSTALLED_APPS=["ordoq_django", "tests.project", "nightly"])


def test_missed_occurrence_is_run_once_by_server_and_not_by_command(project):
    install_scheduled_app(project, "cron='0 0 1 1 *'")
    project.run_scenario("store_resumed.create_overdue_schedule")
    run_burst_worker(project)
    assert "overdue" in project.manage("ordoq_status").stdout and not fetch_job_rows(project)
    project.serve(f"{SERVER} -w 3", path=None)
    wait_until(lambda: fetch_job_states(project) == ["succeeded"])
    (schedule,) = project.get_status()["store"]["schedules"]
    assert schedule["last_run_at"] < time.time() < schedule["next_run_at"]
    assert [schedule["last_job_id"]] == project.completed_labels
    report = project.manage("ordoq_status").stdout
    assert "-01-01 00:00:00" in report and "0 0 1 1 *, last job: succeeded" in report


def test_tasks_module_import_error_does_not_stop_server_or_other_schedules(project):
    install_scheduled_app(project, "every=1")
    (project.directory / "broken").mkdir()
    project.write("broken/__init__.py")
    project.write("broken/tasks.py", "1 / 0")
    project.configure(INSTALLED_APPS=["ordoq_django", "tests.project", "broken", "nightly"])
    project.serve(SERVER)
    project.wait_for_text("ran ")
    assert project.log.count("schedule.failed module=broken.tasks") == 1
