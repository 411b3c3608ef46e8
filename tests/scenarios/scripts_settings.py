"""A settings module that imports `ordoq_django` before logging is configured."""

from ordoq_django import Priority
from tests.project.settings import *  # noqa: F403

ORDOQ_PRESETS = {"default": {"priority": Priority.HIGH}}
LOGGING = {"version": 1}
