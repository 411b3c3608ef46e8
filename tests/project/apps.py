from django.apps import AppConfig
from django.conf import settings


class ProjectConfig(AppConfig):
    name = "tests.project"

    def ready(self):
        exec(getattr(settings, "ON_READY", ""), {})
