"""Stored jobs refer to Ordoq's classes by the paths of the released commit."""

import dataclasses
import enum
import json

import pytest
from django.tasks import task

import ordoq_django as ordoq
from ordoq_django.django_tasks.rows import build_task_record
from ordoq_django.models import StoredJob
from ordoq_django.serialization import codec
from ordoq_django.serialization.class_paths import STORED_CLASSES, get_stored_path

TIMEOUT_PATH = "ordoq_django.core.errors.JobTimedOut"


@task
def do_nothing():
    pass


@pytest.fixture
def moved_classes(monkeypatch):
    """Make every class in the table report the module that exports it, as after a move."""
    for cls in STORED_CLASSES.values():
        monkeypatch.setattr(cls, "__module__", "ordoq_django")


def test_every_exported_exception_enum_and_dataclass_has_a_stored_path():
    exports = [getattr(ordoq, name) for name in ordoq.__all__]
    storable_classes = {
        cls
        for cls in exports
        if isinstance(cls, type)
        and (issubclass(cls, BaseException | enum.Enum) or dataclasses.is_dataclass(cls))
    }
    assert {ordoq.Fail, ordoq.Priority, ordoq.Stats} <= storable_classes
    assert not storable_classes - set(STORED_CLASSES.values())


def test_moved_exception_keeps_its_path_in_retry_on(moved_classes):
    matcher = ordoq.ordoq_task(print, retry_on=ordoq.JobTimedOut).options["retry_on"]
    assert matcher.names == {TIMEOUT_PATH} == {get_stored_path(ordoq.JobTimedOut)}
    assert matcher(ordoq.JobTimedOut())


def test_moved_enum_keeps_its_path_in_arguments(moved_classes, monkeypatch):
    monkeypatch.delattr("ordoq_django.core.policy.Priority")
    encoded = {"type": "enum", "value": ["ordoq_django.core.policy:Priority", 1]}
    assert codec.dump(ordoq.Priority.HIGH) == encoded
    assert codec.load(encoded) is ordoq.Priority.HIGH


def test_moved_exception_in_stored_error_is_importable(moved_classes, monkeypatch):
    monkeypatch.delattr("ordoq_django.core.errors.JobTimedOut")
    errors = json.dumps([{"type": TIMEOUT_PATH, "error": "Timed out", "traceback": ""}])
    row = StoredJob(state="failed", saved_at=0.0, attempts=1, errors=errors)
    (error,) = build_task_record(do_nothing, row).errors
    assert error.exception_class is ordoq.JobTimedOut
