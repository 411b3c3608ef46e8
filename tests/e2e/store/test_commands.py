"""The management commands and the Prometheus exporter, with the store enabled."""

import json

from tests.support.store import build_fill_sql, fetch_job_rows, use_store


def list_jobs(project, *options):
    return json.loads(project.manage("ordoq_status", "--json", "--jobs", *options).stdout)["jobs"]


def test_commands_list_show_cancel_and_retry_stored_jobs(project_on_each_database):
    project = project_on_each_database
    project.run_scenario("store_commands.enqueue_failing_and_delayed_jobs")
    assert [job["name"] for job in list_jobs(project, "failed")] in (["one", "two"], ["two", "one"])
    assert [job["preset"] for job in list_jobs(project, "Delayed", "--preset", "p1")] == ["p1"]
    details = project.manage("ordoq_status", "--job", "two").stdout
    assert "Attempt 1 failed at" in details and "in explode" in details and "\x1b[2J" not in details
    assert "secret" not in project.manage("ordoq_status", "--jobs", "delayed").stdout

    cancel_command = ("ordoq_control", "cancel", "--all", "delayed")
    assert "Nothing was changed" in project.manage(*cancel_command, input="", status=1).stderr
    confirmed = project.manage(*cancel_command, "--preset", "p0", input="y\n")
    assert "cancelled 1 job" in confirmed.stdout
    retried = project.manage("ordoq_control", "retry", "--all", "failed", "--no-input")
    assert "retried 2 jobs" in retried.stdout
    cancelled_id, *delayed_ids = (
        job["id"] for job in list_jobs(project, "cancelled") + list_jobs(project, "delayed")
    )
    partial_cancel = project.manage("ordoq_control", "cancel", cancelled_id, *delayed_ids, status=1)
    assert cancelled_id in partial_cancel.stderr
    states = sorted(row["state"] for row in fetch_job_rows(project).values())
    assert states == ["cancelled"] * 3 + ["waiting"] * 2


def test_check_and_exporter_report_overdue_jobs_without_worker(project):
    project.configure(ORDOQ_PRESETS={"heavy": {"dedicated": True}})
    project.start_scenario("store_commands.enqueue_dedicated_job_and_block")
    project.wait_for_text("ready")
    project.manage("ordoq_status", "--check")
    metrics = project.run_scenario("store_commands.backdate_jobs_and_print_metrics").stdout
    for sample in ("overdue_jobs", "store_up", 'stored_jobs{state="waiting"}'):
        assert f"ordoq_{sample} 1.0" in metrics
    result = project.manage("ordoq_status", "--check", status=1)
    assert "no worker is available" in result.stderr and "ordoq_worker" in result.stdout
    project.manage("ordoq_control", "pause", "heavy")
    project.manage("ordoq_status", "--check")


def test_unavailable_store_is_not_reported_as_empty(project):
    job_id = project.run_script(
        "print(tasks.record.using(delay=3600).enqueue('a').id)"
    ).stdout.strip()
    project.run_scenario("store_commands.assert_lookup_on_event_loop_raises", job_id)
    project.query("DROP TABLE ordoq_controls")
    for command in (
        ("ordoq_status", "--jobs", "delayed"),
        ("ordoq_status", "--job", job_id),
        ("ordoq_control", "open-gate"),
    ):
        result = project.manage(*command, status=1)
        assert "The store is unavailable" in result.stdout + result.stderr


def test_bulk_cancel_skips_jobs_enqueued_during_confirmation(project):
    result = project.run_scenario("store_commands.enqueue_job_during_cancel_prompt")
    assert "cancelled 1 job" in result.stdout and len(list_jobs(project, "delayed")) == 1


def test_check_with_locked_job_table_times_out(project, postgres):
    use_store(project, postgres.create_database())
    project.start_scenario("store_commands.lock_job_table")
    project.wait_for_text("locked")
    assert "did not respond" in project.manage("ordoq_status", "--check", status=1).stderr


def test_check_with_read_only_store_fails(project, postgres):
    database = postgres.create_database()
    use_store(project, database)
    postgres.query(f'ALTER DATABASE "{database["NAME"]}" SET default_transaction_read_only = on')
    assert "cannot persist" in project.manage("ordoq_status", "--check", status=1).stderr


def test_job_lists_and_idle_poll_with_million_rows_read_few_blocks(project, postgres):
    database = postgres.create_database()
    use_store(project, database)
    postgres.query(build_fill_sql(1_000_000), database=database["NAME"])
    project.run_scenario("store_commands.assert_job_lists_read_few_blocks")
    project.run_scenario("store_commands.assert_idle_poll_reads_few_blocks")
