"""An app for gunicorn's dirty workers that enqueues one job at startup."""

import django
from gunicorn.dirty import DirtyApp

lazy from tests.project import tasks


class App(DirtyApp):
    def init(self):
        django.setup()
        tasks.record.enqueue("dirty", after="go")
