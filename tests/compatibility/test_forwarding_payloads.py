"""Jobs that earlier releases forwarded to another engine."""

import threading
from uuid import UUID

import pytest
from django.core import mail

import ordoq_django as ordoq
from ordoq_django.durable.worker import run_job
from tests.compatibility import RELEASE, load_fixture
from tests.compatibility.shop import scenarios
from tests.durable import test_hand_off as stored_module
from tests.project.models import Row
from tests.support import TEST_TIMEOUT
from tests.support.task_backends import ENGINE, ORDOQ, stored

VERSION_1 = load_fixture("forwarding_payload_1.json")
VERSION_2 = load_fixture("forwarding_payload_2.json")
RELEASED_PAYLOADS = load_fixture(f"{RELEASE}/forwarded_jobs.json")
STATE_PATH = "tests.durable.test_hand_off.state"


@pytest.fixture(autouse=True)
def configure_engine(settings):
    settings.TASKS = {"default": ORDOQ, "db": ENGINE}
    settings.ORDOQ_PRESETS = {"durable": {"backend": "db"}}
    yield
    stored_module.calls.clear()
    vars(stored_module.state).clear()


def test_version_1_runs(settings):
    settings.ORDOQ_EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
    assert run_job.module_path == "ordoq_django.durable.worker.run_job"
    for payload in VERSION_1:
        run_job.call(payload)
    assert stored_module.calls == [((1,), {"a": "é"}, 3, 12.5, "fr", "Asia/Tokyo")]
    (message,) = mail.outbox
    assert (message.subject, message.recipients()) == ("Hi", ["to@example.com", "b@example.com"])
    assert message.attachments[0][1] == b"\xff\x00"


def test_version_2_runs_and_is_still_written(settings, use_database):
    use_database(None)
    settings.ORDOQ_CONTEXT = [STATE_PATH]
    row = Row.objects.create(pk=5, label="blue")
    values = {"row": row, "more": [1, ("é", None), {"type": UUID(int=7)}]}
    run_job.call(VERSION_2)
    assert stored_module.calls == [values]
    vars(stored_module.state).update(values)
    stored_module.look_around.enqueue()
    assert ordoq.wait_idle(TEST_TIMEOUT)
    overrides = {"id": VERSION_2["id"], "language": "", "timezone": None}
    assert stored[0].args[0] | overrides == VERSION_2


def test_released_payloads_are_still_written():
    written = scenarios.forward_jobs()
    assert [payload["version"] for payload in written] == [1, 2]
    for payload, expected in zip(written, RELEASED_PAYLOADS, strict=True):
        assert payload | {"id": expected["id"]} == expected


@pytest.mark.parametrize("payload", RELEASED_PAYLOADS, ids=["version 1", "version 2"])
def test_released_payload_retries_a_timeout(payload):
    assert run_job.call(payload)["state"] == "handed_off"
    (retry,) = stored
    assert run_job.call(*retry.args) == {"id": payload["id"], "state": "succeeded"}


@pytest.mark.parametrize(
    "change",
    [
        {"task": "os.getpid"},
        {"task": "tests.support.raise_error"},
        {"task": "pip.__main__.x"},
        {"version": 3},
        {"more": 1},
    ],
)
def test_payload_with_unknown_task_version_or_key_is_rejected(change):
    with pytest.raises(ordoq.InvalidJob):
        run_job.call(VERSION_1[0] | change)


def test_unknown_or_unserializable_context_is_rejected(settings):
    with pytest.raises(ordoq.InvalidJob, match="ORDOQ_CONTEXT"):
        run_job.call(VERSION_2)
    settings.ORDOQ_CONTEXT = [STATE_PATH]
    stored_module.state.lock = threading.Lock()
    with pytest.raises(ordoq.InvalidJob, match="type lock"):
        stored_module.look_around.enqueue()
