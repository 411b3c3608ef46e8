"""Entries for the `TASKS` setting, and a fake external task backend."""

import json

from django.tasks.backends.dummy import DummyBackend

ORDOQ = {"BACKEND": "ordoq_django.backend.OrdoqBackend"}
DUMMY = {"BACKEND": "django.tasks.backends.dummy.DummyBackend"}
IMMEDIATE = {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"}
ENGINE = {"BACKEND": f"{__name__}.FakeExternalBackend"}

stored = []
on_enqueue = [None]


class FakeExternalBackend(DummyBackend):
    """Appends each result to the global `stored`, after a JSON round trip of its `args`."""

    supports_get_result = True

    def enqueue(self, task, args, kwargs):
        if on_enqueue[0]:
            on_enqueue[0]()
        result = super().enqueue(task, json.loads(json.dumps(args)), kwargs)
        stored.append(result)
        return result

    def get_result(self, result_id):
        return next(result for result in stored if result.id == result_id)
