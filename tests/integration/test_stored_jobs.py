"""A stored job runs with the code of the release that claims it, or waits for one that can."""

import contextvars
import io
import json
import sys
import types

import pytest
import structlog
from django.core.management import call_command
from django.db import connection, transaction
from django.tasks import task

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.checks import check, check_stored_jobs
from ordoq_django.execution import definition
from ordoq_django.models import StoredJob
from ordoq_django.task import registry
from tests.catalog import values
from tests.support.store import replace_process, run_stored_jobs
from tests.support.task_backends import ORDOQ

MODULE = "tests.deployed_tasks"
request_id = contextvars.ContextVar("request_id", default=None)
access_token = contextvars.ContextVar("bearer", default=None)
signing = contextvars.ContextVar("API-Key", default=None)
calls = []


@pytest.fixture(autouse=True)
def use_store(request, enable_store):
    """Enable the store on SQLite, or on each database if the test has `database_settings`."""
    has_settings = "database_settings" in request.fixturenames
    enable_store(request.getfixturevalue("database_settings") if has_settings else None)
    calls.clear()


@pytest.fixture
def deploy(monkeypatch):
    """Return a function that replaces the process, and the tasks in `MODULE` with one task."""

    def deploy_task(func=None, name="work", decorator=ordoq_task, **options):
        replace_process()
        monkeypatch.setitem(sys.modules, MODULE, module := types.ModuleType(MODULE))

        def record_options(*args):
            job = ordoq.current_job()
            calls.append((job.timeout, job.retries_left, job.priority, *args))

        func = func or record_options
        func.__module__, func.__qualname__, func.__name__ = MODULE, name, name
        setattr(module, name, decorator(func, **options))
        return getattr(module, name)

    yield deploy_task
    definition.tasks_by_alias.clear()
    for path in [path for path in registry if path.startswith(MODULE)]:
        del registry[path]


def store_job(task, *args, **kwargs):
    ordoq.pause()
    job = task.enqueue(*args, **kwargs)
    job_id = job.id
    replace_process()
    return job_id


def edit_payload(job_id, **changes):
    rows = StoredJob.objects.filter(pk=job_id)
    rows.update(payload=json.dumps(json.loads(rows.get().payload) | changes))


def run_status_command():
    output = io.StringIO()
    call_command("ordoq_status", stdout=output)
    return " ".join(output.getvalue().split())


def test_options_come_from_running_code_except_those_from_using(deploy):
    work = deploy(timeout=1, retry=1, priority="low")
    store_job(work)
    store_job(work.using(timeout=7).using(priority=50))
    deploy(timeout=60, retry=5, priority="high")
    run_stored_jobs()
    assert sorted(calls) == [(7, 5, 50), (60, 5, 1)]
    assert set(StoredJob.objects.values_list("retries", flat=True)) == {5}


def test_django_task_gets_current_preset_options(deploy, settings):
    settings.TASKS, settings.ORDOQ_PRESETS = {"default": ORDOQ}, {"slow": {"timeout": 100}}
    store_job(deploy(decorator=task))
    deploy(decorator=task, queue_name="slow")
    run_stored_jobs()
    assert calls == [(100, 0, 3)]


def test_scheduled_retry_runs_although_release_has_removed_retries(deploy):
    job_id = store_job(deploy(retry=3))
    StoredJob.objects.filter(pk=job_id).update(attempts=2, priority=2)
    deploy(store="never")
    run_stored_jobs()
    assert (calls, StoredJob.objects.get().state) == ([(30, 0, 2)], "succeeded")


def test_job_follows_its_task_to_and_from_dedicated_preset(deploy, settings):
    store_job(deploy())
    settings.ORDOQ_PRESETS = {"video": {"dedicated": True}}
    deploy(preset="video")
    run_stored_jobs(presets=None)
    row = StoredJob.objects.get()
    assert (calls, row.preset, row.dedicated, row.owner) == ([], "video", True, "")
    settings.ORDOQ_PRESETS = {}
    deploy()
    run_stored_jobs(presets=None, until=lambda: calls)
    assert (len(calls), StoredJob.objects.get().preset) == (1, "default")


def test_alias_keeps_jobs_of_renamed_task_in_both_directions(deploy):
    store_job(deploy(name="old_name"), "forward")
    renamed = deploy(name="new_name", aliases=[f"{MODULE}.old_name"])
    run_stored_jobs()
    replace_process()
    store_job(renamed, "rollback")
    definition.tasks_by_alias.clear()
    deploy(name="old_name")
    run_stored_jobs()
    assert [call[-1] for call in calls] == ["forward", "rollback"]


def test_alias_of_another_task_fails_check(deploy):
    deploy(aliases="tests.support.call_function")
    (error,) = [message for message in check() if message.id == "ordoq.E005"]
    assert "'tests.support.call_function' also refers to" in error.msg


