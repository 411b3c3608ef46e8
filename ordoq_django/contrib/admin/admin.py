"""The admin's queue page. Registering it on a site also adds the job views to that site."""

import time
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import models
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.views.decorators.http import require_POST

from ..._internals.django import create_empty_app_registry
from ...lifecycle import current
from ...models import StoredJob
from ...monitoring import display
from ...monitoring.diagnostics import collect_diagnostics
from ...monitoring.job_info import JobFilter
from ...monitoring.protocol import Action
from .actions import handle_button
from .jobs import JobAdmin
from .pages import Page


class Queue(models.Model):
    """A placeholder model that adds the queue page to the admin index."""

    class Meta:
        # A separate registry means no table, migration or content type.
        apps = create_empty_app_registry()
        app_label = "ordoq"
        verbose_name_plural = "queue"


@admin.register(Queue)
class QueueAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """The queue page. Its permissions also apply to the job views."""

    def has_view_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return _has_job_permission(request, "view") or _has_job_permission(request, "change")

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return _has_job_permission(request, "change")

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return _has_job_permission(request, "delete")

    def has_module_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def get_urls(self) -> list[URLPattern]:
        wrap_view = self.admin_site.admin_view  # Adds CSRF protection and disables caching.
        jobs = JobAdmin(StoredJob, self.admin_site)
        jobs.queue_admin = self
        return [
            path("", wrap_view(self.changelist_view), name="ordoq_queue_changelist"),
            path("act/", wrap_view(require_POST(self._handle_action)), name="ordoq_act"),
            path(
                "jobs/", wrap_view(jobs.changelist_view), name="ordoq_django_storedjob_changelist"
            ),
            path("jobs/<job_id>/", wrap_view(jobs.job_view), name="ordoq_django_storedjob_change"),
        ]

    def _handle_action(self, request: HttpRequest) -> HttpResponse:
        return handle_button(Page(self, request))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        if request.method == "POST":
            return self._handle_action(request)
        page = Page(self, request)
        status = current.get_runtime().job_service.get_status()
        diagnostics = collect_diagnostics(status)
        actions = []
        if not (status.processes and all(process["paused"] for process in status.processes)):
            actions.append(Action.PAUSE)
        if not any(diagnostic.action is Action.OPEN_GATE for diagnostic in diagnostics):
            actions.append(Action.CLOSE_GATE)
        context = {
            "diagnostics": [page.build_diagnostic(diagnostic) for diagnostic in diagnostics],
            "updated": display.format_timestamp(time.time()).partition(" ")[2],
            "counts": [
                (state, f"{jobs:,}", page.get_list_url(JobFilter(state)))
                for state, jobs in status.store.counts.items()
            ],
            "buttons": [page.build_button(action) for action in actions],
            "tables": [page.build_table(table) for table in display.build_tables(status)],
            "sample": {
                "waiting": status.totals["queued"],
                "ended": {
                    process["origin"]: process["completed"] + process["failed"]
                    for process in status.processes
                },
            },
        }
        template = "status.html" if "refresh" in request.GET else "queue.html"
        return page.render_template(template, "Queue", context)


def _has_job_permission(request: HttpRequest, permission: str) -> bool:
    return bool(request.user.has_perm(f"ordoq_django.{permission}_storedjob"))  # type: ignore[union-attr]
