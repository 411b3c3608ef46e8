from django.apps import AppConfig


class OrdoqAdminConfig(AppConfig):
    name = "ordoq_django.contrib.admin"
    label = "ordoq"
    verbose_name = "Ordoq"