@pytest.mark.parametrize("aliases", ["name", [len], 7])
def test_invalid_aliases_are_rejected(aliases):
    with pytest.raises(ordoq.InvalidJob, match="earlier dotted paths"):
        ordoq_task(aliases=aliases)


def tag_value(tag, *value):
    return {"type": tag, "value": list(value)}


UNLOADABLE_CHANGES = [
    ({"args": [tag_value("enum", f"{MODULE}:Tier", 1)]}, f"{MODULE}:Tier does not exist"),
    ({"args": [tag_value("enum", f"{values.__name__}:Channel", "sms")]}, "lacks the stored member"),
    ({"args": [tag_value("dataclass", f"{values.__name__}:Invoice", {})]}, "the field 'content'"),
    ({"args": [tag_value("row", "catalog.coupon", "1")]}, "catalog.coupon does not exist"),
    ({"args": [tag_value("row", "catalog.tag", "1", "archive")]}, "DATABASES lacks 'archive'"),
    ({"args": [tag_value("enum", "antigravity:X", 1)]}, "has not imported"),
    ({"args": [tag_value("enum", "broken_module:X", 1)]}, "No module named 'missing_library'"),
    ({"kwargs": {"channel": 1}}, "unexpected keyword argument 'channel'"),
    ({"context": {"variables": {f"{MODULE}:region": 1}}}, f"{MODULE}:region does not exist"),
    ({"context": {"states": {"shop.carrier": {}}}}, "lacks the carrier shop.carrier"),
]


@pytest.mark.parametrize(("changes", "cause"), UNLOADABLE_CHANGES)
def test_unloadable_job_waits_with_cause_and_runs_once_it_can_be_loaded(
    deploy, log, tmp_path, monkeypatch, changes, cause
):
    (tmp_path / "broken_module.py").write_text("import missing_library")
    monkeypatch.syspath_prepend(tmp_path)
    work = deploy()
    job_id, _ = store_job(work, "blocked"), store_job(work, "other")
    payload = StoredJob.objects.get(pk=job_id).payload
    edit_payload(job_id, **changes)
    (warning,) = check_stored_jobs(["default"])
    assert (warning.id, cause in warning.msg, job_id in warning.msg) == ("ordoq.W010", True, True)

    run_stored_jobs()
    row = StoredJob.objects.get(pk=job_id)
    assert (row.state, row.attempts, row.owner, len(calls)) == ("waiting", 0, "", 1)
    assert cause in log.get_single_record("store.cannot_load").reason
    assert cause in run_status_command()

    replace_process()
    StoredJob.objects.filter(pk=job_id).update(payload=payload)
    run_stored_jobs()
    assert (calls[-1][-1], StoredJob.objects.get(pk=job_id).load_error) == ("blocked", None)


def test_signature_is_checked_through_atomic_decorator(deploy):
    store_job(deploy(), "old argument")
    deploy(transaction.atomic(lambda: None))
    assert "too many positional arguments" in check_stored_jobs(["default"])[0].msg


def test_import_error_of_task_module_is_shown(deploy, log, tmp_path, monkeypatch):
    store_job(deploy())
    (tmp_path / "failing_tasks.py").write_text("from json import removed_name")
    monkeypatch.syspath_prepend(tmp_path)
    StoredJob.objects.update(task="failing_tasks.work")
    run_stored_jobs()
    assert "ImportError: cannot import name 'removed_name'" in run_status_command()
    assert log.filter_records("store.unknown_task") == []


def test_backlog_of_unloadable_jobs_is_claimed_once_and_blocks_no_other_job(deploy, log):
    work = deploy()
    ordoq.pause()
    for _ in range(300):
        work.enqueue()
    replace_process()
    StoredJob.objects.update(task=f"{MODULE}.removed", priority=0)
    store_job(work, "last")
    run_stored_jobs()
    assert StoredJob.objects.filter(state="waiting", load_error__isnull=False).count() == 300
    assert (len(calls), len(log.filter_records("store.unknown_task"))) == (1, 1)


MALFORMED_CHANGES = [
    {"options": {"timeout": "soon"}},
    {"options": {"timeout": -1}},
    {"options": {"callback": "os.system"}},
    {"options": {"retry_on": [7]}},
    {"args": None},
    {"args": [{"type": "pickle", "value": "secret argument"}]},
    {"args": [{"type": "uuid", "value": "secret argument"}]},
    {"args": [{"type": "instance", "value": 0}]},
    {"instances": [{"model": "catalog.tag", "attributes": {"__class__": 1}}]},
    {"context": {"language": "../../etc"}},
    {"recipe": {"func": "os.system"}},
    {"name": 7},
]
MALFORMED_COLUMNS = [
    {"version": 1, "payload": '{"recipe":{},"timeout":null,"backoff":0,"args":[],"kwargs":{}}'},
    {"version": 1, "payload": '{"recipe":{},"timeout":"9","backoff":0,"args":[],"kwargs":{}}'},
    {"version": 1, "payload": '{"recipe":{},"timeout":NaN,"backoff":0,"args":[],"kwargs":{}}'},
    {"version": 0},
    {"payload": "[" * 200_000},
    {"payload": ""},
    {"priority": -5},
    {"attempts": -1},
    {"due_at": float("inf")},
    {"replaces_at": 1.0},
    {"errors": "{", "payload": "null"},
]


