"""Tests eager mode and `hold_jobs()`, directly and under the real test runners."""

import asyncio
import sys
import threading
import time
from unittest.mock import ANY

import pytest

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.testing import hold_jobs
from tests.support import TEST_TIMEOUT, call_function, do_nothing, raise_error
from tests.support.project import ROOT


@ordoq_task
def greet_user(name, greeting="hello"):
    return f"{greeting} {name}"


@pytest.fixture
def jobs(ordoq):
    return ordoq


class TestEagerMode:
    @pytest.fixture(autouse=True)
    def eager_mode(self, settings):
        settings.ORDOQ_EAGER = None

    def test_job_and_callback_run_on_calling_thread(self):
        callback_ids = []
        job = call_function.using(callback=callback_ids.append).enqueue(threading.get_ident)
        assert (job.state, job.result(), callback_ids) == (
            "succeeded",
            threading.get_ident(),
            [job.id],
        )

    def test_failures_are_logged_and_retries_skip_backoff(self, log):
        job = call_function.using(retry=2, backoff=200).enqueue(raise_error)
        assert log.get_event_names(job) == ["task.retrying", "task.retrying", "task.exhausted"]

    @pytest.mark.parametrize("error", [AssertionError, pytest.fail.Exception])
    def test_assertion_error_in_job_propagates_to_test(self, error):
        def raise_error():
            raise error("wrong")

        with pytest.raises(error, match="wrong"):
            call_function.enqueue(call_function.enqueue, raise_error)

    def test_retry_runs_after_timed_out_attempt_cleans_up_for_longer_than_timeout(self):
        def clean_up_slowly():
            try:
                ordoq.sleep(TEST_TIMEOUT)
            finally:
                time.sleep(0.05)

        job = call_function.using(timeout=0.02, retry=1).enqueue(clean_up_slowly)
        assert (job.state, job.attempts) == ("failed", 2)

    def test_timeout_applies_only_at_interruption_points(self):
        short_timeout_task = call_function.using(timeout=0.02, retry=1)
        assert short_timeout_task.enqueue(time.sleep, 0.05).state == "succeeded"
        for sleep in (ordoq.sleep, asyncio.sleep):
            job = short_timeout_task.enqueue(sleep, TEST_TIMEOUT * 2)
            assert (job.attempts, ordoq.lookup(job.id).error) == (2, "JobTimedOut")

    def test_waiting_for_delayed_job_raises(self):
        job = call_function.using(delay=0.001).enqueue(do_nothing)
        with pytest.raises(ordoq.InvalidJob, match="hold_jobs"):
            job.result()
        assert not ordoq.wait_idle()

    def test_paused_job_runs_on_resume(self):
        ordoq.pause()
        job = call_function.enqueue(do_nothing)
        assert job.state == "queued"
        ordoq.resume()
        assert job.state == "succeeded"

    def test_long_follow_up_chain_does_not_overflow_stack(self):
        def enqueue_next(remaining_count):
            return remaining_count and call_function.enqueue(enqueue_next, remaining_count - 1)

        call_function.enqueue(enqueue_next, 2000)
        assert ordoq.stats().completed == 2001

    def test_job_enqueued_on_event_loop_runs_on_other_thread(self):
        async def get_thread_ids():
            return await call_function.enqueue(threading.get_ident), threading.get_ident()

        job_thread, loop_thread = asyncio.run(get_thread_ids())
        assert job_thread != loop_thread

    def test_keyboard_interrupt_propagates_to_caller(self):
        def raise_keyboard_interrupt():
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            call_function.using(retry=3).enqueue(raise_keyboard_interrupt)
        assert ordoq.stats().queued == 0


