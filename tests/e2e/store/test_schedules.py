"""Schedules in real processes, with imports, restarts and clock skew."""

import calendar
import time

import pytest

from tests.support import wait_until
from tests.support.project import ASGI, GUNICORN, ROOT
from tests.support.store import fetch_job_rows, persist_jobs_and_exit, use_store

DAY = 86400
TASK_MODULE_DIRECTORY = ROOT / "tests/scenarios/store_scheduled_tasks"


def write_app(project, *module_names, directory="billing"):
    """Install the app "billing", whose tasks.py concatenates the modules in `module_names`."""
    sources = [(TASK_MODULE_DIRECTORY / f"{name}.py").read_text() for name in module_names]
    (project.directory / directory).mkdir(parents=True, exist_ok=True)
    project.write(f"{directory}/__init__.py")
    project.write(f"{directory}/tasks.py", "\n".join(sources))
    project.configure(INSTALLED_APPS=["ordoq_django", "tests.project", "billing"])


def start_worker(project):
    return project.start("python", "manage.py", "ordoq_worker", "--skip-checks")


def wait_for_heartbeats(project, count):
    expected_count = project.execution_log.count("heartbeat") + count
    wait_until(lambda: project.execution_log.count("heartbeat") >= expected_count)


def run_worker_for_two_heartbeats(project):
    worker = start_worker(project)
    wait_for_heartbeats(project, 2)
    worker.terminate()
    worker.wait()


def test_schedule_fires_when_postgresql_rounds_floats(project, postgres):
    database = postgres.create_database()
    postgres.query(f"ALTER DATABASE {database['NAME']} SET extra_float_digits = 0")
    use_store(project, database)
    write_app(project, "yearly", "heartbeat")
    start_worker(project)
    wait_for_heartbeats(project, 3)
    project.manage("ordoq_control", "run", "billing.tasks.run_billing")
    project.wait_for_text("ran billing.tasks")


def test_unconfirmed_row_is_recognized_when_postgresql_rounds_floats(project, postgres):
    database = postgres.create_database()
    postgres.query(f"ALTER DATABASE {database['NAME']} SET extra_float_digits = 0")
    use_store(project, database)
    persist_jobs_and_exit(project, "tasks.record.enqueue('may have run')")
    saved_at = 1799461113.243068  # PostgreSQL rounds this value to 1799461113.24307.
    project.query(f"UPDATE ordoq_job SET owner = 'dead', saved_at = {saved_at}")
    project.query(f"INSERT INTO ordoq_lease VALUES ('dead', '', 0, false, {saved_at})")
    project.manage("ordoq_worker", "--burst")
    assert [row["state"] for row in fetch_job_rows(project).values()] == ["failed"]


def test_time_zone_change_triggers_no_catch_up_run(project):
    write_app(project, "monthly", "heartbeat")
    run_worker_for_two_heartbeats(project)
    # The cursor is midnight UTC on the 1st, which precedes midnight on the 1st in Los Angeles.
    month_start = calendar.timegm((*time.gmtime(time.time() - DAY)[:2], 1, 0, 0, 0))
    project.query(f"UPDATE ordoq_schedule SET cursor = {month_start}")
    project.configure(TIME_ZONE="America/Los_Angeles")
    run_worker_for_two_heartbeats(project)
    assert project.completed_labels == []


@pytest.mark.parametrize(("is_removed", "expected_run_count"), [(True, 0), (False, 1)])
def test_missed_occurrence_runs_after_downtime_but_not_after_removal(
    project, is_removed, expected_run_count
):
    write_app(project, "monthly", "heartbeat")
    run_worker_for_two_heartbeats(project)
    if is_removed:
        write_app(project, "heartbeat")
        run_worker_for_two_heartbeats(project)
    project.query(f"UPDATE ordoq_schedule SET cursor = cursor - {120 * DAY}")
    write_app(project, "monthly", "heartbeat")
    run_worker_for_two_heartbeats(project)
    assert len(project.completed_labels) == expected_run_count


@pytest.mark.parametrize("offset", [DAY, -DAY])
def test_schedule_fires_despite_host_clock_skew(project, postgres, offset):
    use_store(project, postgres.create_database())
    write_app(project, "heartbeat")
    project.configure(
        ON_READY=f"import time; now = time.time; time.time = lambda: now() + {offset}"
    )
    run_worker_for_two_heartbeats(project)
    (row,) = project.query("SELECT * FROM ordoq_schedule")
    assert abs(row["cursor"] - time.time()) < 3600
    project.configure(ON_READY="")
    run_worker_for_two_heartbeats(project)


