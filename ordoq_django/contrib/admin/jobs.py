"""The job list, which is built on the admin's changelist, and the job detail page."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.html import format_html

from ...core.errors import JobNotFound, SourceUnavailable
from ...core.records import JobState
from ...core.text import escape_unprintable
from ...lifecycle import current
from ...models import StoredJob
from ...monitoring import display
from ...monitoring.job_info import FILTER_STATES, JobFilter, JobInfo
from ...monitoring.protocol import Action
from ...task import registry
from .actions import handle_bulk_action
from .pages import Page, add_line_breaks

_MAX_COUNTED = 10_000


def parse_job_filter(request: HttpRequest) -> JobFilter:
    search = request.GET.get("q", "").strip()
    state = request.GET.get("state") or ("" if search else "waiting")
    return JobFilter(state, request.GET.get("task", ""), request.GET.get("preset", ""), search)


class _Filter(admin.SimpleListFilter):
    """Only renders the choices. `parse_job_filter()` does the filtering for the whole list."""

    def has_output(self) -> bool:
        return True

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset


class _StateFilter(_Filter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        self._selected = parse_job_filter(request).state
        return [(state, state.replace("_", " ").capitalize()) for state in FILTER_STATES]

    def value(self) -> str:
        return self._selected

    def choices(self, changelist: Any) -> Iterator[Any]:
        # Omit "All": no database index orders the jobs of all states usefully.
        _all, *states = super().choices(changelist)
        return iter(states)


class _ColumnFilter(_Filter):
    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        column = str(self.parameter_name)
        # Offer the names in this release and in the first 1,000 jobs. A query for all distinct
        # names would read every row.
        jobs = model_admin.select_jobs(JobFilter(parse_job_filter(request).state or "failed"))
        known_names = registry if column == "task" else ("default", *current.get_config().presets)
        names = {
            *known_names,
            *jobs.values_list(column, flat=True)[:1000],
            request.GET.get(column, ""),
        }
        return [(name, escape_unprintable(name)) for name in sorted(names - {""})[:300]]


class _TaskFilter(_ColumnFilter):
    title = parameter_name = "task"


class _PresetFilter(_ColumnFilter):
    title = parameter_name = "preset"


class _Paginator(Paginator):  # type: ignore[type-arg]
    @cached_property
    def count(self) -> int:
        jobs: Any = self.object_list
        return int(jobs.values("state")[:_MAX_COUNTED].count())


class _ChangeList(ChangeList):
    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        # Django would append the primary key, and no database index covers that ordering.
        return list(queryset.query.order_by)

    def get_filters(self, request: HttpRequest) -> Any:
        filters = super().get_filters(request)
        if filters[2]:  # Reject other lookups: `payload__contains` would leak job arguments.
            raise IncorrectLookupParameters
        return filters


class JobAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    queue_admin: admin.ModelAdmin[Any]

    actions = ("cancel", "retry", "discard")
    change_list_template = "ordoq_admin/jobs.html"
    list_display = ("job", "display_state", "preset", "attempts", "time")
    list_display_links = None
    list_filter = (_StateFilter, _PresetFilter, _TaskFilter)
    paginator = _Paginator
    search_fields = ("id",)
    search_help_text = "Search by a job's exact id or name."
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by = ()

    def has_view_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return self.queue_admin.has_view_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return self.queue_admin.has_change_permission(request)

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return self.queue_admin.has_delete_permission(request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    # The job list

    def select_jobs(self, job_filter: JobFilter) -> QuerySet[StoredJob]:
        try:
            return current.get_runtime().job_service.database.select_rows(job_filter)
        except JobNotFound, SourceUnavailable:  # `changelist_view()` displays the error.
            return StoredJob.objects.none()

    def get_queryset(self, request: HttpRequest) -> QuerySet[StoredJob]:
        return self.select_jobs(parse_job_filter(request))

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        return queryset, False

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return _ChangeList

    def get_actions(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        """Exclude site-wide actions, such as deleting rows without notifying their owners."""
        actions = super().get_actions(request, *args, **kwargs)
        return {name: action for name, action in actions.items() if name in self.actions}

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        page = Page(self.queue_admin, request)
        job_filter = parse_job_filter(request)
        job_service = current.get_runtime().job_service
        if job_filter.state not in ("", *FILTER_STATES):
            return HttpResponseRedirect(request.path)
        try:
            job_service.database.select_rows(job_filter)
        except (JobNotFound, SourceUnavailable) as error:
            if request.method == "GET":
                page.show_message(messages.WARNING, f"Persisted jobs are not listed. {error}")
        unpersisted_jobs = job_service.list_unpersisted_jobs(job_filter)
        table = display.build_job_table("Only in memory, on this host", unpersisted_jobs)
        context = {
            "title": f"{job_filter.state.replace('_', ' ').capitalize() or 'Matching'} jobs",
            "unpersisted": page.build_table(table),
            "max_counted": _MAX_COUNTED,
        }
        return super().changelist_view(request, context)

    @admin.display(description="job")
    def job(self, row: StoredJob) -> str:
        url = reverse(
            "admin:ordoq_django_storedjob_change", args=[row.pk], current_app=self.admin_site.name
        )
        notes = row.name or row.pk, escape_unprintable(JobInfo.from_row(row).error)
        template = '<a href="{}">{}</a><small>{}</small><small>{}</small>'
        return format_html(template, url, add_line_breaks(row.task), *notes)

    @admin.display(description="state")
    def display_state(self, row: StoredJob) -> str:
        return JobInfo.from_row(row).state_label

    @admin.display(description="due or ended")
    def time(self, row: StoredJob) -> str:
        return display.format_timestamp(row.ended_at or row.due_at)

    @admin.action(description="Cancel selected jobs", permissions=["change"])
    def cancel(self, request: HttpRequest, jobs: QuerySet[StoredJob]) -> HttpResponse | None:
        return handle_bulk_action(Page(self.queue_admin, request), Action.CANCEL, jobs)

    @admin.action(description="Retry selected jobs", permissions=["change"])
    def retry(self, request: HttpRequest, jobs: QuerySet[StoredJob]) -> HttpResponse | None:
        return handle_bulk_action(Page(self.queue_admin, request), Action.RETRY, jobs)

    @admin.action(description="Discard selected jobs", permissions=["delete"])
    def discard(self, request: HttpRequest, jobs: QuerySet[StoredJob]) -> HttpResponse | None:
        return handle_bulk_action(Page(self.queue_admin, request), Action.DISCARD, jobs)

    # The job detail page

    def job_view(self, request: HttpRequest, job_id: str) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        page = Page(self.queue_admin, request)
        try:
            job = current.get_runtime().job_service.get_job(job_id)
        except (JobNotFound, SourceUnavailable) as error:
            # A pending message means that the job was just cancelled.
            if not len(messages.get_messages(request)):
                page.show_message(messages.WARNING, error)
            return HttpResponseRedirect(page.reverse_url("ordoq_queue_changelist"))
        if job.state is JobState.FAILED:
            actions = [Action.RETRY, Action.DISCARD]
        else:
            actions = [] if job.ended_at else [Action.CANCEL]
        context = {
            "details": display.build_job_details(job),
            "buttons": [page.build_button(action, job.id) for action in actions],
            "attempts": display.build_attempt_list(job)[::-1],
        }
        return page.render_template("job.html", escape_unprintable(job.task), context)
