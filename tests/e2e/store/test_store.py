"""One process persists jobs in a real database, and another process claims or controls them."""

import json
import signal

import pytest

from tests.support.store import (
    fetch_job_rows,
    fetch_job_states,
    persist_jobs_and_exit,
    run_burst_worker,
    run_store_script,
    use_store,
)
from tests.support.task_backends import ORDOQ


def test_short_jobs_open_no_database_connection(project):
    project.run_scenario("store_jobs.run_short_jobs_and_log_connections")
    assert project.execution_log == ["ran job"] * 30


def test_waiting_job_is_persisted_and_payload_is_cleared_on_success(project):
    project.run_scenario("store_jobs.run_job_after_persisting")
    rows = fetch_job_rows(project).values()
    assert [(row["state"], row["payload"]) for row in rows] == [("succeeded", "")]


def test_script_persists_delayed_job_and_claims_no_stored_job(project):
    persist_jobs_and_exit(project, "tasks.record.enqueue('due')")
    project.run_scenario("store_jobs.enqueue_delayed_job_and_sleep")
    assert project.completed_labels == []
    project.assert_not_logged("task.dropped")
    run_burst_worker(project)
    assert (project.completed_labels, fetch_job_states(project)) == (
        ["due"],
        ["succeeded", "waiting"],
    )


def test_unserializable_job_stays_in_memory_and_logs_reason_once(project):
    project.run_scenario("store_jobs.enqueue_unserializable_jobs")
    warnings = [line for line in project.log.splitlines() if line.startswith("task.unstorable")]
    assert len(warnings) == 2 and "callback is from using()" in warnings[0]
    assert "argument 'rows' is or contains a value of the type QuerySet" in warnings[1]
    assert len(project.execution_log) == 6


def test_failed_job_retains_errors_and_can_be_retried_or_discarded(
    project_on_each_database,
):
    project = project_on_each_database
    retried_id, discarded_id = project.run_scenario(
        "store_jobs.enqueue_failing_jobs"
    ).stdout.split()
    errors = json.loads(fetch_job_rows(project)[retried_id]["errors"])
    assert [error["attempt"] for error in errors] == [1, 2]
    assert all("in fail_until_repaired" in error["traceback"] for error in errors)
    assert retried_id in project.manage("ordoq_status").stdout
    project.write("repaired")
    project.manage("ordoq_control", "retry", retried_id)
    project.run_scenario("store_jobs.discard_failed_and_queued_jobs", discarded_id, retried_id)
    run_burst_worker(project)
    assert (project.completed_labels, fetch_job_states(project)) == (["a"], ["succeeded"])


def test_always_stored_job_commits_with_transaction_and_survives_sigkill(
    project_on_each_database,
):
    project = project_on_each_database
    project.run_scenario("store_jobs.enqueue_in_transactions_and_crash", status=-signal.SIGKILL)
    project.run_scenario("store_jobs.enqueue_duplicate_and_expire_leases")
    run_burst_worker(project)
    assert project.completed_labels == ["committed"]


def test_always_stored_job_overflows_to_store_until_max_stored(project):
    project.configure(ORDOQ_MAX_QUEUED=1, ORDOQ_MAX_STORED=3, ORDOQ_POLL_INTERVAL=0.01)
    project.run_scenario("store_jobs.fill_queue_and_store")
    assert project.completed_labels == ["local"]
    run_burst_worker(project)
    assert project.completed_labels[:4] == ["a", "b", "c", "local"]


def test_stored_jobs_are_controllable_without_socket_to_owner(project):
    project.set_store_intervals(lease=0.6)
    project.start_scenario("store_jobs.enqueue_named_jobs_while_paused")
    (project.directory / "isolated").mkdir()
    project.wait_for_text("queue.started")
    project.configure(ORDOQ_RUNTIME_DIR=str(project.directory / "isolated"))
    project.run_scenario("store_jobs.control_named_jobs")
    project.wait_for_text("ran lock")
    assert project.completed_labels == ["lock", "run"]


