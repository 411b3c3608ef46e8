"""For the tests that run in pytest's own process. `conftest.py` fills in the databases."""

_SQLITE = {"ENGINE": "django.db.backends.sqlite3", "OPTIONS": {"timeout": 30}}

SECRET_KEY = "tests"
INSTALLED_APPS = ["ordoq_django", "django.contrib.contenttypes", "tests.catalog", "tests.project"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
ROOT_URLCONF = "tests.project.urls"
TIME_ZONE = "UTC"
DATABASES = {"default": {**_SQLITE, "NAME": "unset"}, "other": {**_SQLITE, "NAME": "unset"}}

ORDOQ_EAGER = False
ORDOQ_STORE = False
