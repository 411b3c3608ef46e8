"""The application that wrote the release fixtures. They name its tasks, so those cannot move."""

SETTINGS = {
    "INSTALLED_APPS": ["ordoq_django", "tests.project", "tests.compatibility.shop"],
    "ORDOQ_STORE": "default",
    "ORDOQ_KEEP_FAILED": "10000w",  # The fixtures' failed jobs must never be pruned.
    "ORDOQ_PRESETS": {"reports": {}},
    "TASKS": {"default": {"BACKEND": "ordoq_django.backend.OrdoqBackend"}},
    "MAILERS": {
        "default": {
            "BACKEND": "ordoq_django.contrib.mail.EmailBackend",
            "OPTIONS": {"backend": "django.core.mail.backends.console.EmailBackend"},
        }
    },
}