def test_dedicated_preset_jobs_run_only_in_matching_worker(project):
    project.configure(ORDOQ_PRESETS={"heavy": {"dedicated": True}, "other": {}})
    project.run_scenario("store_jobs.enqueue_dedicated_jobs")
    run_burst_worker(project, "--preset", "other")
    assert project.completed_labels == []
    assert "heavy" in project.manage("ordoq_worker", "--preset", "haevy", status=1).stderr
    run_burst_worker(project, "--preset", "heavy")
    assert project.completed_labels == ["job"]


def test_invalid_rows_do_not_block_other_jobs(project):
    persist_jobs_and_exit(project, "for label in 'abcdef': tasks.record.enqueue(label)")
    project.run_scenario("store_jobs.corrupt_job_rows")
    project.write("exits.py", "raise SystemExit")
    run_burst_worker(project)
    project.write("exits.py")
    assert project.execution_log == ["ran e"]
    assert fetch_job_states(project) == ["failed", "succeeded"] + ["waiting"] * 4
    assert project.log.count("store.unknown_task") == 2 and "cannot be read" in project.log
    assert project.manage("ordoq_status").stdout.count("this release cannot run these") == 4
    assert "importing exits raised SystemExit" in project.log


def test_jobs_without_tables_run_and_migrate_hint_is_logged_once(project):
    project.manage("migrate", "ordoq_django", "zero")
    project.run_scenario("store_jobs.enqueue_always_and_auto_stored_jobs")
    assert (project.completed_labels, project.log.count("manage.py migrate")) == (
        ["always", "auto"],
        1,
    )
    assert "unavailable" in project.manage("ordoq_status").stdout


def test_attempt_interrupted_by_drain_timeout_consumes_no_retry(project):
    retryable_id, unretryable_id = project.run_scenario(
        "store_jobs.interrupt_jobs_at_drain_deadline"
    ).stdout.split()
    rows = fetch_job_rows(project)
    assert (rows[retryable_id]["state"], rows[retryable_id]["attempts"]) == ("waiting", 0)
    assert (rows[unretryable_id]["state"], rows[unretryable_id]["attempts"]) == ("failed", 1)


def test_django_task_resumes_and_result_is_readable_from_other_process(project):
    project.configure(TASKS={"default": ORDOQ})
    result_id = project.run_scenario("store_jobs.persist_django_task").stdout.strip()

    def fetch_result():
        return project.run_scenario("store_jobs.print_django_task_result", result_id).stdout.strip()

    assert fetch_result() == "READY [21] None"
    run_burst_worker(project)
    assert fetch_result() == f"SUCCESSFUL [] ['{result_id}', 42]"


def test_queued_mail_is_sent_after_process_exit(project):
    project.write("outbox.py", "from django.core.mail.backends.console import EmailBackend")
    project.configure(EMAIL_BACKEND="ordoq_django.contrib.mail.EmailBackend")
    project.configure(ORDOQ_EMAIL_BACKEND="outbox.EmailBackend")
    persist_jobs_and_exit(
        project, "from django.core.mail import send_mail; send_mail('Hi', 'x', None, ['a@b.test'])"
    )
    assert "Subject: Hi" in project.manage("ordoq_worker", "--burst").stdout


def test_expired_rows_are_pruned(project):
    project.configure(ORDOQ_KEEP_FAILED="2h")
    persist_jobs_and_exit(project, "for label in range(4): tasks.record.enqueue(label)")
    states_and_ages = [("succeeded", 0.5), ("succeeded", 1.5), ("failed", 1.5), ("failed", 2.5)]
    project.run_scenario("store_jobs.mark_rows_ended", states_and_ages)
    worker = project.start("python", "manage.py", "ordoq_worker")
    run_store_script(project, "wait_until(lambda: StoredJob.objects.count() == 2)")
    worker.terminate()
    assert fetch_job_states(project) == ["failed", "succeeded"]


@pytest.mark.parametrize(("option", "expected_label"), [("backend", "send"), ("fallback", "job")])
def test_failed_forwarding_persists_job(project, option, expected_label):
    project.configure(
        TASKS={"default": {"BACKEND": "tests.scenarios.store_task_backends.FailingBackend"}},
        ORDOQ_PRESETS={"durable": {option: "default"}},
    )
    persist_jobs_and_exit(project, "tasks.record.using(preset='durable').enqueue('job')")
    assert "task.hand_off_failed" in project.log
    project.assert_not_logged("task.dropped")
    project.write("repaired")
    project.start("python", "manage.py", "ordoq_worker")
    project.wait_for_text(f"ran {expected_label}")


