"""SIGTERM and SIGINT that arrive during critical sections and during shutdown."""

import signal
import subprocess
import sys

import pytest

from tests.support import TEST_TIMEOUT, wait_until
from tests.support.project import ROOT


@pytest.mark.parametrize(
    "arguments", ["signals --runs 60", "signals --runs 60 --eager", "pools --runs 300"]
)
def test_randomly_timed_interruptions_preserve_invariants(arguments):
    command = [sys.executable, "-m", "tests.interruptions", *arguments.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env={})
    assert result.returncode == 0, result.stderr


def test_sigterm_keeps_default_action_until_first_enqueue_from_any_thread(project):
    project.run_scenario("signals.check_sigterm_disposition")


def test_sigterm_received_by_other_thread_wakes_blocked_main_thread(project):
    script = project.start_scenario("signals.raise_sigterm_in_other_thread")
    assert script.wait(TEST_TIMEOUT) == -signal.SIGTERM
    assert len(project.get_logged_ids("task.dropped")) == 1


def test_sigterm_during_multiprocessing_child_exit_does_not_skip_drain(project):
    project.run_scenario("signals.raise_sigterm_during_child_exit")
    assert project.completed_labels == ["child"]


def test_sigterm_in_finalizer_terminates_process(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=600)
    script = project.start_scenario("signals.raise_sigterm_in_finalizer")
    assert script.wait(TEST_TIMEOUT) == -signal.SIGTERM


def test_keyboard_interrupt_during_cancel_runs_each_job_once_without_worker_errors(project):
    project.configure(LOGGING={})
    project.run_scenario("signals.interrupt_cancel_repeatedly")
    assert "Traceback" not in project.output


def test_sigterm_terminates_process_when_threads_cannot_start(project):
    script = project.start_scenario("signals.block_with_thread_start_failing")
    project.wait_for_text("ready")
    script.terminate()
    assert script.wait(TEST_TIMEOUT) == -signal.SIGTERM
    assert len(project.get_logged_ids("task.dropped")) == 1


def test_sigterm_with_custom_handler_applies_shutdown_timeout(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=0.5)
    script = project.start_scenario("signals.exit_from_custom_sigterm_handler")
    project.wait_for_text("started a")
    script.terminate()
    script.wait(TEST_TIMEOUT)
    assert len(project.get_logged_ids("task.dropped")) == 1


@pytest.mark.parametrize(
    ("level", "delay_seconds"), [("ERROR", 0.05), ("WARNING", 0.2), ("WARNING", 600)], ids=str
)
def test_shutdown_logs_every_dropped_job_despite_slow_log_handler(project, level, delay_seconds):
    script = project.start_scenario("signals.block_with_slow_log_handler", level, delay_seconds)
    project.wait_for_text("ready")
    script.terminate()
    assert script.wait(TEST_TIMEOUT) == -signal.SIGTERM
    assert len(set(project.get_logged_ids("task.dropped"))) == 500
    assert project.log.count("queue.gave_up") == 1
    assert "jobs=500 tasks=tests.project.tasks.record:500" in project.log
    assert project.execution_log[1] == "mailed queue.gave_up"
    assert level != "ERROR" or len(project.execution_log[2:]) == 10


def test_hung_log_handler_does_not_block_script_exit(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=1)
    script = project.start_scenario("signals.exit_with_hung_log_handler")
    wait_until(lambda: script.poll() is not None, "the exit")
    assert len(project.get_logged_ids("task.dropped")) == 1


@pytest.mark.parametrize("eager", [False, True])
def test_signal_handler_can_enqueue(project, eager):
    project.configure(ORDOQ_EAGER=eager, LOGGING={}, ORDOQ_MAX_QUEUED=10**6)
    project.run_scenario("signals.enqueue_from_signal_handler")


def test_keyboard_interrupt_handled_by_console_does_not_apply_shutdown_timeout(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=0)
    project.run_scenario("signals.enqueue_after_console_interrupt")
    assert project.completed_labels == ["a"]


def test_process_pool_child_drains_and_exits_after_suppressed_sigterm(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=600)
    project.run_scenario("signals.terminate_process_pool_child")
    assert project.completed_labels == ["child"]
