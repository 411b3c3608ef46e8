from django.apps import AppConfig

# Lazy: Django imports this module before the app registry is ready.
lazy from . import checks
lazy from .lifecycle import current, startup


class OrdoqConfig(AppConfig):
    name = "ordoq_django"
    verbose_name = "Ordoq"

    def ready(self) -> None:
        checks.check_forwarding_targets(current.get_config())
        startup.initialize_process()
