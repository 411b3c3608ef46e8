"""sentry-sdk 2 and 3, each with its default `init()`."""

import json

import pytest

from tests.support.task_backends import ORDOQ


@pytest.fixture(params=["sentry-sdk~=2.0", None], ids=["2", "3"])
def event_collector(request, project, packages):
    """Return a function that runs a scenario and returns the Sentry events that it sent."""
    if request.param:
        project.add_to_path(packages("--no-deps", request.param))
    project.configure(ORDOQ_WORKERS=1, TASKS={"default": ORDOQ})

    def collect_events(scenario):
        project.run_scenario(f"libraries_sentry.{scenario}")
        return [json.loads(line) for line in project.execution_log if line.startswith("{")]

    return collect_events


def test_failed_job_sends_one_event_with_isolated_scope(event_collector):
    first, second, request_event = event_collector("run_jobs_in_isolation_scope")
    task_path = "tests.scenarios.libraries_sentry.modify_scope"
    for event, user, name in ((first, "ada", "task.exhausted"), (second, "bob", "task.failed")):
        assert (event["transaction"], event["user"]["id"]) == (task_path, user)
        assert event["tags"] == {"request": "7", f"set-by-{user}": "yes", "ordoq.event": name}
        assert event["exception"]["values"][-1]["value"] == user
    assert "user" not in request_event
    assert request_event["tags"] == {"request": "7", "later": "yes"}


def test_timeout_event_contains_job_stack_trace(event_collector):
    events = event_collector("time_out_sync_and_async_jobs")
    stacks = [event["exception"]["values"][-1]["stacktrace"]["frames"] for event in events]
    stacks.sort(key=lambda stack: stack[0]["function"])  # Either job can time out first.
    assert [[frame["function"] for frame in stack] for stack in stacks] == [
        ["record", "wait_for_file"],
        ["sleep_one_minute", "sleep"],
    ]
    assert "time.sleep" in stacks[0][-1]["context_line"]


def test_failed_django_task_and_shutdown_send_one_event_each(event_collector):
    failed, *dropped = event_collector("fail_django_task_and_drop_job")
    assert failed["exception"]["values"][-1]["type"] == "ValueError"
    assert [event["tags"]["ordoq.event"] for event in dropped] == ["queue.gave_up", "task.dropped"]


def test_event_after_request_ends_has_user_from_enqueue_time(event_collector):
    (event,) = event_collector("fail_job_after_request_ends")
    assert (event["user"]["id"], event["request"]["url"]) == ("7", "http://testserver/")
