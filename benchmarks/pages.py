"""The response time of each admin page, with a large table on PostgreSQL."""

import time

from django.db import connection

from . import contenders
from .real import set_up_on_postgres

urlpatterns = []

_APPS = ("admin", "auth", "messages", "sessions")
_ADMIN = {
    "ROOT_URLCONF": __name__,
    "ALLOWED_HOSTS": ["*"],
    "STATIC_URL": "/static/",
    "TEMPLATES": [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}],
    "MIDDLEWARE": [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ],
}
_PAGES = {
    "the first page": "",
    "waiting jobs": "jobs/",
    "delayed jobs": "jobs/?state=delayed",
    "their 100th page": "jobs/?state=delayed&p=100",
    "failed jobs of a task": "jobs/?state=failed&task=shop.tasks.task3",
    "a filter that finds none": "jobs/?state=succeeded&preset=none",
    "a search": "jobs/?q=name",
}


def measure_pages(contender, scale):
    from tests.support.store import build_fill_sql

    apps = ("ordoq_django", "ordoq_django.contrib.admin", *(f"django.contrib.{a}" for a in _APPS))
    set_up_on_postgres(lambda _: contenders.set_up_django(*apps, **_ADMIN))
    from django.contrib import admin
    from django.contrib.auth.models import User
    from django.test import Client
    from django.urls import path

    urlpatterns.append(path("", admin.site.urls))
    size = {"1,000,000 rows": 1_000_000, "1,000 rows": 1000}[contender]
    connection.cursor().execute(build_fill_sql(int(size * scale)))
    figures, client = {}, Client()
    client.force_login(User.objects.create_superuser("root"))
    for name, address in _PAGES.items():
        for _ in range(2):  # The first request loads the templates.
            started = time.perf_counter()
            assert client.get(f"/ordoq/queue/{address}", follow=True).status_code == 200
        figures[f"ms for {name}"] = (time.perf_counter() - started) * 1e3
    return figures