class TestHoldJobs:
    def test_assertions_match_bound_arguments_and_list_jobs_on_failure(self, jobs):
        jobs.assert_not_enqueued()
        job = greet_user.enqueue("ann")
        assert jobs.assert_enqueued(greet_user) is jobs.assert_enqueued(greet_user, name=ANY) is job
        assert jobs.assert_enqueued(greet_user, "ann", greeting="hello") is job
        assert jobs.assert_enqueued(greet_user, greeting="hello") is job
        jobs.assert_not_enqueued(greet_user, "bob")
        with pytest.raises(TypeError):
            jobs.assert_not_enqueued(greet_user, nmae="ann")
        for failing_assertion in (
            lambda: jobs.assert_enqueued(greet_user, "bob"),
            jobs.assert_not_enqueued,
        ):
            with pytest.raises(AssertionError, match=r"greet_user\('ann'\)  \[queued\]"):
                failing_assertion()

    def test_after_exit_assertions_work_and_run_raises(self):
        with hold_jobs() as jobs:
            job = greet_user.enqueue("ann")
        assert (jobs.assert_enqueued(greet_user), job.state) == (job, "cancelled")
        with pytest.raises(RuntimeError, match="has ended"):
            jobs.run()

    def test_advance_promotes_jobs_and_run_follows_priority(self, jobs):
        old = greet_user.using(priority="low").enqueue("old")
        jobs.advance(60)
        normal, high = (
            greet_user.enqueue("normal"),
            greet_user.using(priority="high").enqueue("high"),
        )
        assert jobs.run() == [old, high, normal]

    def test_advance_elapses_delay_and_backoff_and_final_error_is_raised(self, jobs):
        job = call_function.using(delay=100, retry=1, backoff=10).enqueue(raise_error)
        jobs.advance(99)
        assert jobs.run() == []
        jobs.advance(1)
        assert (jobs.run(), job.state) == ([job], "delayed")
        with pytest.raises(ValueError, match="boom"):
            jobs.run_all()

    def test_sleep_uses_virtual_clock_and_can_time_out(self, jobs):
        call_function.using(timeout=3000).enqueue(ordoq.sleep, 3001)
        with pytest.raises(ordoq.JobTimedOut):
            jobs.run()

    def test_job_can_wait_for_another_job(self, jobs):
        job = call_function.enqueue(lambda: greet_user.enqueue("ann").result())
        jobs.run()
        assert job.result() == "hello ann"


@pytest.mark.parametrize("repetition", range(2))
def test_queue_is_recreated_for_each_test(repetition):
    call_function.using(name="same", delay=60).enqueue(do_nothing)
    ordoq.close_gate("left closed")
    assert ordoq.stats().queued == 1


RUNNERS = {
    "django": ["manage.py", "test", "--noinput"],
    "django-parallel": ["manage.py", "test", "--noinput", "--parallel=2"],
    "pytest": ["-m", "pytest", "-p", "no:cacheprovider"],
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_project_tests_pass_without_configuration(project, runner):
    project.copy_file("integration_eager_suite.py", "test_users.py")
    process = project.run(sys.executable, *RUNNERS[runner])
    assert "11 passed" in process.stdout or "Ran 11 tests" in process.stderr


@pytest.mark.parametrize("runner", ["django", "pytest"])
@pytest.mark.parametrize("engine", ["none", pytest.param("postgresql", marks=pytest.mark.slow)])
def test_threaded_mode_cancels_remaining_jobs_and_teardown_succeeds(
    request, project, runner, engine
):
    project.configure(ORDOQ_EAGER=False)
    if engine == "postgresql":
        database = request.getfixturevalue("postgres").create_database()
        project.configure(DATABASES={"default": database | {"CONN_MAX_AGE": None}})
    base_class = "SimpleTestCase" if engine == "none" else "TransactionTestCase"
    project.environment["TEST_BASE_CLASS"] = base_class
    project.copy_file("integration_threaded_suite.py", "test_users.py")
    project.run(sys.executable, *RUNNERS[runner])
    assert (project.completed_labels, len(project.get_logged_ids("task.cancelled"))) == ([], 2)
    if engine == "postgresql":
        names = request.getfixturevalue("postgres").query("SELECT datname FROM pg_database")
        assert (f"test_{database['NAME']}",) not in names


@pytest.mark.parametrize("runner", [["manage.py", "test"], ["-m", "pytest"]], ids=str)
def test_example_project_tests_pass(project, runner):
    del project.environment["DJANGO_SETTINGS_MODULE"]
    project.environment["EXAMPLE_DATA_DIR"] = str(project.directory)
    process = project.run(sys.executable, *runner, "example_project", cwd=ROOT)
    assert "6 passed" in process.stdout or "Ran 6 tests" in process.stderr
