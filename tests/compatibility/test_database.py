"""A database that the release migrated and filled."""

import json
from operator import itemgetter

import pytest

from tests.compatibility import FIXTURES, RELEASE
from tests.compatibility.dumps import get_vendor, restore_database
from tests.compatibility.shop import SETTINGS
from tests.compatibility.shop.scenarios import ORDOQ_VALUES
from tests.support import wait_until
from tests.support.store import fetch_job_rows, run_burst_worker, run_store_script

TABLES = ("ordoq_job", "ordoq_lease", "ordoq_schedule", "ordoq_controls")


def fetch_tables(project):
    return {table: project.query(f"SELECT * FROM {table} ORDER BY 1") for table in TABLES}


def find_row(rows, **columns):
    (row,) = (row for row in rows.values() if columns.items() <= row.items())
    return row


def restore_release(project, database=None):
    project.configure(**SETTINGS, **{"DATABASES": {"default": database}} if database else {})
    dump = FIXTURES / RELEASE / f"{get_vendor(database)}.sql"
    restore_database(project, database, dump.read_text())


@pytest.fixture
def upgraded_project(project):
    restore_release(project)
    project.manage("migrate")
    return project


def test_migration_keeps_every_row_and_every_job_runs(project, database_settings):
    restore_release(project, database_settings)
    released_tables = fetch_tables(project)
    project.manage("migrate")
    for table, rows in fetch_tables(project).items():
        assert rows
        for row, released_row in zip(rows, released_tables[table], strict=True):
            assert released_row.items() <= row.items()

    project.write("released")
    assert "Subject: Receipt" in project.manage("ordoq_worker", "--burst").stdout
    assert sorted(project.execution_log) == [
        "ran retried",
        "ran running",
        f"ran waiting {ORDOQ_VALUES}",
        "started running",
    ]
    rows = fetch_job_rows(project)
    assert find_row(rows, name="retried")["attempts"] == 2
    assert find_row(rows, name="running")["attempts"] == 2
    for name in ("delayed", "locked", "paused"):
        assert find_row(rows, name=name)["state"] == "waiting"


def test_held_and_failed_jobs_run_when_released(upgraded_project):
    project = upgraded_project
    failed_id = find_row(fetch_job_rows(project), name="failed")["id"]
    project.query("DELETE FROM ordoq_job WHERE name IN ('running', 'retried', 'waiting')")
    project.query("UPDATE ordoq_job SET due_at = 0, available_at = 0 WHERE name = 'delayed'")
    project.query("UPDATE ordoq_job SET retries = 1 WHERE name = 'failed'")
    run_store_script(project, f"ordoq.unlock('locked'); ordoq.retry({failed_id!r})")
    project.manage("ordoq_control", "resume", "reports")
    run_burst_worker(project)
    assert project.completed_labels == ["delayed", "failed", "locked", "paused"]


def test_results_and_errors_are_readable(upgraded_project):
    rows = fetch_job_rows(upgraded_project)
    succeeded_id = find_row(rows, task="tests.compatibility.shop.tasks.double")["id"]
    failed_id = find_row(rows, task="tests.compatibility.shop.tasks.time_out")["id"]
    run_store_script(
        upgraded_project,
        f"""
        from tests.compatibility.shop.tasks import double, time_out
        assert double.get_result({succeeded_id!r}).return_value == 42
        assert time_out.get_result({failed_id!r}).errors[0].exception_class is ordoq.JobTimedOut
        assert ordoq.lookup({failed_id!r}).error == "JobTimedOut"
        """,
    )


def test_schedule_keeps_its_cursor_and_fires(upgraded_project):
    project = upgraded_project
    (row,) = project.query("SELECT * FROM ordoq_schedule")
    store_status = project.get_status()["store"]
    assert store_status["paused_presets"] == ["reports"]
    assert store_status["schedules"][0]["next_run_at"] == int(row["cursor"]) + 1
    project.start("python", "manage.py", "ordoq_worker")
    wait_until(lambda: "occurrence" in project.completed_labels)


def test_new_rows_keep_released_columns_and_class_paths(upgraded_project):
    """The release lists these rows during a rolling deploy, and claims only those of version 1."""
    project = upgraded_project
    released_rows = fetch_job_rows(project)
    project.query("DELETE FROM ordoq_job")
    run_store_script(
        project, "from tests.compatibility.shop import scenarios; scenarios.store_waiting_jobs()"
    )
    rows = fetch_job_rows(project)
    get_columns = itemgetter("task", "preset", "state", "priority", "name_hash", "locked")
    for name in ("waiting", "delayed", "paused", "locked", "retried"):
        row, expected = find_row(rows, name=name), find_row(released_rows, name=name)
        assert get_columns(row) == get_columns(expected)
        payload, released_payload = json.loads(row["payload"]), json.loads(expected["payload"])
        assert (row["version"], payload["args"]) == (2, released_payload["args"])


def test_release_can_insert_after_the_migration(project, database_settings):
    """An old process names only its own columns, so each new one needs a database default."""
    restore_release(project, database_settings)
    released_tables = fetch_tables(project)
    project.manage("migrate")
    quote = "`" if get_vendor(database_settings) == "mysql" else '"'
    for table, rows in released_tables.items():
        columns = ", ".join(f"{quote}{name}{quote}" for name in rows[0])
        project.query(f"CREATE TABLE copy_{table} AS SELECT {columns} FROM {table}")
        project.query(f"DELETE FROM {table}")
        project.query(f"INSERT INTO {table} ({columns}) SELECT * FROM copy_{table}")
        assert len(project.query(f"SELECT * FROM {table}")) == len(rows)
