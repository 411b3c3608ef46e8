"""Tests `JobService` and `JobInfo`, through the API and the commands where possible."""

import io
import json

import pytest
from django.core.management import CommandError, call_command

import ordoq_django as ordoq
from ordoq_django import ordoq_task
from ordoq_django.core.errors import SourceUnavailable
from ordoq_django.lifecycle import current
from ordoq_django.models import Controls, StoredJob
from ordoq_django.monitoring.job_info import JobInfo
from ordoq_django.monitoring.protocol import Action
from tests.support import TEST_TIMEOUT, call_function, do_nothing

FOREIGN_JOB_ID = "1-abcdef-1-0123456789abcdef"


@ordoq_task
def accept_value(value=None):
    return value


@pytest.fixture
def unavailable_store(enable_store):
    with enable_store().schema_editor() as editor:
        editor.delete_model(StoredJob)
        editor.delete_model(Controls)


def run_command(*arguments):
    call_command(*arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


def test_service_distinguishes_outage_from_absent_job(unavailable_store):
    with pytest.raises(SourceUnavailable) as raised:
        current.get_runtime().job_service.look_up_job(FOREIGN_JOB_ID)
    assert not isinstance(raised.value, ordoq.JobNotFound)


@pytest.mark.parametrize(
    "function", [ordoq.lookup, ordoq.cancel, ordoq.lock, ordoq.unlock, ordoq.retry, ordoq.discard]
)
def test_api_reports_outage_as_job_not_found(unavailable_store, function):
    with pytest.raises(ordoq.JobNotFound, match="The store is unavailable"):
        function(FOREIGN_JOB_ID)


def test_api_controls_local_job_during_outage(unavailable_store):
    job = call_function.using(name="local", delay=3600).enqueue(do_nothing)
    ordoq.lock("local")
    assert job.state == "locked"
    assert ordoq.cancel("local")
    assert ordoq.cancel(job.id) is False


def test_command_during_outage_pauses_process_and_names_failed_source(unavailable_store):
    call_function.enqueue(do_nothing).result(TEST_TIMEOUT)
    with pytest.raises(CommandError, match=r"^pause failed in the store\.$"):
        run_command("ordoq_control", "pause")
    assert ordoq.stats().paused


def test_api_pause_and_gate_are_not_persisted(enable_store):
    enable_store()
    ordoq.pause()
    ordoq.close_gate("maintenance")
    assert (ordoq.stats().paused, ordoq.stats().gate) == (True, "maintenance")
    assert not Controls.objects.exists()


def test_result_is_overridden_while_another_control_blocks_dispatch():
    def is_overridden(action, target=None):
        (result,) = current.get_runtime().job_service.broadcast_action(action, target)
        return result.is_overridden

    call_function.enqueue(do_nothing).result(TEST_TIMEOUT)
    ordoq.pause()
    assert is_overridden(Action.RESUME, "default")
    assert not is_overridden(Action.RESUME)
    assert not is_overridden(Action.CLOSE_GATE, "the gate stays closed")
    current.get_runtime().queue.set_gate("health", "the disk is full")
    assert is_overridden(Action.OPEN_GATE)


def test_local_and_stored_jobs_have_same_json_keys_and_state(enable_store):
    enable_store()
    ordoq.pause()
    call_function.enqueue(do_nothing)
    accept_value.using(store="always").enqueue()
    local, stored = json.loads(run_command("ordoq_status", "--json", "--jobs", "waiting"))["jobs"]
    assert (local["saved_at"] is None, stored["saved_at"] is None) == (True, False)
    assert local.keys() == stored.keys()
    assert local["state"] == stored["state"] == "waiting"
    job = JobInfo.from_dict(stored | {"key_of_later_release": 1})
    assert (job.state, job.to_dict()) == (ordoq.JobState.QUEUED, stored)