def test_malformed_rows_fail_alone_with_reason(deploy, database_settings):
    work = deploy()
    # MariaDB has no infinity.
    columns = [item for item in MALFORMED_COLUMNS if not (database_settings and "due_at" in item)]
    ordoq.pause()
    ids = [work.enqueue().id for _ in range(len(MALFORMED_CHANGES) + len(columns) + 1)]
    replace_process()
    for changes in MALFORMED_CHANGES:
        edit_payload(ids.pop(), **changes)
    for changes in columns:
        StoredJob.objects.filter(pk=ids.pop()).update(**changes)
    run_stored_jobs()
    assert list(StoredJob.objects.exclude(state="failed").values_list("pk", flat=True)) == ids
    for row in StoredJob.objects.filter(state="failed"):
        assert row.load_errors()[-1]["error"].startswith("The stored job cannot be read: ")
        assert "secret argument" not in row.errors
    assert len(calls) == 1 and "cannot be read" in run_status_command()


@pytest.mark.parametrize("column", ["priority", "attempts", "retries", "due_at", "saved_at"])
def test_text_in_numeric_sqlite_column_fails_alone(deploy, column):
    work = deploy()
    job_id, _ = store_job(work), store_job(work)
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE ordoq_job SET {column} = 'x' WHERE id = %s", [job_id])
    run_stored_jobs()
    assert len(calls) == 1 and f"the column '{column}' is out of range" in run_status_command()


def test_check_of_stored_jobs_needs_database_option_and_tolerates_missing_tables(deploy):
    store_job(deploy())
    deploy(name="renamed")
    assert check_stored_jobs(None) == check_stored_jobs(["other"]) == []
    assert "no such task" in check_stored_jobs(["default"])[0].msg
    replace_process()
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE ordoq_job DROP COLUMN load_error")  # As before `migrate`.
        assert len(check_stored_jobs(["default"])) == 1
        cursor.execute("DROP TABLE ordoq_job")
    assert check_stored_jobs(["default"]) == []


def read_variables():
    calls.append((request_id.get(), access_token.get(), signing.get()))
    calls.append(structlog.contextvars.get_contextvars())


def store_job_with_variables(work):
    request_id.set("request")
    access_token.set("credential 1")
    signing.set("credential 2")
    cycle = []
    cycle.append(cycle)
    structlog.contextvars.bind_contextvars(user=7, csrf_token="credential 3", cycle=cycle)
    return store_job(work)


@pytest.mark.parametrize("is_listed", [False, True])
def test_credentials_are_stored_only_if_listed(deploy, settings, is_listed):
    settings.ORDOQ_CONTEXT = [f"{__name__}.access_token"] if is_listed else []
    work = deploy(lambda: read_variables())
    contextvars.Context().run(store_job_with_variables, work)
    assert StoredJob.objects.get().payload.count("credential") == is_listed
    run_stored_jobs()
    assert calls == [("request", "credential 1" if is_listed else None, None), {"user": 7}]


def test_variable_is_stored_under_defining_module(deploy, tmp_path, monkeypatch):
    # The import is circular, so the importer finishes loading first.
    (tmp_path / "defining.py").write_text(
        "import contextvars\nregion = contextvars.ContextVar('region')\nimport importing"
    )
    (tmp_path / "importing.py").write_text("import contextvars\nfrom defining import region")
    monkeypatch.syspath_prepend(tmp_path)
    work, context = deploy(), contextvars.Context()
    context.run(__import__("defining").region.set, "eu")
    monkeypatch.setitem(sys.modules, "late_importer", sys.modules["importing"])
    context.run(store_job, work)
    stored = json.loads(StoredJob.objects.get().payload)["context"]["variables"]
    assert stored == {"defining:region": "eu"}


def test_version_1_variable_is_found_after_its_importer_has_changed(deploy):
    job_id = store_job(deploy(lambda: read_variables()))
    payload = {"recipe": {}, "timeout": 9, "backoff": 0, "args": [], "kwargs": {}}
    payload["context"] = {"variables": {"tests.project.urls:signing": "value"}}
    StoredJob.objects.filter(pk=job_id).update(version=1, payload=json.dumps(payload))
    run_stored_jobs()
    assert calls[0] == (None, None, "value")
