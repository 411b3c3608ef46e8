"""Handles admin actions: confirms destructive ones, reports the result and writes a `LogEntry`."""

import time

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, DELETION, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.db import Error, transaction
from django.db.models import QuerySet
from django.http import HttpResponse, HttpResponseBadRequest, HttpResponseRedirect
from django.utils.text import capfirst

from ...core import values
from ...core.errors import OrdoqError
from ...core.records import STORE
from ...core.text import escape_unprintable, truncate_text
from ...lifecycle import current
from ...models import StoredJob
from ...monitoring import display
from ...monitoring.database_source import BULK_ACTION_STATES
from ...monitoring.diagnostics import format_job_count
from ...monitoring.job_info import JobInfo, JobList
from ...monitoring.protocol import Action
from ...transaction_guard import TransactionAborted, raise_if_transaction_aborts
from .pages import LABELS, Page

_CONSEQUENCES = {
    Action.CANCEL: "A running job is interrupted. A cancelled job cannot be restored.",
    Action.RETRY: "Each job runs again, with its retry count reset.",
    Action.DISCARD: "A discarded job cannot be retried, and its errors are deleted.",
    Action.CLOSE_GATE: "Until the gate is opened, new jobs are rejected and no waiting job starts.",
}
_MAX_PREVIEW_JOBS = 20


def handle_button(page: Page) -> HttpResponse:
    """Apply the action that a button posted, or ask for confirmation first."""
    form_data = page.request.POST
    if form_data.get("action") not in LABELS:
        return HttpResponseBadRequest("Unknown action.", content_type="text/plain")
    action = Action(str(form_data["action"]))
    target = form_data.get("target", "")
    if not page.has_permission(action):
        raise PermissionDenied
    return_url = page.reverse_url("ordoq_queue_changelist")
    try:
        job = None
        if action in BULK_ACTION_STATES:
            job = current.get_runtime().job_service.get_job(target)
        if action in _CONSEQUENCES and action is not Action.RETRY and "sure" not in form_data:
            title = f"{LABELS[action]} this job?" if job else f"{LABELS[action]}?"
            fields = [("action", action), ("target", target)] if job else [("action", action)]
            preview = JobList([job] if job else [])
            return _render_confirmation(page, action, title, preview, fields, return_url)
        if job and action is not Action.DISCARD:
            return_url = page.get_job_url(job.id)
        _run_action(page, action, job.id if job else target, job)
    except OrdoqError as error:
        page.show_message(messages.ERROR, error)
    return HttpResponseRedirect(return_url)


def _run_action(page: Page, action: Action, target: str, job: JobInfo | None) -> None:
    results = current.get_runtime().job_service.broadcast_action(action, target or None)
    for result in results:
        if result.is_failure or result.is_overridden:
            source = "The store" if result.source == STORE else f"Process {result.source}"
            page.show_message(messages.ERROR, f"{source}: {result.text}")
    subject = f"the job {job.id} of {job.task}" if job else target
    if any(result.changed for result in results):
        _report_success(page, action, action.format_summary(target, subject), job)
    elif job and not any(result.is_failure for result in results):
        page.show_message(messages.WARNING, f"{capfirst(subject)} had already ended.")


def handle_bulk_action(
    page: Page, action: Action, selected: QuerySet[StoredJob]
) -> HttpResponse | None:
    """Apply `action` to the `selected` rows of the job list, or ask for confirmation first."""
    form_data = page.request.POST
    if "sure" in form_data:
        _run_bulk_action(page, action, selected)
        return None
    rows = selected.filter(state__in=BULK_ACTION_STATES[action])
    asked_at = time.time()
    if not (row_count := rows.count()):
        required_state = "is active" if action is Action.CANCEL else "has failed"
        page.show_message(messages.WARNING, f"None of the selected jobs {required_state}.")
        return None
    names = ("action", "select_across", ACTION_CHECKBOX_NAME)
    fields = [(name, value) for name in names for value in form_data.getlist(name)]
    fields.append(("asked_at", str(asked_at)))
    preview = JobList([JobInfo.from_row(row) for row in rows[:_MAX_PREVIEW_JOBS]], row_count)
    title = f"{LABELS[action]} {format_job_count(row_count)}?"
    return _render_confirmation(page, action, title, preview, fields, page.request.get_full_path())


def _run_bulk_action(page: Page, action: Action, rows: QuerySet[StoredJob]) -> None:
    form_data = page.request.POST
    database = current.get_runtime().job_service.database
    asked_at = None
    try:
        if form_data.get("select_across") == "1":
            asked_at = values.parse_value(
                "asked_at", values.parse_number, form_data.get("asked_at")
            )
        changed_count = database.apply_bulk_action(action, rows, asked_at)
    except OrdoqError as error:
        page.show_message(messages.ERROR, error)
    else:
        _report_success(page, action, action.format_summary(jobs=format_job_count(changed_count)))


def _render_confirmation(
    page: Page, action: Action, title: str, preview: JobList, fields: object, return_url: str
) -> HttpResponse:
    table = page.build_table(display.build_job_table("Jobs", preview))
    context = {
        "consequence": _CONSEQUENCES[action],
        "table": table | {"has_buttons": False},
        "fields": fields,
        "asks_for_reason": action is Action.CLOSE_GATE,
        "label": LABELS[action].lower(),
        "back": return_url,
    }
    return page.render_template("confirm.html", title, context)


def _report_success(page: Page, action: Action, summary: str, job: JobInfo | None = None) -> None:
    summary = escape_unprintable(capfirst(summary))
    page.show_message(messages.SUCCESS, f"{summary}.")
    try:
        with raise_if_transaction_aborts("the admin log"), transaction.atomic(LogEntry.objects.db):
            LogEntry.objects.create(
                user_id=page.request.user.pk,
                content_type=ContentType.objects.get_for_model(StoredJob),
                object_id=job.id if job else None,
                object_repr=truncate_text(summary, 200),
                action_flag=DELETION if action is Action.DISCARD else CHANGE,
                change_message=summary,
            )
    except TransactionAborted:
        raise
    # The action has succeeded, and these pages must work during a database outage.
    except Error:
        page.show_message(messages.WARNING, "The action could not be written to the admin log.")
