"""Startup and exit of scripts, management commands and their child processes."""

import os
import pty
import signal
import sys

import pytest

from tests.support import TEST_TIMEOUT


def test_script_exit_runs_all_jobs_regardless_of_shutdown_timeout(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=0.1, ORDOQ_WORKERS=1)
    project.run_script("for index in range(5): tasks.record.enqueue(index, sleep_seconds=0.3)")
    assert project.completed_labels == list("01234")


def test_script_exit_waits_for_retries_and_drops_delayed_and_paused_jobs(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=0.2)
    project.run_scenario("scripts.enqueue_retried_delayed_and_paused_jobs")
    assert len(project.get_logged_ids("task.exhausted")) == 1
    assert len(project.get_logged_ids("task.dropped")) == 2


def test_script_exits_despite_hung_callback_and_stuck_pool(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=0.1, ORDOQ_WORKERS=1, ORDOQ_MAX_STUCK=0)
    project.run_scenario("scripts.block_callback_and_worker")
    for event in ("task.callback_failed", "task.failed", "task.dropped"):
        assert len(project.get_logged_ids(event)) == 1


def test_job_blocked_in_executor_does_not_block_exit(project):
    result = project.run_scenario("scripts.block_job_in_executor", status=1)
    assert "in wait_for" in result.stderr  # The stack trace shows where the job is blocked.
    assert len(project.get_logged_ids("task.failed")) == 1


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("should_block", [True, False], ids=["working", "draining"])
def test_signal_applies_shutdown_timeout_and_sets_exit_status(project, signum, should_block):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=1)
    script = project.start_scenario("scripts.enqueue_quick_and_hung_jobs", should_block)
    project.wait_for_text("enqueued" if should_block else "queue.draining")
    project.wait_for_text("started hung")
    script.send_signal(signum)
    project.write("go")
    assert script.wait(TEST_TIMEOUT) == -signum
    assert project.completed_labels == ["quick"]
    assert len(project.get_logged_ids("task.dropped")) == 1


def test_second_sigterm_does_not_abort_drain(project):
    script = project.start_script(
        "tasks.record.enqueue('a', after='go'); tasks.wait_for_file('never')"
    )
    project.wait_for_text("started a")
    script.terminate()
    project.wait_for_text("queue.draining")
    script.terminate()
    project.write("go")
    script.wait(TEST_TIMEOUT)
    assert project.completed_labels == ["a"]


def test_sigterm_terminates_script_that_suppresses_system_exit(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=1)
    script = project.start_scenario("scripts.suppress_system_exit")
    project.wait_for_text("started a")
    script.terminate()
    assert script.wait(TEST_TIMEOUT) == 143
    assert len(project.get_logged_ids("task.dropped")) == 2


def test_existing_sigterm_handler_is_not_replaced(project):
    project.write("custom_handler.py", "import signal; signal.signal(signal.SIGTERM, print)")
    project.run(
        sys.executable,
        "-c",
        "import custom_handler, django, signal; django.setup(); "
        "assert signal.getsignal(15) is print",
    )


def test_drain_progress_is_printed_to_terminal(project):
    master_fd, slave_fd = pty.openpty()
    script = project.start_script("tasks.record.enqueue('a', after='go')", stderr=slave_fd)
    os.close(slave_fd)
    with open(master_fd, "rb", buffering=0) as terminal:
        assert b"finishing 1 job" in terminal.read(1000)
        project.write("go")
        assert script.wait(TEST_TIMEOUT) == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_child_drains_only_its_own_jobs(project, method):
    project.copy_file("scripts_multiprocessing.py", "main.py")
    project.run(sys.executable, "main.py", method)
    assert project.completed_labels == ["child", "parent"]


def test_idle_queue_stops_threads_before_fork_and_runs_jobs_afterwards(project):
    project.migrate()
    project.run_scenario("scripts.fork_with_idle_queue")
    assert project.completed_labels == ["after", "before"]


