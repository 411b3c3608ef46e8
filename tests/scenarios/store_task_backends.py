"""Django task backends that cannot enqueue until the file "repaired" exists."""

from django.conf import settings
from django.utils.module_loading import import_string

from tests.project import tasks
from tests.support.task_backends import ENGINE

BaseBackend = import_string(ENGINE["BACKEND"])


class FailingBackend(BaseBackend):
    def enqueue(self, *args):
        if not (settings.PROJECT_DIRECTORY / "repaired").exists():
            raise ConnectionError("The broker is unavailable.")
        tasks.append_log_line("ran send")
        return super().enqueue(*args)


class BlockingBackend(BaseBackend):
    def enqueue(self, *args):
        tasks.wait_for_file("repaired")
        return super().enqueue(*args)
