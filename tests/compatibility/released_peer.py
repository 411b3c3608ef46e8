"""Runs in a project whose only other process replays the messages of the release."""

import io
import json

import pytest
from django.core.management import CommandError, call_command

import ordoq_django as ordoq
from tests.compatibility.shop import tasks


def run_command(*arguments):
    call_command(*arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


def query_released_process(job_id, result_id):
    totals = json.loads(run_command("ordoq_status", "--json"))["totals"]
    assert (totals["in_flight"], totals["completed"], totals["failed"]) == (1, 1, 1)
    assert "record_when_released" in run_command("ordoq_status")
    assert "delayed" in run_command("ordoq_status", "--jobs", "delayed")
    assert ordoq.lookup(job_id) == ordoq.JobSnapshot(job_id, "running", 1, (3, 10), None)
    assert tasks.double.get_result(result_id).return_value == 42
    for arguments, expected in [
        (("pause", "reports"), "paused reports"),
        (("resume", "reports"), "resumed reports"),
        (("close-gate", "maintenance"), "closed the gate"),
        (("open-gate",), "opened the gate"),
        (("lock", "delayed"), "locked the job"),
        (("unlock", "delayed"), "unlocked the job"),
    ]:
        assert expected in run_command("ordoq_control", *arguments)
    for arguments in (("lock", "running"), ("cancel", "unknown")):
        with pytest.raises(CommandError):
            run_command("ordoq_control", *arguments)
    assert ordoq.cancel(job_id)