def test_locked_schedule_row_does_not_block_other_schedules(project, postgres):
    use_store(project, postgres.create_database())
    project.set_store_intervals(lease=3)
    write_app(project, "blocking", "heartbeat")
    start_worker(project)
    project.wait_for_text("started")
    project.start_scenario("store_schedules.lock_schedule_row")
    project.wait_for_text("locked")
    wait_for_heartbeats(project, 3)


@pytest.mark.parametrize(("cursor_offset", "attempts"), [(DAY, 0), (0, 1)])
def test_future_cursor_and_due_time_are_corrected(project, cursor_offset, attempts):
    """SQLite uses the host's clock, so a wrong host clock can write future timestamps."""
    write_app(project, "heartbeat")
    run_worker_for_two_heartbeats(project)
    project.query(f"UPDATE ordoq_schedule SET cursor = cursor + {cursor_offset}")
    project.query(f"""
        UPDATE ordoq_job SET state = 'waiting', attempts = {attempts}, retries = 1,
            due_at = due_at + {DAY},
            available_at = due_at + {DAY}, ended_at = NULL,
            payload = '{{"recipe":{{}},"timeout":30,"backoff":0,"args":[],"kwargs":{{}}}}'
        WHERE id = (SELECT last_job_id FROM ordoq_schedule)
    """)
    run_worker_for_two_heartbeats(project)


@pytest.mark.parametrize("module_name", ["two_schedules", "two_decorators", "renamed", "wrapped"])
def test_invalid_schedule_definition_fails_check_and_is_logged(project, module_name):
    write_app(project, module_name)
    assert "billing.tasks.run_billing: (ordoq.E004)" in project.manage("check", status=1).stderr
    start_worker(project)
    project.wait_for_text("schedule.failed task=billing.tasks.run_billing")


def test_schedule_in_module_imported_under_two_names_fires_once(project):
    write_app(project, "every_second", "heartbeat", directory="apps/billing")
    project.add_to_path(project.directory / "apps")
    project.configure(ON_READY="import apps.billing.tasks")
    run_worker_for_two_heartbeats(project)
    assert set(project.completed_labels) == {"billing.tasks"}


def test_occurrence_does_not_overlap_timed_out_run_in_any_process(project, database_settings):
    use_store(project, database_settings)
    project.set_store_intervals(lease=3)
    write_app(project, "timing_out", "heartbeat")
    for _ in range(2):
        start_worker(project)
    project.wait_for_text("task.failed")
    wait_for_heartbeats(project, 5)  # Five seconds exceed the lease duration.
    assert project.execution_log.count("started") == 1
    project.write("released")
    wait_until(lambda: project.execution_log.count("started") > 1)


def test_schedule_fires_again_after_error(project):
    write_app(project, "unimportable_until_repaired", "heartbeat")
    start_worker(project)
    wait_for_heartbeats(project, 2)
    project.write("repaired")
    project.wait_for_text("ran billing.tasks")
    assert project.log.count("schedule.failed") == 1


def test_preloaded_asgi_worker_fires_and_claims_before_first_request(project):
    persist_jobs_and_exit(project, "tasks.record.enqueue('stored')")
    write_app(project, "heartbeat")
    project.serve(f"{GUNICORN} -k asgi --preload {ASGI}", path=None)
    project.wait_for_text("ran stored")
    wait_for_heartbeats(project, 1)


def test_schedule_in_eager_mode_emits_check_warning(project):
    project.configure(ORDOQ_STORE="default", ORDOQ_EAGER=True)
    result = project.run_scenario("store_schedules.define_schedule_and_print_check_ids")
    assert "ordoq.W009" in result.stdout


def test_renamed_task_keeps_its_schedule_and_its_missed_occurrence(project):
    write_app(project, "yearly", "heartbeat")
    run_worker_for_two_heartbeats(project)
    project.query(f"UPDATE ordoq_schedule SET cursor = cursor - {400 * DAY}")
    write_app(project, "renamed_yearly", "heartbeat")
    run_worker_for_two_heartbeats(project)
    rows = project.query("SELECT task, removed FROM ordoq_schedule WHERE task LIKE '%run%ing'")
    assert rows == [{"task": "billing.tasks.run_billing", "removed": False}]
    assert project.completed_labels == ["invoicing"]
    statuses = {status["task"]: status for status in project.get_status()["store"]["schedules"]}
    assert statuses["billing.tasks.run_invoicing"]["last_state"] == "succeeded"
