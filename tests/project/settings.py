"""Reads its settings from the JSON file that `SubprocessProject` writes."""

import json
import os
from pathlib import Path

PROJECT_DIRECTORY = Path(os.environ["PROJECT_DIRECTORY"])

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["*"]
INSTALLED_APPS = ["ordoq_django", "tests.project"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
ROOT_URLCONF = "tests.project.urls"
TIME_ZONE = "UTC"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": PROJECT_DIRECTORY / "db.sqlite3",
        "OPTIONS": {"timeout": 30},
    }
}
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {
        "file": {"class": "logging.FileHandler", "filename": PROJECT_DIRECTORY / "log"},
        "stderr": {"class": "logging.StreamHandler"},
    },
    "loggers": {
        "ordoq": {"handlers": ["file"], "level": "INFO"},
        "django.request": {"handlers": ["stderr"]},
    },
}
ORDOQ_RUNTIME_DIR = os.environ.get("HOST_DIR", PROJECT_DIRECTORY)
ORDOQ_STORE = False

globals().update(json.loads((PROJECT_DIRECTORY / "settings.json").read_text()))

if "mysql" in DATABASES["default"]["ENGINE"]:
    import pymysql  # mysqlclient would need a compiler.

    pymysql.install_as_MySQLdb()