def test_admin_page_retries_and_discards_failed_jobs(project):
    apps = ["auth", "contenttypes", "sessions", "messages", "admin"]
    project.configure(
        INSTALLED_APPS=[
            *(f"django.contrib.{app}" for app in apps),
            *("ordoq_django", "ordoq_django.contrib.admin", "tests.project"),
        ],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
        ],
        TEMPLATES=[
            {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
        ],
        ROOT_URLCONF="tests.scenarios.store_admin",
        STATIC_URL="/static/",
    )
    project.manage("migrate", "--skip-checks")
    retried_id, discarded_id = run_store_script(
        project, "print(*(tasks.explode.enqueue('<b>').id for _ in 'ab'))"
    ).split()
    project.run_scenario("store_admin.retry_and_discard_jobs", retried_id, discarded_id)
    states = {job_id: row["state"] for job_id, row in fetch_job_rows(project).items()}
    assert states == {retried_id: "waiting"}


def test_stored_async_jobs_leak_no_threads(project):
    project.run_scenario("store_jobs.assert_async_jobs_leak_no_threads")


def test_server_claiming_locally_queued_job_runs_it_once(project):
    project.configure(ORDOQ_WORKERS=2)
    project.run_scenario("store_jobs.poll_while_job_is_queued_locally")
    assert project.completed_labels == ["busy", "busy", "job"]


def test_oversized_jobs_do_not_block_other_jobs(project, mariadb):
    use_store(project, mariadb.create_database())
    project.configure(TASKS={"default": ORDOQ}, ORDOQ_PRESETS={"stored": {"store": "always"}})
    project.run_scenario("store_jobs.enqueue_oversized_jobs")


def test_full_store_accepts_jobs_after_rows_are_deleted(project):
    project.configure(ORDOQ_MAX_STORED=1, ORDOQ_POLL_INTERVAL=0.05)
    project.run_scenario("store_jobs.fill_and_empty_store")


def test_job_that_mutates_arguments_is_persisted_with_original_values(project):
    job_id = project.run_scenario("store_jobs.enqueue_mutating_job").stdout.strip()
    project.write("repaired")
    project.manage("ordoq_control", "retry", job_id)
    run_burst_worker(project)
    assert project.execution_log == ["{'items': [1, 2]} 1"]


def test_always_stored_name_is_released_when_job_ends_in_any_process(project):
    project.run_scenario("store_jobs.reuse_job_name")
    assert project.completed_labels == ["ran"] * 21


def test_paused_preset_does_not_delay_claims_of_other_presets(project):
    project.configure(ORDOQ_POLL_INTERVAL=3600)
    project.run_scenario("store_jobs.persist_jobs_of_two_presets")
    project.run_scenario("store_jobs.claim_jobs_with_one_preset_paused")


def test_parent_job_waiting_at_shutdown_receives_child_results(project):
    project.configure(ORDOQ_SHUTDOWN_TIMEOUT=7)
    script = project.start_scenario("store_jobs.enqueue_parent_job_and_sleep")
    project.wait_for_text("parent started")
    project.get_status()  # This command takes long enough for the parent job to start waiting.
    script.terminate()
    script.wait()
    assert project.completed_labels == ["child", "child", "parent"]


def test_django_task_result_refresh_reflects_retry(project):
    project.configure(TASKS={"default": ORDOQ})
    project.run_scenario("store_jobs.retry_django_task_in_worker")


def test_job_persisted_during_forwarding_is_marked_running(project):
    project.configure(
        TASKS={"default": {"BACKEND": "tests.scenarios.store_task_backends.BlockingBackend"}},
        ORDOQ_PRESETS={"durable": {"backend": "default"}},
    )
    project.run_scenario("store_jobs.persist_job_during_forwarding")
    assert fetch_job_states(project) == ["handed_off"]


def test_script_on_keyboard_interrupt_persists_jobs_and_exits_with_sigint(project):
    project.run_scenario("store_jobs.enqueue_and_raise_keyboard_interrupt", status=-signal.SIGINT)
    assert fetch_job_states(project) == ["waiting"]
