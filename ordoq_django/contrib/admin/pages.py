"""Builds the URLs, buttons and tables that the admin pages share, for one request."""

from typing import Any
from urllib.parse import urlencode

from django.contrib import admin, messages
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.html import format_html_join

from ...core.text import escape_unprintable
from ...monitoring import display
from ...monitoring.diagnostics import Diagnostic
from ...monitoring.job_info import JobFilter
from ...monitoring.protocol import Action

LABELS = {
    Action.PAUSE: "Pause",
    Action.RESUME: "Resume",
    Action.CANCEL: "Cancel",
    Action.RETRY: "Retry",
    Action.DISCARD: "Discard",
    Action.RUN: "Run now",
    Action.CLOSE_GATE: "Close the gate",
    Action.OPEN_GATE: "Open the gate",
}


def add_line_breaks(path: str) -> str:
    """Insert `<wbr>` before the last two components of `path`, so that it wraps only there."""
    first, *others = escape_unprintable(path).rsplit(".", 2)
    parts = [(first,), *((f".{part}",) for part in others)]
    return format_html_join("", "{}<wbr>", parts)


class Page:
    def __init__(self, queue_admin: admin.ModelAdmin[Any], request: HttpRequest) -> None:
        self.request = request
        self._admin = queue_admin
        self._site = queue_admin.admin_site

    def has_permission(self, action: Action) -> bool:
        admin, request = self._admin, self.request
        if action is Action.DISCARD:
            return admin.has_view_permission(request) and admin.has_delete_permission(request)
        return admin.has_change_permission(request)

    def show_message(self, level: int, text: object) -> None:
        messages.add_message(self.request, level, escape_unprintable(str(text)))

    def reverse_url(self, name: str, *args: str) -> str:
        return reverse(f"admin:{name}", args=args, current_app=self._site.name)

    def get_list_url(self, job_filter: JobFilter) -> str:
        parameters = zip(("state", "task", "preset", "q"), job_filter, strict=True)
        query = urlencode({key: value for key, value in parameters if value})
        return f"{self.reverse_url('ordoq_django_storedjob_changelist')}?{query}"

    def get_job_url(self, job_id: str) -> str:
        return self.reverse_url("ordoq_django_storedjob_change", job_id)

    def render_template(
        self, template: str, title: str, context: dict[str, Any]
    ) -> TemplateResponse:
        self.request.current_app = self._site.name
        common = self._site.each_context(self.request) | {"title": title}
        return TemplateResponse(self.request, f"ordoq_admin/{template}", common | context)

    def build_button(self, action: Action | None, target: str = "") -> dict[str, str] | None:
        if not (action and self.has_permission(action)):
            return None
        is_for_all = action in (Action.PAUSE, Action.RESUME) and not target
        label = f"{LABELS[action]} all" if is_for_all else LABELS[action]
        name = escape_unprintable(f"{label} {target}".strip())  # The label for screen readers.
        return {"action": action, "target": target, "label": label, "name": name}

    def build_diagnostic(self, diagnostic: Diagnostic) -> dict[str, object]:
        return {
            "severity": diagnostic.severity,
            "text": escape_unprintable(diagnostic.text),
            "advice": escape_unprintable(diagnostic.advice),
            "button": self.build_button(diagnostic.action, diagnostic.target),
            "url": diagnostic.jobs and self.get_list_url(diagnostic.jobs),
        }

    def build_table(self, table: display.Table) -> dict[str, object]:
        rows = [
            {
                "key": escape_unprintable(row.target or str(next(iter(row.cells.values())))),
                "severity": row.severity,
                "cells": [self._build_cell(row, column) for column in table.columns],
                "note": escape_unprintable(row.note),
                "button": self.build_button(row.action, row.target),
            }
            for row in table.rows
        ]
        return {
            "title": table.title,
            "caption": table.caption,
            "head": [(name.removeprefix(">"), name.startswith(">")) for name in table.columns],
            "has_buttons": any(row["button"] for row in rows),
            "rows": rows,
        }

    def _build_cell(self, row: display.Row, column: str) -> tuple[str, bool, str]:
        """Return the cell's text, whether it is right-aligned, and the URL that it links to."""
        text = str(row.cells[column])
        if column == "task":
            return add_line_breaks(text), False, row.job_id and self.get_job_url(row.job_id)
        return escape_unprintable(text), column.startswith(">"), ""
