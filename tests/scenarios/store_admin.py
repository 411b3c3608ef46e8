"""A URLconf that serves the admin, and a scenario that uses it."""

from django.contrib import admin
from django.contrib.auth.models import User
from django.urls import path
lazy from django.test import Client

urlpatterns = [path("", admin.site.urls)]


def retry_and_discard_jobs(retried_id, discarded_id):
    client = Client()
    client.force_login(User.objects.create_superuser("ada"))
    html = client.get("/ordoq/queue/?refresh").text
    assert html.count('value="retry"') == html.count("ValueError: &lt;b&gt;") == 2
    client.post("/ordoq/queue/", {"action": "retry", "target": retried_id})
    client.post("/ordoq/queue/", {"action": "discard", "target": discarded_id, "sure": "yes"})