def test_jobs_do_not_start_until_apps_are_ready(project):
    project.configure(
        ON_READY="from tests.scenarios import scripts; scripts.enqueue_during_app_loading()"
    )
    project.run_script("")
    assert project.execution_log == ["ready", "ran early"]


def test_failed_startup_drops_jobs_and_exits(project):
    project.configure(
        ON_READY="from tests.project import tasks; tasks.record.enqueue('a').result()"
    )
    assert "No job runs before every app is ready" in project.run_script("", status=1).stderr
    assert len(project.get_logged_ids("task.dropped")) == 1


def test_enqueue_without_installed_app_raises(project):
    project.configure(INSTALLED_APPS=["tests.project"])
    assert "INSTALLED_APPS" in project.run_script("tasks.record.enqueue(1)", status=1).stderr


def test_unstarted_queue_drops_jobs_at_exit(project):
    project.configure(ORDOQ_AUTOSTART=False)
    project.run_script("tasks.record.enqueue('a')")
    assert project.completed_labels == []
    assert len(project.get_logged_ids("task.dropped")) == 1


def test_failure_is_written_to_stderr_without_logging_configuration(project):
    project.configure(LOGGING={})
    stderr = project.run_script("tasks.explode.enqueue('boom'); ordoq.wait_idle()").stderr
    assert stderr.startswith("task.failed id=")
    assert "Traceback" in stderr


def test_importing_package_in_settings_does_not_disable_logging(project):
    project.copy_file("scripts_settings.py", "custom_settings.py")
    project.environment["DJANGO_SETTINGS_MODULE"] = "custom_settings"
    assert (
        "task.failed"
        in project.run_script("assert tasks.explode.enqueue('x').timeout == 15").stderr
    )


def test_invalid_setting_fails_startup_and_clamped_timeout_warns(project):
    project.configure(ORDOQ_TIMEOUT=600)
    project.run_script("")
    assert "ORDOQ_TIMEOUT is 600s" in project.log
    project.configure(ORDOQ_WORKERS="many")
    assert "ORDOQ_WORKERS must be an integer" in project.run_script("", status=1).stderr


def test_optional_modules_are_not_imported(project):
    project.run_scenario("scripts.check_optional_modules")


def test_jobs_run_without_posix_only_apis(project):
    project.copy_file("scripts_windows.py", "main.py")
    project.run(sys.executable, "main.py")
    assert project.completed_labels == ["a", "b"]
    project.assert_not_logged("channel.unavailable")


def test_eager_mode_starts_no_thread_and_rejects_delay(project):
    project.configure(ORDOQ_EAGER="true")
    result = project.run_scenario("scripts.enqueue_eager_and_delayed_jobs", status=1)
    assert "InvalidJob: Jobs run in the caller here (see ORDOQ_EAGER)" in result.stderr


def test_async_job_blocked_in_thread_fails_and_does_not_block_exit(project):
    project.run_scenario("scripts.block_async_job_in_thread", status=1)
    assert len(project.get_logged_ids("task.failed")) == 1


def test_keyboard_interrupt_during_enqueue_leaves_queue_consistent(project):
    project.configure(ORDOQ_MAX_QUEUED=10**6, LOGGING={})
    project.run_scenario("scripts.interrupt_enqueue_repeatedly")


def test_child_forked_by_job_does_not_run_queued_jobs(project):
    project.configure(ORDOQ_WORKERS=1)
    project.run_scenario("scripts.fork_inside_job")
    assert (project.completed_labels, project.get_logged_ids("task.failed")) == (["once"], [])


def test_thread_can_enqueue_after_main_thread_exits(project):
    project.run_scenario("scripts.enqueue_after_main_thread_exit")
    assert project.completed_labels == ["backlog", "late"]


def test_idle_executor_thread_does_not_delay_drain(project):
    project.run_scenario("scripts.submit_to_idle_executor")
    assert project.completed_labels == ["pooled"]


def test_job_can_enqueue_delayed_job_during_script_exit(project):
    project.run_scenario("scripts.enqueue_child_job_during_drain")
    assert project.completed_labels == ["follow-up"]
