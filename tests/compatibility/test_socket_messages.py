"""During a deploy, processes of two releases on one host exchange these messages."""

import os
import time

from tests.compatibility import RELEASE, load_fixture
from tests.compatibility.sockets import configure_project, exchange_messages, replay_messages

RELEASED = load_fixture(f"{RELEASE}/socket_messages.json")
EXCHANGES = RELEASED["exchanges"]
# The release compares the values of these keys, and only displays or adds up the others.
COMPARED_KEYS = {"refused", "changed", "state", "status", "responsive", "return_value", "progress"}


def assert_compatible(actual, expected, path):
    """Fail unless `actual` has each key of `expected`, with a value of the same type."""
    assert type(actual) is type(expected), path
    if len(path) > 1 and path[-1] in COMPARED_KEYS:
        assert actual == expected, path
    elif isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_compatible(actual[key], value, (*path, key))
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_compatible(actual_item, expected_item, path)


def test_requests_of_the_release_get_compatible_replies(project):
    current = exchange_messages(project)
    assert current["project_key"] == RELEASED["project_key"]
    for actual, expected in zip(current["exchanges"], EXCHANGES, strict=True):
        assert_compatible(actual["reply"], expected["reply"], (expected["operation"],))


def test_replies_of_the_release_are_understood(project):
    configure_project(project)
    targets = {item["operation"]: item["target"] for item in EXCHANGES}
    directory = project.directory / f"ordoq-{os.geteuid()}-{RELEASED['project_key']}"
    with replay_messages(directory / EXCHANGES[0]["reply"]["origin"], EXCHANGES) as requests:
        project.run_script(f"""
            from tests.compatibility.released_peer import query_released_process
            query_released_process({targets["lookup"]!r}, {targets["result"]!r})
        """)
    assert {request["operation"] for request in requests} == targets.keys() - {"look"}
    assert all(abs(request["expires"] - time.time()) < 120 for request in requests)
